CFLAGS = -std=c11 -O2 -Wall -Wextra -pedantic

similar: similar.c libembed.so
	$(CC) $(CFLAGS) similar.c -L. -lembed -Wl,-rpath,'$$ORIGIN' -o $@

converted/model.kina:
	@test -f $@ || { echo "$@ is missing: run run.py convert first" >&2; exit 1; }

# This writes libembed.h too.
libembed.so: embed.kina converted/model.kina
	kinac $< --export embed --bind embed:weights --prefix minilm -o $@
