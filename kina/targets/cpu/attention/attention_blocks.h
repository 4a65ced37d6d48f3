// Moves blocks between an operand and scratch, and multiplies them. In scratch a block is F32, and
// its rows are padded with zeros to whole vectors.
#ifndef KINA_ATTENTION_BLOCKS_H
#define KINA_ATTENTION_BLOCKS_H

#include "attention_vectors.h"

// Part of an operand. Its strides count bytes.
typedef struct {
  char *data;
  element type;
  int64_t row_stride, column_stride;
} matrix;

// Part of scratch. `pitch` counts elements.
typedef struct {
  float *data;
  int64_t pitch;
} block;

enum { TILE_ROWS = 4, PREFETCH_ROWS = 48, CACHE_LINE = 64 };

// To the second level of cache, which can wait for many more lines at once than the first.
TEMPLATE void prefetch(const char *address) { __builtin_prefetch(address, 0, 1); }

TEMPLATE float *row_of(block b, int64_t row) { return b.data + row * b.pitch; }
TEMPLATE block from_row(block b, int64_t row) { return (block){row_of(b, row), b.pitch}; }
TEMPLATE block from_column(block b, int64_t column) { return (block){b.data + column, b.pitch}; }

static inline void clear_rows(block b, int64_t rows) {
  memset(b.data, 0, rows * b.pitch * sizeof(float));
}

// Whether each row is at least a vector of adjacent elements. The last one may then overlap.
TEMPLATE int has_vectors(matrix m, int64_t width) {
  return m.column_stride == size_of(m.type) && width >= LANES;
}

TEMPLATE void load_typed(element type, block to, matrix from, int64_t rows, int64_t width) {
  const int64_t size = size_of(type), last = width - LANES;
  char *data = from.data;
  float *row = to.data;
  if (has_vectors(from, width)) {
    for (; rows > 0; rows--, row += to.pitch, data += from.row_stride) {
      if (width % LANES) AT(row + width / LANES * LANES) = splat(0);
      for (int64_t i = 0; i < last; i += LANES) AT(row + i) = widen(type, data + i * size);
      AT(row + last) = widen(type, data + last * size);
    }
    return;
  }
  // All rows are gathered before any is widened, since a load stalls behind smaller stores.
  clear_rows(to, rows);
  for (int64_t left = rows; left > 0; left--, row += to.pitch, data += from.row_stride)
    for (int64_t i = 0; i < width; i++)
      memcpy((char *)row + i * size, data + i * from.column_stride, size);
  for (row = to.data; type != F32 && rows > 0; rows--, row += to.pitch)
    for (int64_t i = round_up(width, LANES) - LANES; i >= 0; i -= LANES)
      AT(row + i) = widen(type, (char *)row + i * size);
}

static void load_rows(block to, matrix from, int64_t rows, int64_t width) {
  if (from.type == F32) load_typed(F32, to, from, rows, width);
  if (from.type == F16) load_typed(F16, to, from, rows, width);
  if (from.type == BF16) load_typed(BF16, to, from, rows, width);
}

TEMPLATE void store_typed(element type, matrix to, block from, int64_t rows, int64_t width) {
  const int64_t size = size_of(type), last = width - LANES;
  char *data = to.data;
  for (float *row = from.data; rows > 0; rows--, row += from.pitch, data += to.row_stride) {
    if (has_vectors(to, width)) {
      for (int64_t i = 0; i < last; i += LANES) narrow(type, data + i * size, AT(row + i));
      narrow(type, data + last * size, AT(row + last));
      continue;
    }
    for (int64_t i = 0; type != F32 && i < width; i += LANES)
      narrow(type, (char *)row + i * size, AT(row + i));
    for (int64_t i = 0; i < width; i++)
      memcpy(data + i * to.column_stride, (char *)row + i * size, size);
  }
}

// It may spoil `from`.
static void store_rows(matrix to, block from, int64_t rows, int64_t width) {
  if (to.type == F32) store_typed(F32, to, from, rows, width);
  if (to.type == F16) store_typed(F16, to, from, rows, width);
  if (to.type == BF16) store_typed(BF16, to, from, rows, width);
}

// Loads `count` rows as the columns of `to`. They pass through `rows`, and stay there.
static void load_transposed(block to, block rows, matrix from, int64_t count, int64_t width) {
  for (int64_t first = 0; first < count; first += LANES, from.data += LANES * from.row_stride) {
    const int64_t present = smaller(LANES, count - first);
    load_rows(from_row(rows, first), from, present, width);
    if (present < LANES) clear_rows(from_row(rows, count), LANES - present);
    for (int64_t column = 0; column < width; column += LANES) {
      vector square[LANES];
      UNROLLED for (int i = 0; i < LANES; i++) square[i] = AT(row_of(rows, first + i) + column);
      transpose_square(square);
      UNROLLED for (int i = 0; i < LANES; i++) AT(row_of(to, column + i) + first) = square[i];
    }
  }
}

// c = a b, or c += a b. Element (i, j) of `a` is `a[i * a_row + j * a_column]`.
typedef struct {
  block c;
  const float *a;
  int64_t a_row, a_column;
  const char *b;
  int64_t b_row_bytes, depth;
  int accumulates;
} product;

// The part of `c` that stays in registers. With `streams`, `b` comes from memory, not from cache.
TEMPLATE void multiply_tile(int rows, int vectors, element type, int streams, const product *p,
                            int64_t row, int64_t column) {
  const block c = from_column(from_row(p->c, row), column);
  const float *a = p->a + row * p->a_row;
  const char *b = p->b + column * size_of(type);
  const int64_t a_row = p->a_row, a_column = p->a_column, b_row = p->b_row_bytes;
  vector sums[2 * TILE_ROWS][TILE_VECTORS], right[TILE_VECTORS];
  UNROLLED for (int i = 0; i < rows; i++)
    UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = splat(0);
  for (int64_t left = p->depth; left > 0; left--, a += a_column, b += b_row) {
    UNROLLED for (int j = 0; j < vectors; j++) {
      const int64_t offset = j * LANES * size_of(type);
      if (streams && offset % CACHE_LINE == 0) prefetch(b + offset + PREFETCH_ROWS * b_row);
      right[j] = widen(type, b + offset);
    }
    UNROLLED for (int i = 0; i < rows; i++)
      UNROLLED for (int j = 0; j < vectors; j++)
        sums[i][j] = multiply_add(splat(a[i * a_row]), right[j], sums[i][j]);
  }
  if (p->accumulates) {
    UNROLLED for (int i = 0; i < rows; i++)
      UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] += AT(row_of(c, i) + j * LANES);
  }
  UNROLLED for (int i = 0; i < rows; i++)
    UNROLLED for (int j = 0; j < vectors; j++) AT(row_of(c, i) + j * LANES) = sums[i][j];
}

// A narrow tile is twice as tall, to have as many sums in flight.
TEMPLATE void multiply_panel(int vectors, const product *p, int64_t rows, int64_t column) {
  int64_t row = 0;
  if (2 * vectors <= TILE_VECTORS)
    for (; row + TILE_ROWS < rows; row += 2 * TILE_ROWS)
      multiply_tile(2 * TILE_ROWS, vectors, F32, 0, p, row, column);
  for (; row < rows; row += TILE_ROWS) multiply_tile(TILE_ROWS, vectors, F32, 0, p, row, column);
}

// Works on whole tiles, so `a` and `c` need rows up to a multiple of TILE_ROWS.
static void multiply_blocks(const product *p, int64_t rows, int64_t columns) {
  for (int64_t column = 0; column < columns; column += TILE_VECTORS * LANES) {
    const int64_t left = ceil_div(columns - column, LANES);
    if (left >= TILE_VECTORS)
      multiply_panel(TILE_VECTORS, p, rows, column);
    else if (left == 3)
      multiply_panel(3, p, rows, column);
    else if (left == 2)
      multiply_panel(2, p, rows, column);
    else
      multiply_panel(1, p, rows, column);
  }
}

typedef enum { OVERWRITE, ADD, ADD_TRANSPOSED } product_kind;

// c = a b, c += a b, or c += transpose(a) b.
TEMPLATE void multiply(product_kind kind, block c, block a, block b, int64_t rows, int64_t depth,
                       int64_t columns) {
  const int transposed = kind == ADD_TRANSPOSED;
  const product p = {.c = c,
                     .a = a.data,
                     .a_row = transposed ? 1 : a.pitch,
                     .a_column = transposed ? a.pitch : 1,
                     .b = (const char *)b.data,
                     .b_row_bytes = b.pitch * sizeof(float),
                     .depth = depth,
                     .accumulates = kind != OVERWRITE};
  multiply_blocks(&p, rows, columns);
}

typedef enum { KEYS, VALUES } streamed;

// c = a transpose(b) for `count` keys, or c += a b for as many values, with `b` read in place.
typedef void streaming_product(streamed kind, block c, block a, matrix b, int64_t rows,
                               int64_t count, int64_t width);

#endif
