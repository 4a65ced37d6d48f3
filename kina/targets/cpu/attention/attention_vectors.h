// Vectors of F32, as wide as the processor's, and the few things that attention does with them.
#pragma once

#include "attention_blocking.h"

#define UNROLLED _Pragma("GCC unroll 16")

// LOW and HIGH interleave two vectors.
#if KINA_GEMM_VECTOR_BYTES == 64
#define LOW 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define HIGH 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#elif KINA_GEMM_VECTOR_BYTES == 32
#define LOW 0, 8, 1, 9, 2, 10, 3, 11
#define HIGH 4, 12, 5, 13, 6, 14, 7, 15
#else
#define LOW 0, 4, 1, 5
#define HIGH 2, 6, 3, 7
#endif

typedef float vector __attribute__((vector_size(4 * LANES), aligned(1)));
typedef uint32_t bits __attribute__((vector_size(4 * LANES), aligned(1)));

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (bits){__VA_ARGS__})
#endif

#define AT(address) (*(vector *)(address))

INLINE vector splat(float x) { return x - (vector){0}; }

INLINE vector choose(bits mask, vector a, vector b) {
  return (vector)((mask & (bits)a) | (~mask & (bits)b));
}

// It may lose a NaN, which the sum of exponentials then shows.
INLINE vector maximum(vector a, vector b) { return choose((bits)(a > b), a, b); }

typedef enum { SUM, MAXIMUM } reduction;

// Lane `i` of the result is the sum or the maximum of `rows[i]`.
INLINE vector reduce_each(reduction kind, const vector rows[LANES]) {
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

// Fills the lanes of a row from `count` to the end of that vector.
INLINE void fill_padding(float *row, int64_t count, float value) {
  static const float lanes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  if (count % LANES == 0) return;
  float *last = row + count / LANES * LANES;
  AT(last) = choose((bits)(AT(lanes) < (float)(count % LANES)), AT(last), splat(value));
}
