// What a call needs of the processor: its instructions, and IEEE arithmetic.
#ifndef KINA_CPU_H
#define KINA_CPU_H

#include <stdint.h>

#if defined(__x86_64__)
#include <cpuid.h>

static inline int has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// The N of the highest x86-64-vN that both the processor and the operating system support.
static inline int x86_level(void) {
  unsigned a, b, c, d, basic = 0, extended = 0, structured = 0, saved_state;
  __get_cpuid(1, &a, &b, &basic, &d);
  __get_cpuid(0x80000001, &a, &b, &extended, &d);
  __get_cpuid_count(7, 0, &a, &structured, &c, &d);
  unsigned v2 = bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT | bit_CMPXCHG16B;
  if (!has_all(basic, v2) || !has_all(extended, bit_LAHF_LM)) return 1;
  if (!has_all(basic, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C | bit_MOVBE)) return 2;
  __asm__ volatile("xgetbv" : "=a"(saved_state), "=d"(d) : "c"(0));
  unsigned ymm_state = 0x06, zmm_state = 0xE6;
  if (!has_all(structured, bit_AVX2 | bit_BMI | bit_BMI2) || !has_all(extended, bit_LZCNT) ||
      !has_all(saved_state, ymm_state))
    return 2;
  unsigned v4 = bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL;
  return has_all(structured, v4) && has_all(saved_state, zmm_state) ? 4 : 3;
}

static inline int cpu_is_supported(void) { return x86_level() >= KINA_X86_LEVEL; }

// MXCSR: round to nearest, keep subnormals, trap nothing. The low bits only record what happened.
enum { DEFAULT_FLOAT_MODE = 0x1F80, FLOAT_MODE_FLAGS = 0x3F };

static inline uint64_t float_mode(void) { return __builtin_ia32_stmxcsr(); }
static inline void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr((unsigned)mode); }

#elif defined(__aarch64__)

// NEON is all that a library uses, and every such processor has it.
static inline int cpu_is_supported(void) { return 1; }

enum { DEFAULT_FLOAT_MODE = 0, FLOAT_MODE_FLAGS = 0 };

static inline uint64_t float_mode(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}

static inline void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }

#endif
#endif
