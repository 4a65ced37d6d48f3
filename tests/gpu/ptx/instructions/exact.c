// Arithmetic that NumPy lacks, on arrays.
#include <math.h>
#include <stdint.h>

#define ELEMENTWISE(name, type, expression)                                  \
  void name(long count, type *result, const type *a, const type *b, const type *c) { \
    for (long i = 0; i < count; i++) result[i] = expression;                 \
  }

ELEMENTWISE(fma_float32, float, fmaf(a[i], b[i], c[i]))
ELEMENTWISE(fma_float64, double, fma(a[i], b[i], c[i]))
ELEMENTWISE(high_product_int64, int64_t, (__int128)a[i] * b[i] >> 64)
ELEMENTWISE(high_product_uint64, uint64_t, (unsigned __int128)a[i] * b[i] >> 64)
