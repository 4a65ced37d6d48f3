// The two products for a few queries, as in decoding. Their time is that of reading the keys and
// values, so those are read once and in place. Their rows must be whole vectors.
// It is compiled once for each `element` that a library streams, which is STREAMED_TYPE.
#include "attention_blocks.h"

enum { KEYS_AT_ONCE = TILE_VECTORS == 4 ? 4 : 2 };

// The products of a few keys at once, which share each load of a query.
TEMPLATE void dot_keys(int rows, element type, vector dots[][LANES], int64_t lane, block q,
                       const char *const keys[], int64_t ahead, int64_t width) {
  vector sums[TILE_ROWS][KEYS_AT_ONCE] = {0};
  for (int64_t i = 0; i < width; i += LANES) {
    vector parts[KEYS_AT_ONCE];
    UNROLLED for (int key = 0; key < KEYS_AT_ONCE; key++) {
      prefetch(keys[key] + i * size_of(type) + ahead);
      parts[key] = widen(type, keys[key] + i * size_of(type));
    }
    UNROLLED for (int row = 0; row < rows; row++) {
      const vector query = AT(row_of(q, row) + i);
      UNROLLED for (int key = 0; key < KEYS_AT_ONCE; key++)
        sums[row][key] = multiply_add(query, parts[key], sums[row][key]);
    }
  }
  UNROLLED for (int row = 0; row < rows; row++)
    UNROLLED for (int key = 0; key < KEYS_AT_ONCE; key++) dots[row][lane + key] = sums[row][key];
}

TEMPLATE void stream_keys(int rows, element type, block scores, block q, matrix k, int64_t count,
                          int64_t width) {
  vector dots[TILE_ROWS][LANES];
  for (int64_t first = 0; first < count; first += LANES) {
    for (int64_t lane = 0; lane < LANES; lane += KEYS_AT_ONCE) {
      const char *keys[KEYS_AT_ONCE];  // past the end, the last one stands in
      UNROLLED for (int key = 0; key < KEYS_AT_ONCE; key++)
        keys[key] = k.data + smaller(first + lane + key, count - 1) * k.row_stride;
      dot_keys(rows, type, dots, lane, q, keys, PREFETCH_ROWS * k.row_stride, width);
    }
    for (int row = 0; row < rows; row++)
      AT(row_of(scores, row) + first) = reduce_each(SUM, dots[row]);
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

TEMPLATE void stream_rows(streamed kind, int rows, block c, block a, matrix b, int64_t count,
                          int64_t width) {
  if (kind == KEYS)
    stream_keys(rows, STREAMED_TYPE, c, a, b, count, width);
  else
    stream_values(rows, STREAMED_TYPE, c, a, b, count, width);
}

void STREAMED_NAME(streamed kind, block c, block a, matrix b, int64_t rows, int64_t count,
                   int64_t width) {
  for (; rows > 0; rows -= TILE_ROWS, c = from_row(c, TILE_ROWS), a = from_row(a, TILE_ROWS)) {
    if (rows == 1) stream_rows(kind, 1, c, a, b, count, width);
    if (rows == 2) stream_rows(kind, 2, c, a, b, count, width);
    if (rows == 3) stream_rows(kind, 3, c, a, b, count, width);
    if (rows >= 4) stream_rows(kind, 4, c, a, b, count, width);
  }
}
