// What the compiler gives device.c. Only a library with `@device` code has either.
#ifndef KINA_DEVICE_H
#define KINA_DEVICE_H

#include "entry.h"

extern const char kina_device_ptx[];  // its kernels are kernel_0, kernel_1 and so on
extern const char kina_device_constants[];
extern const int64_t kina_device_kernel_count, kina_device_constant_bytes;
extern const int32_t kina_device_architecture;  // 80 for sm_80

// Defines `symbol` as the bytes of `file`, and a 0 after them.
#define KINA_EMBED(symbol, file)                                                 \
  __asm__(".pushsection .rodata\n.balign 16\n.globl " #symbol "\n.hidden " #symbol \
          "\n" #symbol ":\n.incbin \"" file "\"\n.byte 0\n.popsection")

#endif
