// What a call needs of the processor: its instructions, and IEEE arithmetic.
#pragma once

#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// Instructions beyond a library's level. It has other code for a processor that lacks them.
enum { BF16_DOTS = 1, BYTE_DOTS = 2 };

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

// Those that go with AVX-512.
static inline int find_extensions(void) {
  unsigned last_subleaf = 0, a = 0, b, c = 0, d, unused;
  if (x86_level() < 4) return 0;
  __get_cpuid_count(7, 0, &last_subleaf, &b, &c, &d);
  if (last_subleaf >= 1) __get_cpuid_count(7, 1, &a, &b, &unused, &d);
  unsigned avx512_bf16 = 1 << 5, avx512_vnni = 1 << 11;
  return (a & avx512_bf16 ? BF16_DOTS : 0) | (c & avx512_vnni ? BYTE_DOTS : 0);
}

// MXCSR: round to nearest, keep subnormals, trap nothing. The low bits only record what happened.
enum { DEFAULT_FLOAT_MODE = 0x1F80, FLOAT_MODE_FLAGS = 0x3F };

static inline uint64_t float_mode(void) { return __builtin_ia32_stmxcsr(); }
static inline void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr((unsigned)mode); }

#elif defined(__aarch64__)
#include <sys/auxv.h>

// NEON is all that a library needs, and every such processor has it.
static inline int cpu_is_supported(void) { return 1; }

static inline int find_extensions(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? BYTE_DOTS : 0; }

enum { DEFAULT_FLOAT_MODE = 0, FLOAT_MODE_FLAGS = 0 };

static inline uint64_t float_mode(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}

static inline void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }

#endif

// `KINA_CPU_EXTENSIONS=0` turns them all off, so that every processor of a level gives equal bits.
static inline int has_extension(int extension) {
  static atomic_int found = -1;  // asking the processor is slow in a virtual machine
  if (found < 0) {
    const char *setting = getenv("KINA_CPU_EXTENSIONS");
    found = setting && strcmp(setting, "0") == 0 ? 0 : find_extensions();
  }
  return found & extension;
}
