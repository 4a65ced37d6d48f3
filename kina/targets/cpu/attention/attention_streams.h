// The two products for a few queries, as in decoding. Their time is that of reading the keys and
// values, so those are read once and in place. Their rows must be whole vectors.
#ifndef KINA_ATTENTION_STREAMS_H
#define KINA_ATTENTION_STREAMS_H

#include "attention_blocks.h"

TEMPLATE void stream_keys(int rows, element type, block scores, block q, matrix k, int64_t count,
                          int64_t width) {
  vector dots[TILE_ROWS][LANES];
  for (int64_t first = 0; first < count; first += LANES) {
    for (int64_t lane = 0; lane < LANES; lane++, k.data += k.row_stride) {
      vector sums[TILE_ROWS] = {0};
      for (int64_t i = 0; i < (first + lane < count ? width : 0); i += LANES) {
        const char *part = k.data + i * size_of(type);
        __builtin_prefetch(part + PREFETCH_ROWS * k.row_stride);
        const vector key = widen(type, part);
        UNROLLED for (int row = 0; row < rows; row++)
          sums[row] = multiply_add(AT(row_of(q, row) + i), key, sums[row]);
      }
      UNROLLED for (int row = 0; row < rows; row++) dots[row][lane] = sums[row];
    }
    for (int row = 0; row < rows; row++) AT(row_of(scores, row) + first) = reduce_each(SUM, dots[row]);
  }
}

TEMPLATE void stream_values(int rows, element type, block sums, block weights, matrix v,
                            int64_t count, int64_t width) {
  const product p = {sums, weights.data, weights.pitch, 1, v.data, v.row_stride, count, 1};
  int64_t column = 0;
  for (; column + TILE_VECTORS * LANES <= width; column += TILE_VECTORS * LANES)
    multiply_tile(rows, TILE_VECTORS, type, 1, &p, 0, column);
  for (; column < width; column += LANES) multiply_tile(rows, 1, type, 1, &p, 0, column);
}

typedef enum { KEYS, VALUES } streamed;

TEMPLATE void stream_tile(streamed kind, int rows, element type, block c, block a, matrix b,
                          int64_t count, int64_t width) {
  if (kind == KEYS)
    stream_keys(rows, type, c, a, b, count, width);
  else
    stream_values(rows, type, c, a, b, count, width);
}

TEMPLATE void stream_rows(streamed kind, int rows, block c, block a, matrix b, int64_t count,
                          int64_t width) {
  if (b.type == F32) stream_tile(kind, rows, F32, c, a, b, count, width);
  if (b.type == F16) stream_tile(kind, rows, F16, c, a, b, count, width);
  if (b.type == BF16) stream_tile(kind, rows, BF16, c, a, b, count, width);
}

// c = a transpose(b) for `count` keys, or c += a b for as many values.
static void stream(streamed kind, block c, block a, matrix b, int64_t rows, int64_t count,
                   int64_t width) {
  for (; rows > 0; rows -= TILE_ROWS, c = from_row(c, TILE_ROWS), a = from_row(a, TILE_ROWS)) {
    if (rows == 1) stream_rows(kind, 1, c, a, b, count, width);
    if (rows == 2) stream_rows(kind, 2, c, a, b, count, width);
    if (rows == 3) stream_rows(kind, 3, c, a, b, count, width);
    if (rows >= 4) stream_rows(kind, 4, c, a, b, count, width);
  }
}

#endif
