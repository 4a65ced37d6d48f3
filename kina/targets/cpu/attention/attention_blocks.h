// Moves blocks between an operand and scratch, and multiplies them. In scratch a block is F32, and
// its rows are padded with zeros to whole vectors.
#pragma once

#include <string.h>

#include "attention_vectors.h"

// Part of an operand. Its strides count bytes.
typedef struct {
  char *data;
  int64_t dtype, row_stride, column_stride;
} matrix;

// Part of scratch. `pitch` counts elements.
typedef struct {
  float *data;
  int64_t pitch;
} block;

// The loops that `inner_loops.py` generates. The first two give a vector for each row of a tile,
// whose lanes are still to be reduced. The second also replaces each score by exp(score - peak).
void kina_row_maxima_f32(vector *maxima, const float *tile, int64_t pitch, int64_t rows,
                         int64_t count);
void kina_exponentiate_f32(vector *sums, float *tile, const float *peaks, int64_t pitch,
                           int64_t rows, int64_t count);
typedef void row_copy(float *block, char *matrix, int64_t pitch, int64_t row_stride,
                      int64_t column_stride, int64_t rows, int64_t width);
row_copy kina_load_f32_as_f32, kina_load_f16_as_f32, kina_load_bf16_as_f32;
row_copy kina_store_f32_from_f32, kina_store_f16_from_f32, kina_store_bf16_from_f32;

// These two read keys and values in place, for a few queries. Their strides count
// bytes. The first gives the unreduced dot products with LANES keys, repeating the last of `count`.
typedef void key_stream(vector dots[][LANES], const float *q, const char *k, int64_t rows,
                        int64_t q_pitch, int64_t k_stride, int64_t count, int64_t width);
typedef void value_stream(const tile *operands, int64_t rows, int64_t width);
key_stream kina_stream_f32_keys_f32, kina_stream_f16_keys_f32, kina_stream_bf16_keys_f32;
value_stream kina_stream_f32_values_f32, kina_stream_f16_values_f32, kina_stream_bf16_values_f32;

#define LOOP_FOR(m, verb, rest)                           \
  ((m).dtype == DTYPE_F32   ? kina_##verb##_f32_##rest    \
   : (m).dtype == DTYPE_F16 ? kina_##verb##_f16_##rest    \
                            : kina_##verb##_bf16_##rest)

INLINE float *row_of(block b, int64_t row) { return b.data + row * b.pitch; }
INLINE block from_row(block b, int64_t row) { return (block){row_of(b, row), b.pitch}; }

static inline void clear_rows(block b, int64_t rows) {
  memset(b.data, 0, rows * b.pitch * sizeof(float));
}

static inline void load_rows(block to, matrix from, int64_t rows, int64_t width) {
  row_copy *load = LOOP_FOR(from, load, as_f32);
  load(to.data, from.data, to.pitch, from.row_stride, from.column_stride, rows, width);
}

static inline void store_rows(matrix to, block from, int64_t rows, int64_t width) {
  row_copy *store = LOOP_FOR(to, store, from_f32);
  store(from.data, to.data, from.pitch, to.row_stride, to.column_stride, rows, width);
}

static inline void pack_transposed(block panels, block rows, int64_t count, int64_t width) {
  kina_pack_transposed_f32(rows.data, rows.pitch, width, count, panels.data, panels.pitch);
}

// Rows of F32 are packed from where they lie, and any others pass through `spare`.
static inline void load_transposed(block panels, block spare, matrix from, int64_t count,
                                   int64_t width) {
  block rows = {(float *)from.data, from.row_stride / (int64_t)sizeof(float)};
  if (from.dtype != DTYPE_F32 || from.column_stride != sizeof(float))
    load_rows(rows = spare, from, count, width);
  pack_transposed(panels, rows, count, width);
}

// The last two register tiles share their rows evenly, since a low one has too few sums in flight.
INLINE int64_t tile_height(int64_t rows_left) {
  return rows_left <= TILE_ROWS ? rows_left : rows_left < 2 * TILE_ROWS ? rows_left / 2 : TILE_ROWS;
}

INLINE const int64_t *row_offsets(int64_t offsets[TILE_ROWS], int64_t stride) {
  UNROLLED for (int row = 0; row < TILE_ROWS; row++) offsets[row] = row * stride;
  return offsets;
}

// c = a b, where `b` is `columns` of the packed panels from `first`, which starts a vector.
static inline void multiply_packed(block c, block a, block panels, int64_t first, int64_t rows,
                                   int64_t depth, int64_t columns) {
  int64_t offsets[TILE_ROWS];
  tile t = {.a_row_offsets = row_offsets(offsets, a.pitch), .a_column_stride = 1,
            .b_row_stride = TILE_COLUMNS, .c_row_stride = c.pitch, .depth = depth};
  for (int64_t column = 0, width; column < columns; column += width) {
    const int64_t skipped = (first + column) % TILE_COLUMNS;
    width = min(TILE_COLUMNS - skipped, columns - column);
    t.b = row_of(panels, (first + column) / TILE_COLUMNS) + skipped;
    for (int64_t row = 0; row < rows; row += tile_height(rows - row)) {
      t.a = row_of(a, row), t.c = row_of(c, row) + column;
      kina_tile_f32(&t, tile_height(rows - row), divide_up(width, LANES));
    }
  }
}

typedef enum { AS_IS, TRANSPOSED } orientation;

// c += a b, or c += transpose(a) b.
static inline void add_product(block c, orientation of_a, block a, block b, int64_t rows,
                               int64_t depth, int64_t columns) {
  const int64_t vectors = divide_up(columns, LANES), left_over = vectors % (TILE_COLUMNS / LANES);
  const int64_t whole = (vectors - left_over) * LANES, a_row_stride = of_a == AS_IS ? a.pitch : 1;
  int64_t offsets[TILE_ROWS];
  tile t = {.a_row_offsets = row_offsets(offsets, a_row_stride),
            .a_column_stride = of_a == AS_IS ? 1 : a.pitch, .b_row_stride = b.pitch,
            .c_row_stride = c.pitch, .depth = depth, .accumulate = true};
  for (int64_t row = 0; row < rows; row += tile_height(rows - row)) {
    t.a = a.data + row * a_row_stride, t.b = b.data, t.c = row_of(c, row);
    if (whole) kina_tiles_across_f32(&t, tile_height(rows - row), whole);
    t.b += whole, t.c += whole;
    if (left_over) kina_tile_f32(&t, tile_height(rows - row), left_over);
  }
}

// scores = q transpose(k). For a few queries the time is that of reading `k`, so it is not copied.
static inline void stream_keys(block scores, block q, matrix k, int64_t rows, int64_t count,
                               int64_t width) {
  key_stream *stream = LOOP_FOR(k, stream, keys_f32);
  vector dots[SCORE_TILE_STREAMED_ROWS][LANES];
  for (int64_t row = 0; row < rows; row += SCORE_TILE_STREAMED_ROWS)
    for (int64_t first = 0; first < count; first += LANES) {
      const int64_t height = min(SCORE_TILE_STREAMED_ROWS, rows - row);
      const char *keys = k.data + first * k.row_stride;
      stream(dots, row_of(q, row), keys, height, q.pitch, k.row_stride, count - first, width);
      for (int64_t i = 0; i < height; i++)
        AT(row_of(scores, row + i) + first) = reduce_each(SUM, dots[i]);
    }
}

// sums += weights v, likewise.
static inline void stream_values(block sums, block weights, matrix v, int64_t rows, int64_t count,
                                 int64_t width) {
  int64_t offsets[TILE_ROWS];
  tile t = {.b = (const float *)v.data, .a_row_offsets = row_offsets(offsets, weights.pitch),
            .a_column_stride = 1, .b_row_stride = v.row_stride, .c_row_stride = sums.pitch,
            .depth = count, .accumulate = true};
  for (int64_t row = 0; row < rows; row += SCORE_TILE_STREAMED_ROWS) {
    t.a = row_of(weights, row), t.c = row_of(sums, row);
    LOOP_FOR(v, stream, values_f32)(&t, min(SCORE_TILE_STREAMED_ROWS, rows - row), width);
  }
}
