// How one thread multiplies one block, if an operand is not stored as the kernels read it. Such an
// operand is evaluated a cache-sized chunk at a time, just before that chunk is packed or
// multiplied.
#pragma once

#include <string.h>

#include "gemm_blocks.h"

enum {
  // A chunk has at most this many elements in its contiguous direction, and `CHUNK_LINES` in the
  // other. A strip of A is the exception: it is always one chunk.
  CHUNK_LENGTH = KINA_GEMM_CHUNK_BYTES / ELEMENT_BYTES,
  CHUNK_LINES = KINA_GEMM_CHUNK_LINES,
  STREAMED_LINES = KINA_GEMM_STREAMED_LINES,
};
_Static_assert(STRIP_ROWS <= (int)CHUNK_LINES && MAX_TILE_DEPTH <= (int)CHUNK_LENGTH, "");

// The part of an operand that a block reads. The rows of `stored` are its indices.
typedef struct {
  const kina_matrix *matrix;
  view stored;
  int64_t batch, index, k;
  int64_t whole_depth;  // of the product, in the evaluator's elements
} operand_block;

static inline operand_block operand_from(operand_block whole, int64_t index, int64_t k) {
  whole.index += index;
  whole.k += k;
  return whole;
}

static inline bool is_along_k(const operand_block *source) {
  const kina_evaluator *evaluator = source->matrix->evaluator;
  return evaluator ? evaluator->is_along_k : source->stored.column_stride == 1;
}

static view evaluated(const kina_evaluator *evaluator, kina_chunk chunk, element *buffer) {
  view lines = {(element *)evaluator->evaluate(evaluator, chunk, (char *)buffer), evaluator->pitch,
                1};
  return evaluator->is_along_k ? lines : transposed(lines);
}

// The halves that matter are the high one of a float, and the low one of an integer.
static inline uint32_t pair_of(uint32_t first, uint32_t second) {
  return IS_INTEGER ? (first & 0xFFFF) | second << 16 : first >> 16 | (second & 0xFFFF0000);
}

// Joins the steps of k two by two, in place. An odd step is joined with zero.
static void join_pairs(view chunk, int64_t count, int64_t depth) {
  // Through a copy of a fixed size, which compilers vectorise. A chunk has room to overrun.
  uint32_t pairs[LINE_ELEMENTS];
  if (chunk.column_stride == 1) {
    for (int64_t index = 0; index < count; index++) {
      uint32_t *line = (uint32_t *)at(chunk, index, 0);
      line[depth] = 0;
      for (int64_t k = 0; 2 * k < depth; k += LINE_ELEMENTS) {
        for (int i = 0; i < LINE_ELEMENTS; i++)
          pairs[i] = pair_of(line[2 * (k + i)], line[2 * (k + i) + 1]);
        memcpy(line + k, pairs, sizeof pairs);
      }
    }
    return;
  }
  if (depth % 2) memset(at(chunk, 0, depth), 0, count * ELEMENT_BYTES);
  for (int64_t k = 0; k < depth; k += 2)
    for (int64_t index = 0; index < count; index += LINE_ELEMENTS) {
      const uint32_t *first = (uint32_t *)at(chunk, index, k),
                     *second = first + chunk.column_stride;
      for (int i = 0; i < LINE_ELEMENTS; i++) pairs[i] = pair_of(first[i], second[i]);
      memcpy(at(chunk, index, k / 2), pairs, sizeof pairs);
    }
}

// The first `count` indices by `depth` steps.
static view chunk_of(operand_block source, int64_t count, int64_t depth, element *buffer) {
  const kina_evaluator *evaluator = source.matrix->evaluator;
  if (!evaluator) return from(source.stored, source.index, source.k);
  int64_t k = source.k * STEPS_PER_ELEMENT;
  depth = min(depth * STEPS_PER_ELEMENT, source.whole_depth - k);
  view chunk =
      evaluated(evaluator, (kina_chunk){source.batch, source.index, count, k, depth}, buffer);
  if (IS_PAIRED) join_pairs(chunk, count, depth);
  return chunk;
}

static panels pack_operand(operand_block b, int64_t n, int64_t depth, const workspace *space) {
  if (!b.matrix->evaluator)
    return pack_b(transposed(from(b.stored, b.index, b.k)), depth, n, space);
  panels packed = empty_panels(depth, space);
  packed_slab wanted = {b.matrix, depth, n, b.batch, b.index, b.k};
  if (is_same_slab(space->held, &wanted)) return packed;
  *space->held = wanted;
  bool along_k = is_along_k(&b);
  int64_t width = along_k ? CHUNK_LINES : CHUNK_LENGTH;
  int64_t steps = along_k ? CHUNK_LENGTH / STEPS_PER_ELEMENT : STREAMED_LINES;
  for (int64_t k = 0; k < depth; k += steps)
    for (int64_t column = 0; column < n; column += width) {
      int64_t count = min(width, n - column), part = min(steps, depth - k);
      view chunk = chunk_of(operand_from(b, column, k), count, part, space->b_chunk);
      element *target = at(packed.first, k, 0) + column / TILE_COLUMNS * packed.step;
      (along_k ? TYPED(kina_pack_transposed) : TYPED(kina_pack_panels))(
          chunk.data, b.matrix->evaluator->pitch, part, count, target, packed.step);
    }
  return packed;
}

// Here and below, an operand of `slab` counts only if it has no evaluator.
static void multiply_packed_operands(operand_block a, operand_block b, const block *slab,
                                     const block *next, bool accumulate, const workspace *space) {
  panels packed = pack_operand(b, slab->n, slab->k, space);
  schedule_c_lines(slab, space->c_line_offsets);
  region next_b = b.matrix->evaluator ? (region){0} : region_of_next_b(slab, next), nothing = {0};
  for (int64_t row = 0; row < slab->m; row += STRIP_ROWS) {
    block strip = {.c = from(slab->c, row, 0), min(STRIP_ROWS, slab->m - row), slab->n, slab->k};
    strip.a = chunk_of(operand_from(a, row, 0), strip.m, strip.k, space->a_chunk);
    bool b_is_due = slab->m - row - strip.m < LOOKAHEAD_ROWS;
    multiply_strip(&strip, packed, accumulate, &nothing, b_is_due ? &next_b : &nothing, space);
  }
}

// The few rows of A, contiguous along k.
static view dense_rows(operand_block a, int64_t rows, int64_t depth, const workspace *space) {
  bool along_k = is_along_k(&a);
  if (along_k && (!a.matrix->evaluator || depth <= CHUNK_LENGTH))
    return chunk_of(a, rows, depth, space->a_chunk);
  view dense = {space->a_chunk, depth, 1};
  for (int64_t k = 0, steps = along_k ? CHUNK_LENGTH : CHUNK_LINES; k < depth; k += steps) {
    int64_t part = min(steps, depth - k);
    view chunk = chunk_of(operand_from(a, 0, k), rows, part, space->b_chunk);
    for (int64_t row = 0; row < rows; row++)
      if (along_k)
        memcpy(at(dense, row, k), at(chunk, row, 0), part * ELEMENT_BYTES);
      else
        for (int64_t i = 0; i < part; i++) *at(dense, row, k + i) = *at(chunk, row, i);
  }
  return dense;
}

// NULL unless there is a kernel that widens B as it reads it.
static dots_kernel *dots_of_halves(int storage) {
#ifdef KINA_GEMM_READS_BF16
  if (storage == STORAGE_BF16) return TYPED(kina_dots_bf16);
#endif
#ifdef KINA_GEMM_READS_F16
  if (storage == STORAGE_F16) return TYPED(kina_dots_f16);
#endif
  (void)storage;
  return NULL;
}

static void multiply_dots_of_operand(operand_block b, const block *slab, bool accumulate,
                                     const workspace *space) {
  dots_kernel *kernel = dots_of_halves(b.matrix->storage);
  if (kernel) {
    int64_t stride = b.stored.row_stride;
    const uint16_t *first = (const uint16_t *)b.stored.data + b.index * stride + b.k;
    return run_dots(kernel, slab, first, sizeof *first, stride, accumulate);
  }
  for (int64_t column = 0; column < slab->n; column += DOT_GROUP)
    for (int64_t k = 0; k < slab->k; k += CHUNK_LENGTH) {
      block part = slab_of(slab, k, CHUNK_LENGTH);
      part.c = from(part.c, 0, column);
      part.n = min(DOT_GROUP, slab->n - column);
      part.b = transposed(chunk_of(operand_from(b, column, k), part.n, part.k, space->b_chunk));
      multiply_dots(&part, accumulate || k > 0, space);
    }
}

// Each slab is summed by itself and then added, so that a long sum does not stall.
static void multiply_rows_of_operand(operand_block b, const block *slab, bool accumulate,
                                     const workspace *space) {
  block partial = *slab;
  partial.c = (view){space->sums, round_up(slab->n, LANES), 1};
  for (int64_t k = 0; k < slab->k; k += STREAMED_LINES)
    for (int64_t column = 0; column < slab->n; column += CHUNK_LENGTH) {
      block part = slab_of(&partial, k, STREAMED_LINES);
      part.c = from(part.c, 0, column);
      part.n = min(CHUNK_LENGTH, slab->n - column);
      part.b = transposed(chunk_of(operand_from(b, column, k), part.n, part.k, space->b_chunk));
      space->held->data = NULL;  // every chunk has the same address
      multiply_in_place(&part, k > 0, space);
    }
  TYPED(kina_write_rows)(partial.c.data, partial.c.row_stride, slab->c.data, slab->c.row_stride,
                         slab->m, slab->n, accumulate);
}
