// Vectors of bytes and their dot products, for each instruction set that `bytes.c` is built for.
//
// A dot product goes `finish_dot(add_dot(start_dot(c), w, x), weight, c)`, with up to eight
// `add_dot`, each of which adds four neighbouring products to each 32-bit lane. It gives `c` plus
// `weight` times those sums. `x` is signed, and `w` is a nibble, or if `WHOLE_BYTES` any byte less
// `BYTE_BIAS`. The weight is then always 1.
#pragma once

#include <string.h>

#include "product.h"

enum { VECTOR_BYTES = KINA_GEMM_VECTOR_BYTES, BLOCK = KINA_GEMM_BYTE_BLOCK };

typedef uint8_t bytes __attribute__((vector_size(VECTOR_BYTES)));
typedef int16_t shorts __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t ints __attribute__((vector_size(VECTOR_BYTES)));
typedef float floats __attribute__((vector_size(VECTOR_BYTES)));

INLINE bytes load_bytes(const void *address) {
  bytes value;
  memcpy(&value, address, sizeof value);
  return value;
}

INLINE bytes low_nibbles(bytes value) { return value & 15; }
INLINE bytes high_nibbles(bytes value) { return (bytes)((ints)value >> 4) & 15; }
INLINE ints splat_int(int32_t value) { return value - (ints){0}; }
INLINE floats splat_float(float value) { return value - (floats){0}; }

INLINE float float_of_bf16(uint16_t bits) {
  uint32_t wide = (uint32_t)bits << 16;
  float value;
  memcpy(&value, &wide, sizeof value);
  return value;
}

#if defined(__x86_64__)
#include <immintrin.h>

// Otherwise GCC reorders a chain of additions, until it runs out of registers.
#define KEEP_IN_REGISTER(vector) __asm__("" : "+v"(vector))

#if KINA_GEMM_VECTOR_BYTES == 64
#define WIDE(name) _mm512_##name
typedef __m512i raw;
#elif KINA_GEMM_VECTOR_BYTES == 32
#define WIDE(name) _mm256_##name
typedef __m256i raw;
#else
#define WIDE(name) _mm_##name
typedef __m128i raw;
#endif

#ifdef __AVX512VNNI__
enum { WHOLE_BYTES = 1, BYTE_BIAS = 0 };
INLINE ints add_dot(ints sums, bytes w, bytes x) {
  return (ints)_mm512_dpbusd_epi32((raw)sums, (raw)w, (raw)x);
}
#else
// Sums wait in 16 bits, where two products of whole bytes would saturate.
#define KINA_SHORT_SUMS
enum { WHOLE_BYTES = 0, BYTE_BIAS = 0 };
INLINE ints start_dot(ints addend) { return addend & 0; }
INLINE ints add_dot(ints sums, bytes w, bytes x) {
  return (ints)((shorts)sums + (shorts)WIDE(maddubs_epi16)((raw)w, (raw)x));
}
INLINE ints finish_dot(ints sums, int weight, ints addend) {
  return (ints)WIDE(madd_epi16)((raw)sums, WIDE(set1_epi16)(weight)) + addend;
}
#endif

INLINE int32_t sum_of_block(const int8_t codes[BLOCK]) {
  const __m128i *halves = (const __m128i *)codes, sign = _mm_set1_epi8(-128), zero = {0};
  __m128i sums = _mm_sad_epu8(_mm_loadu_si128(halves) ^ sign, zero) +
                 _mm_sad_epu8(_mm_loadu_si128(halves + 1) ^ sign, zero);
  return sums[0] + sums[1] - 128 * BLOCK;
}

#ifdef __FMA__
INLINE floats multiply_add(floats a, floats b, floats c) { return WIDE(fmadd_ps)(a, b, c); }
INLINE float float_of_f16(uint16_t bits) { return _cvtsh_ss(bits); }
#else
INLINE floats multiply_add(floats a, floats b, floats c) { return a * b + c; }
INLINE float float_of_f16(uint16_t bits) { (void)bits, __builtin_trap(); }  // never chosen here
#endif

#elif defined(__aarch64__)
#include <arm_neon.h>

#define KEEP_IN_REGISTER(vector) __asm__("" : "+w"(vector))

enum { WHOLE_BYTES = 1, BYTE_BIAS = 128 };

INLINE ints add_dot(ints sums, bytes w, bytes x) {
  int8x16_t a = (int8x16_t)w, b = (int8x16_t)x;
#ifdef __ARM_FEATURE_DOTPROD
  return (ints)vdotq_s32((int32x4_t)sums, a, b);
#else
  int32x4_t low = vpaddlq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)));
  return sums + (ints)vpaddq_s32(low, vpaddlq_s16(vmull_high_s8(a, b)));
#endif
}

INLINE int32_t sum_of_block(const int8_t codes[BLOCK]) {
  return vaddlvq_s8(vld1q_s8(codes)) + vaddlvq_s8(vld1q_s8(codes + 16));
}

INLINE floats multiply_add(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }
INLINE float float_of_f16(uint16_t bits) {
  __fp16 value;
  memcpy(&value, &bits, sizeof value);
  return value;
}
#endif

#ifndef KINA_SHORT_SUMS
INLINE ints start_dot(ints addend) { return addend; }
INLINE ints finish_dot(ints sums, int weight, ints addend) { return (void)weight, (void)addend, sums; }
#endif

INLINE float float_of(uint16_t bits, int type) {
  return type == STORAGE_F16 ? float_of_f16(bits) : float_of_bf16(bits);
}

// `count` scales side by side, each in an equal share of the lanes.
INLINE floats spread_scales(const uint16_t *scales, int count, int type) {
#if KINA_GEMM_VECTOR_BYTES == 16
  (void)count;
  return splat_float(float_of(*scales, type));
#else
  enum { LANE_COUNT = VECTOR_BYTES / 4 };
  int64_t bits = 0;
  memcpy(&bits, scales, 2 * count);
  raw copies = count == 1   ? WIDE(set1_epi16)(bits)
               : count == 2 ? WIDE(set1_epi32)(bits)
                            : (raw)(bits - (raw){0});
  // A byte shuffle takes each lane's scale to its high half, and clears the other.
  ints picks;
#pragma GCC unroll 16
  for (int lane = 0; lane < LANE_COUNT; lane++)
    picks[lane] = 0x01008080 + 0x02020000 * (lane * count / LANE_COUNT);
  if (type == STORAGE_BF16) return (floats)WIDE(shuffle_epi8)(copies, (raw)picks);
  typedef uint16_t halves __attribute__((vector_size(VECTOR_BYTES / 2)));
  halves half_picks = __builtin_convertvector(picks >> 16, halves);
#if KINA_GEMM_VECTOR_BYTES == 64
  return _mm512_cvtph_ps(_mm256_shuffle_epi8(_mm512_castsi512_si256(copies), (__m256i)half_picks));
#else
  return _mm256_cvtph_ps(_mm_shuffle_epi8(_mm256_castsi256_si128(copies), (__m128i)half_picks));
#endif
#endif
}

// The sum of the lanes of each of four vectors.
INLINE void sum_lanes(const floats vectors[4], float sums[4]) {
  typedef float quad __attribute__((vector_size(16)));
  quad q[4];
#pragma GCC unroll 4
  for (int i = 0; i < 4; i++) {
#if KINA_GEMM_VECTOR_BYTES == 16
    q[i] = vectors[i];
#else
#if KINA_GEMM_VECTOR_BYTES == 64
    __m256 half = _mm512_castps512_ps256(vectors[i]) + _mm512_extractf32x8_ps(vectors[i], 1);
#else
    __m256 half = vectors[i];
#endif
    q[i] = _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
#endif
  }
#if defined(__x86_64__)
  _mm_storeu_ps(sums, _mm_hadd_ps(_mm_hadd_ps(q[0], q[1]), _mm_hadd_ps(q[2], q[3])));
#else
  vst1q_f32(sums, vpaddq_f32(vpaddq_f32(q[0], q[1]), vpaddq_f32(q[2], q[3])));
#endif
}
