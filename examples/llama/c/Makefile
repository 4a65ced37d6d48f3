# After export.py has written sizes.kina.
CFLAGS = -std=c11 -O2 -Wall -Wextra -pedantic

decode: decode.c libllama.so
	$(CC) $(CFLAGS) decode.c -L. -lllama -Wl,-rpath,'$$ORIGIN' -o $@

# This writes libllama.h too.
libllama.so: llama.kina sizes.kina ../model.kina
	kinac $< $(KINAFLAGS) -o $@
