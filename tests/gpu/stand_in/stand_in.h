// A `libcuda.so.1` for tests, which runs kernels on the CPU. `emulator.py` builds both.
#ifndef STAND_IN_H
#define STAND_IN_H

#include <stddef.h>
#include <stdint.h>

enum { MEMORY_BYTES = 256 << 20, MOST_THREADS = 1024, MOST_SHARED_BYTES = 48 << 10 };

typedef struct {
  char *start;
  int64_t bytes;
} region;

// Its regions are its parameters, of which only the sizes are known, and then its shared buffers.
typedef struct {
  void (*enter)(char **parameters);  // NULL for a tile kernel
  union {
    int64_t has_barrier;
    const char *tile_module;
  };
  int64_t threads, blocks, parameter_count, region_count;
  region regions[];
} kernel;

// threads.c: gives NULL, or what the kernel did wrong. The parameters point into `memory`.
const char *run_kernel(const kernel *code, char **parameters, char *memory);

#endif
