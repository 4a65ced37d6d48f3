// Vectors of F32, as wide as the processor's, and the few things that attention does with them.
#ifndef KINA_ATTENTION_VECTORS_H
#define KINA_ATTENTION_VECTORS_H

#include <stdint.h>
#include <string.h>

// Inlined where its sizes and types are constants, so that each use is a kernel of its own.
#define TEMPLATE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

// A tile of a product is 4 rows of TILE_VECTORS. LOW and HIGH interleave two vectors.
#if defined(__AVX512F__)
#include <immintrin.h>
enum { LANES = 16, TILE_VECTORS = 4 };
#define LOW 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define HIGH 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#elif defined(__AVX2__)
#include <immintrin.h>
enum { LANES = 8, TILE_VECTORS = 3 };
#define LOW 0, 8, 1, 9, 2, 10, 3, 11
#define HIGH 4, 12, 5, 13, 6, 14, 7, 15
#else
#ifdef __aarch64__
#include <arm_neon.h>
enum { LANES = 4, TILE_VECTORS = 4 };
#else
enum { LANES = 4, TILE_VECTORS = 2 };
#endif
#define LOW 0, 4, 1, 5
#define HIGH 2, 6, 3, 7
#endif

typedef float vector __attribute__((vector_size(4 * LANES), aligned(1)));
typedef uint32_t bits __attribute__((vector_size(4 * LANES), aligned(1)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(1)));

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (bits){__VA_ARGS__})
#endif

#define AT(address) (*(vector *)(address))

// How an operand is stored. `table.py` has the same order.
typedef enum { F32, F16, BF16 } element;

TEMPLATE int64_t size_of(element type) { return type == F32 ? 4 : 2; }
TEMPLATE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
TEMPLATE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
TEMPLATE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
TEMPLATE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

TEMPLATE vector splat(float x) { return x - (vector){0}; }
TEMPLATE bits choose(bits mask, bits a, bits b) { return (mask & a) | (~mask & b); }

TEMPLATE vector multiply_add(vector a, vector b, vector c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// It may lose a NaN, which the sum of exponentials then shows.
TEMPLATE vector maximum(vector a, vector b) {
#if defined(__AVX512F__)
  return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return (vector)choose((bits)(a > b), (bits)a, (bits)b);
#endif
}

// exp(x) for x <= 0 or NaN, with the polynomial of `codegen/math/exponential.py`. It makes no subnormals.
TEMPLATE vector exponential(vector x) {
  const vector rounder = splat(0x1.8p23f + 127);  // leaves the biased exponent in the low bits
  const vector shifted = multiply_add(x, splat(1.44269504f), rounder), n = shifted - rounder;
  const vector r =
      multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
  vector p = multiply_add(r, splat(0.001395048f), splat(0.008368889f));
  p = multiply_add(p, r, splat(0.041666206f));
  p = multiply_add(p, r, splat(0.16666518f));
  p = multiply_add(multiply_add(p, r, splat(0.5f)), r * r, r);
  const vector power = (vector)((bits)shifted << 23);
  return (vector)(~(bits)(x < -87.3f) & (bits)multiply_add(p, power, power));
}

TEMPLATE vector widen(element type, const char *from) {
  if (type == F32) return AT(from);
#if defined(__AVX512F__)
  const __m256i narrow = _mm256_loadu_si256((const __m256i *)from);
  if (type == F16) return _mm512_cvtph_ps(narrow);
  return (vector)((bits)_mm512_cvtepu16_epi32(narrow) << 16);
#elif defined(__AVX2__)
  const __m128i narrow = _mm_loadu_si128((const __m128i *)from);
  if (type == F16) return _mm256_cvtph_ps(narrow);
  return (vector)((bits)_mm256_cvtepu16_epi32(narrow) << 16);
#elif defined(__aarch64__)
  const uint16x4_t narrow = vld1_u16((const uint16_t *)from);
  if (type == F16) return vcvt_f32_f16(vreinterpret_f16_u16(narrow));
  return (vector)vshll_n_u16(narrow, 16);
#else
  const bits narrow = __builtin_convertvector(*(const halves *)from, bits);
  if (type == BF16) return (vector)(narrow << 16);
  const bits magnitude = narrow & 0x7FFF, not_finite = (bits)(magnitude >= 0x7C00);
  const bits rebiased = (bits)((vector)(magnitude << 13) * 0x1p112f);
  return (vector)(rebiased | (not_finite & 0x7F800000) | (narrow & 0x8000) << 16);
#endif
}

// Rounds to nearest, with ties to even.
TEMPLATE void narrow(element type, char *to, vector x) {
  if (type == F32) {
    AT(to) = x;
    return;
  }
  const bits whole = (bits)x, magnitude = whole & 0x7FFFFFFF;
  bits rounded = (magnitude + 0x7FFF + (magnitude >> 16 & 1)) >> 16;
  if (type == F16) {
    const bits normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    // Beside 0.5, the last place of an F32 is that of a subnormal F16.
    const bits subnormal = (bits)((vector)magnitude + 0.5f) - (bits)splat(0.5f);
    rounded = choose((bits)(magnitude < (113 << 23)), subnormal, normal);
    rounded = choose((bits)(magnitude >= (143 << 23)), 0x7C00 + (bits){0}, rounded);
  }
  rounded = choose((bits)(x != x), 0x7FC0 + (bits){0}, rounded);
  *(halves *)to = __builtin_convertvector(rounded | (whole >> 16 & 0x8000), halves);
}

TEMPLATE void transpose_square(vector rows[LANES]) {
  UNROLLED for (int step = 1; step < LANES; step *= 2) {
    vector next[LANES];
    UNROLLED for (int i = 0; i < LANES / 2; i++) {
      next[2 * i] = SHUFFLE(rows[i], rows[i + LANES / 2], LOW);
      next[2 * i + 1] = SHUFFLE(rows[i], rows[i + LANES / 2], HIGH);
    }
    UNROLLED for (int i = 0; i < LANES; i++) rows[i] = next[i];
  }
}

typedef enum { SUM, MAXIMUM } reduction;

// Lane `i` of the result is the sum or the maximum of `rows[i]`.
TEMPLATE vector reduce_each(reduction kind, const vector rows[LANES]) {
  vector left[LANES];
  UNROLLED for (int i = 0; i < LANES; i++) left[i] = rows[i];
  UNROLLED for (int count = LANES / 2; count > 0; count /= 2)
    UNROLLED for (int i = 0; i < count; i++) {
      const vector a = SHUFFLE(left[i], left[i + count], LOW);
      const vector b = SHUFFLE(left[i], left[i + count], HIGH);
      left[i] = kind == SUM ? a + b : maximum(a, b);
    }
  return left[0];
}

#endif
