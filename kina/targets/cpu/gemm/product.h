// A batch of matrix products, as the kernels of this folder are given it.
#pragma once

#include <stdbool.h>

#include "arithmetic.h"
#include "support.h"
#include "tables.h"

// Part of an operand, which is A or B seen as lines along k. `index` counts the rows of A or the
// columns of B.
typedef struct {
  int64_t batch, index, count, k, depth;
} kina_chunk;

// An operand that a generated kernel works out, a chunk at a time, in the accumulator's type.
typedef struct kina_evaluator {
  // Gives the address of the chunk's first element, somewhere in `buffer`.
  char *(*evaluate)(const struct kina_evaluator *self, kina_chunk chunk, char *buffer);
  bool is_along_k;  // whether k or the index has stride 1 in a chunk
  int64_t pitch;    // the other's stride
} kina_evaluator;

// Strides count stored elements, and may be 0.
typedef struct {
  char *data;
  int64_t row_stride, column_stride;
  const int64_t *batch_strides;
  int storage;                      // a half type is contiguous along k
  const kina_evaluator *evaluator;  // of an operand that is not stored in the accumulator's type
} kina_matrix;

// A finished block of the result, still in cache. `sums` is its first element.
typedef struct {
  int64_t batch, row, rows, column, columns;
  char *sums;
} kina_finished;

typedef void kina_epilogue(void *context, const kina_finished *block);

// c = a b for each position in the batch. Every size is at least 1, the columns of `c` have stride
// 1, and `c` overlaps neither `a` nor `b`. The bits do not depend on the number of threads.
//
// If `c` stores nothing, only the epilogue sees the sums, whose rows are `KINA_GEMM_SUMS_PITCH`
// bytes apart.
typedef struct {
  int64_t m, n, k;
  int64_t batch_rank;
  const int64_t *batch_sizes;
  kina_matrix a, b, c;
  kina_epilogue *epilogue;  // may be NULL
  void *epilogue_context;
} kina_product;

typedef void kina_gemm(kina_call *call, const kina_product *product);
kina_gemm kina_gemm_f32, kina_gemm_f64, kina_gemm_i32;
// The same as `f32` and `i32`, for operands that have evaluators and are exact in these narrow
// types.
kina_gemm kina_gemm_bf16, kina_gemm_i16;

// An operand of codes, with one scale for each block of 32 steps of k, or for several.
typedef struct {
  kina_matrix codes, scales;
  byte_format format;
} kina_scaled_bytes;

// bytes.c: an `f32` product of such operands, in place of the product's own. Those of A fit in a
// signed byte, k is at least 128, and the columns of B start a multiple of 4 bytes apart.
typedef void kina_byte_gemm(kina_call *call, const kina_product *product,
                            const kina_scaled_bytes *a, const kina_scaled_bytes *b);
kina_byte_gemm kina_gemm_bytes;

static inline int64_t batch_count(const kina_product *product) {
  int64_t count = 1;
  for (int64_t axis = 0; axis < product->batch_rank; axis++) count *= product->batch_sizes[axis];
  return count;
}

// In stored elements.
static inline int64_t batch_offset(const kina_product *product, const kina_matrix *matrix,
                                   int64_t batch) {
  if (product->batch_rank == 0) return 0;
  int64_t offset = 0;
  for (int64_t axis = product->batch_rank - 1; axis > 0; axis--)
    offset += take_digit(&batch, product->batch_sizes[axis]) * matrix->batch_strides[axis];
  return offset + batch * matrix->batch_strides[0];
}
