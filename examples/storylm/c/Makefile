# Other sizes: make -B SIZES='-D layers=2 -D width=64'
CFLAGS = -std=c11 -O2 -Wall -Wextra -pedantic

storylm: storylm.c libmodel.so
	$(CC) $(CFLAGS) storylm.c -L. -lmodel -Wl,-rpath,'$$ORIGIN' -o $@

# This writes libmodel.h too. A token is a byte.
libmodel.so: ../model.kina
	kinac $< -D vocab=256 $(SIZES) --export 'init,draw,train_step,text=read<?>,pick' -o $@
