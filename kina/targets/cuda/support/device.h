// What the compiler gives the device's support code. Only a library with `@device` code has either.
#ifndef KINA_DEVICE_H
#define KINA_DEVICE_H

#include "entry.h"

// A tile kernel is the only function, `kernel`, of a module of its own. Any other is `kernel_N` of
// `kina_device_ptx`, where N is its place in `kina_device_kernels`.
typedef struct {
  const char *tile_module;  // a cubin or PTX, or NULL
  int32_t shared_bytes;
} kina_kernel;

extern const kina_kernel kina_device_kernels[];
extern const char kina_device_ptx[], kina_device_constants[];
extern const int64_t kina_device_kernel_count, kina_device_constant_bytes;
extern const int64_t kina_device_scratch_bytes;  // the most that one launch of a tile kernel needs
extern const int32_t kina_device_architecture;   // 80 for sm_80
extern const int32_t kina_device_is_specific;    // whether later GPUs cannot run the code

// Defines `symbol` as the bytes of `file`, and a 0 after them.
#define KINA_EMBED(symbol, file)                                                   \
  extern const char symbol[];                                                      \
  __asm__(".pushsection .rodata\n.balign 16\n.globl " #symbol "\n.hidden " #symbol \
          "\n" #symbol ":\n.incbin \"" file "\"\n.byte 0\n.popsection")

#endif
