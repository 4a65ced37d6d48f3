CFLAGS = -std=c11 -O2 -Wall -Wextra -pedantic

decode: decode.c libllama.so
	$(CC) $(CFLAGS) decode.c -L. -lllama -Wl,-rpath,'$$ORIGIN' -o $@

sizes.kina:
	@test -f $@ || { echo "$@ is missing: run export.py first" >&2; exit 1; }

# This writes libllama.h too.
libllama.so: llama.kina sizes.kina ../model.kina
	kinac $< $(KINAFLAGS) -o $@
