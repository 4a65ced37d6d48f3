// How one thread multiplies one block, if a side is not stored as the kernels read it. Such a side
// is evaluated a cache-sized piece at a time, just before that piece is packed or multiplied.
#ifndef KINA_GEMM_COMPUTED_H
#define KINA_GEMM_COMPUTED_H

#include <string.h>

#include "gemm_blocks.h"

enum {
  // A piece has at most this many elements in its contiguous direction, and `PIECE_LINES` in the
  // other. A strip of A is the exception: it is always one piece.
  PIECE_LENGTH = KINA_GEMM_PIECE_BYTES / ELEMENT_BYTES,
  PIECE_LINES = KINA_GEMM_PIECE_LINES,
  STREAMED_LINES = KINA_GEMM_STREAMED_LINES,
};
_Static_assert(STRIP_ROWS <= (int)PIECE_LINES && MAX_TILE_DEPTH <= (int)PIECE_LENGTH, "");

// The part of a side that a block reads. The rows of `stored` are its indices.
typedef struct {
  const kina_matrix *matrix;
  view stored;
  int64_t batch, index, k;
  int64_t whole_depth;  // of the product, in the evaluator's elements
} side;

static inline side side_from(side whole, int64_t index, int64_t k) {
  whole.index += index;
  whole.k += k;
  return whole;
}

static inline bool is_along_k(const side *source) {
  const kina_evaluator *evaluator = source->matrix->evaluator;
  return evaluator ? evaluator->is_along_k : source->stored.column_stride == 1;
}

static view evaluated(const kina_evaluator *evaluator, kina_piece piece, element *buffer) {
  view lines = {(element *)evaluator->evaluate(evaluator, piece, (char *)buffer), evaluator->pitch, 1};
  return evaluator->is_along_k ? lines : transposed(lines);
}

// The halves that matter are the high one of a float, and the low one of an integer.
static inline uint32_t pair_of(uint32_t first, uint32_t second) {
  return IS_INTEGER ? (first & 0xFFFF) | second << 16 : first >> 16 | (second & 0xFFFF0000);
}

// Joins the steps of k two by two, in place. An odd step is joined with zero.
static void join_pairs(view piece, int64_t count, int64_t depth) {
  // Through a copy of a fixed size, which compilers vectorise. A piece has room to overrun.
  uint32_t pairs[LINE_ELEMENTS];
  if (piece.column_stride == 1) {
    for (int64_t index = 0; index < count; index++) {
      uint32_t *line = (uint32_t *)at(piece, index, 0);
      line[depth] = 0;
      for (int64_t k = 0; 2 * k < depth; k += LINE_ELEMENTS) {
        for (int i = 0; i < LINE_ELEMENTS; i++)
          pairs[i] = pair_of(line[2 * (k + i)], line[2 * (k + i) + 1]);
        memcpy(line + k, pairs, sizeof pairs);
      }
    }
    return;
  }
  if (depth % 2) memset(at(piece, 0, depth), 0, count * ELEMENT_BYTES);
  for (int64_t k = 0; k < depth; k += 2)
    for (int64_t index = 0; index < count; index += LINE_ELEMENTS) {
      const uint32_t *first = (uint32_t *)at(piece, index, k), *second = first + piece.column_stride;
      for (int i = 0; i < LINE_ELEMENTS; i++) pairs[i] = pair_of(first[i], second[i]);
      memcpy(at(piece, index, k / 2), pairs, sizeof pairs);
    }
}

// The first `count` indices by `depth` steps.
static view piece_of(side source, int64_t count, int64_t depth, element *buffer) {
  const kina_evaluator *evaluator = source.matrix->evaluator;
  if (!evaluator) return from(source.stored, source.index, source.k);
  int64_t k = source.k * STEPS_PER_ELEMENT;
  depth = min(depth * STEPS_PER_ELEMENT, source.whole_depth - k);
  view piece = evaluated(evaluator, (kina_piece){source.batch, source.index, count, k, depth}, buffer);
  if (IS_PAIRED) join_pairs(piece, count, depth);
  return piece;
}

static panels pack_side(side b, int64_t n, int64_t depth, const workspace *space) {
  if (!b.matrix->evaluator)
    return pack_b(transposed(from(b.stored, b.index, b.k)), depth, n, space);
  panels packed = empty_panels(depth, space);
  packed_slab wanted = {b.matrix, depth, n, b.batch, b.index, b.k};
  if (is_same_slab(space->held, &wanted)) return packed;
  *space->held = wanted;
  bool along_k = is_along_k(&b);
  int64_t width = along_k ? PIECE_LINES : PIECE_LENGTH;
  int64_t steps = along_k ? PIECE_LENGTH / STEPS_PER_ELEMENT : STREAMED_LINES;
  for (int64_t k = 0; k < depth; k += steps)
    for (int64_t column = 0; column < n; column += width) {
      int64_t count = min(width, n - column), part = min(steps, depth - k);
      view piece = piece_of(side_from(b, column, k), count, part, space->b_chunk);
      element *target = at(packed.first, k, 0) + column / TILE_COLUMNS * packed.step;
      (along_k ? TYPED(kina_pack_transposed) : TYPED(kina_pack_panels))(
          piece.data, b.matrix->evaluator->pitch, part, count, target, packed.step);
    }
  return packed;
}

// Here and below, an operand of `slab` counts only if it has no evaluator.
static void multiply_packed_sides(side a, side b, const block *slab, const block *next,
                                  bool accumulate, const workspace *space) {
  panels packed = pack_side(b, slab->n, slab->k, space);
  schedule_c_lines(slab, space->c_line_offsets);
  region next_b = b.matrix->evaluator ? (region){0} : region_of_next_b(slab, next), nothing = {0};
  for (int64_t row = 0; row < slab->m; row += STRIP_ROWS) {
    block strip = {.c = from(slab->c, row, 0), min(STRIP_ROWS, slab->m - row), slab->n, slab->k};
    strip.a = piece_of(side_from(a, row, 0), strip.m, strip.k, space->a_chunk);
    bool b_is_due = slab->m - row - strip.m < LOOKAHEAD_ROWS;
    multiply_strip(&strip, packed, accumulate, &nothing, b_is_due ? &next_b : &nothing, space);
  }
}

// The few rows of A, contiguous along k.
static view dense_rows(side a, int64_t rows, int64_t depth, const workspace *space) {
  bool along_k = is_along_k(&a);
  if (along_k && (!a.matrix->evaluator || depth <= PIECE_LENGTH))
    return piece_of(a, rows, depth, space->a_chunk);
  view dense = {space->a_chunk, depth, 1};
  for (int64_t k = 0, steps = along_k ? PIECE_LENGTH : PIECE_LINES; k < depth; k += steps) {
    int64_t part = min(steps, depth - k);
    view piece = piece_of(side_from(a, 0, k), rows, part, space->b_chunk);
    for (int64_t row = 0; row < rows; row++)
      if (along_k)
        memcpy(at(dense, row, k), at(piece, row, 0), part * ELEMENT_BYTES);
      else
        for (int64_t i = 0; i < part; i++) *at(dense, row, k + i) = *at(piece, row, i);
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

static void multiply_dots_of_side(side b, const block *slab, bool accumulate, const workspace *space) {
  dots_kernel *kernel = dots_of_halves(b.matrix->storage);
  if (kernel) {
    int64_t stride = b.stored.row_stride;
    const uint16_t *first = (const uint16_t *)b.stored.data + b.index * stride + b.k;
    return run_dots(kernel, slab, (const char *)first, stride * sizeof *first, accumulate);
  }
  for (int64_t column = 0; column < slab->n; column += DOT_GROUP)
    for (int64_t k = 0; k < slab->k; k += PIECE_LENGTH) {
      block part = slab_of(slab, k, PIECE_LENGTH);
      part.c = from(part.c, 0, column);
      part.n = min(DOT_GROUP, slab->n - column);
      part.b = transposed(piece_of(side_from(b, column, k), part.n, part.k, space->b_chunk));
      multiply_dots(&part, accumulate || k > 0, space);
    }
}

// Each slab is summed by itself and then added, so that a long sum does not stall.
static void multiply_rows_of_side(side b, const block *slab, bool accumulate, const workspace *space) {
  block partial = *slab;
  partial.c = (view){space->sums, round_up(slab->n, LANES), 1};
  for (int64_t k = 0; k < slab->k; k += STREAMED_LINES)
    for (int64_t column = 0; column < slab->n; column += PIECE_LENGTH) {
      block part = slab_of(&partial, k, STREAMED_LINES);
      part.c = from(part.c, 0, column);
      part.n = min(PIECE_LENGTH, slab->n - column);
      part.b = transposed(piece_of(side_from(b, column, k), part.n, part.k, space->b_chunk));
      space->held->data = NULL;  // every piece has the same address
      multiply_in_place(&part, k > 0, space);
    }
  TYPED(kina_write_rows)(partial.c.data, partial.c.row_stride, slab->c.data, slab->c.row_stride,
                         slab->m, slab->n, accumulate);
}

#endif
