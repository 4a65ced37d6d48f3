// How one thread multiplies one block of a product of scaled bytes. Each block of 32 steps of k is
// summed exactly, in integers, and then scaled and added in F32.
//
// The dot products take B's codes as they are stored. Its zero point is made up for afterwards, by a
// *correction*: the sum of A's codes times minus that zero.
#pragma once

#include "byte_vectors.h"
#include "gemm_kernels.h"

#define EACH(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)

enum {
  HALF_BLOCK = BLOCK / 2,
  BLOCK_WORDS = BLOCK / 4,
  MAX_DOT_ROWS = 8,
  DOT_COLUMNS = 4,
  MAX_DOT_BLOCKS = 512,
  // Unpacking fills the processor's window, so that by itself it has few reads in flight.
  CODES_AHEAD = 1024,
  SCALES_AHEAD = 128,
  BYTE_TILE_ROWS = KINA_GEMM_VECTOR_REGISTERS == 32 ? 6 : 4,
  BYTE_TILE_VECTORS = 2,
  PANEL_COLUMNS = BYTE_TILE_VECTORS * LANES,
  MAX_TILE_BLOCKS = 64,
  MAX_BLOCK_ROWS = 192,
  // Where the dot products take no whole bytes, each nibble of one is multiplied by itself.
  BYTE_PLANES = WHOLE_BYTES ? 1 : 2,
  TRANSPOSED_WORDS = 64,
};

// The part of an operand that a block reads. Strides lead to the next row of A or column of B.
typedef struct {
  const kina_scaled_bytes *source;
  const uint8_t *codes;
  const uint16_t *scales;
  int64_t code_stride, scale_stride, scale_step;
  int64_t first_block;
} byte_operand;

typedef struct {
  byte_operand a, b;
  float *c;
  int64_t c_stride, m, n, blocks;
  bool accumulate;
} byte_slab;

// A block of a row of A. Beside nibbles, the partners of the low ones come first.
typedef struct {
  int8_t codes[BLOCK];
  float scale;
  int32_t corrections[BYTE_PLANES];
} row_block;

// What one vector of a column of B is multiplied by.
typedef struct {
  bytes low, high;
  ints correction;
  floats scale;
} dot_step;

// A block of a panel of B.
typedef struct {
  bytes codes[BYTE_PLANES][BLOCK_WORDS][BYTE_TILE_VECTORS];
  floats scales[BYTE_TILE_VECTORS];
} panel_block;

// A thread's scratch. `byte_blocking.h` gives each part its size.
enum { ROW_BLOCKS, DOT_STEPS, DOT_SCALES, PANEL_BLOCKS, TRANSPOSED, BYTE_SCRATCH_PARTS };

typedef struct {
  row_block *rows;  // by tile, block and row; or for dot products, one row
  dot_step *steps;  // by row
  uint16_t *scales;  // by column of a group
  panel_block *panel;
  float (*transposed)[TILE_COLUMNS];
} byte_workspace;

INLINE bool has_nibbles(const byte_operand *x) { return x->source->format.nibble_distance > 0; }
INLINE int64_t block_bytes(const byte_operand *x) { return has_nibbles(x) ? HALF_BLOCK : BLOCK; }

INLINE int64_t steps_in_row(const byte_slab *slab) {
  return divide_up(slab->blocks * block_bytes(&slab->b), VECTOR_BYTES);
}

INLINE const uint8_t *codes_at(const byte_operand *x, int64_t index, int64_t block) {
  return x->codes + index * x->code_stride + (x->first_block + block) * block_bytes(x);
}

INLINE const uint16_t *scale_at(const byte_operand *x, int64_t index, int64_t block) {
  int64_t shared = x->source->format.blocks_per_scale, step = x->first_block + block;
  if (shared > 1) step = divide(step, shared);
  return x->scales + index * x->scale_stride + step * x->scale_step;
}

// What turns a stored byte of B into the operand of `add_dot`, and that operand's zero point.
INLINE uint8_t flip_of(const byte_operand *b) {
  return has_nibbles(b) ? b->source->format.flip * 0x11 : b->source->format.flip ^ BYTE_BIAS;
}
INLINE int32_t zero_of(const byte_operand *b) {
  return b->source->format.zero - (has_nibbles(b) ? 0 : BYTE_BIAS);
}

static void separate_partners(int8_t codes[BLOCK], int64_t distance) {
  int8_t given[BLOCK];
  memcpy(given, codes, BLOCK);
  for (int byte = 0; byte < HALF_BLOCK; byte++) {
    int low = byte + (byte & -distance);
    codes[byte] = given[low];
    codes[HALF_BLOCK + byte] = given[low + distance];
  }
}

static void read_row(const byte_slab *slab, int64_t row, row_block *blocks, int64_t spacing) {
  const byte_operand a = slab->a;
  const uint8_t flip = a.source->format.flip ^ 0x80;
  const int scale_type = a.source->scales.storage;
  const int64_t distance = slab->b.source->format.nibble_distance, count = slab->blocks;
  const int32_t zero = zero_of(&slab->b);
  const uint8_t *codes = codes_at(&a, row, 0);
  for (int64_t index = 0; index < count; index++, blocks += spacing, codes += BLOCK) {
    int8_t block[BLOCK];
    for (int i = 0; i < BLOCK; i++) block[i] = codes[i] ^ flip;
    memcpy(blocks->codes, block, BLOCK);
    if (distance % HALF_BLOCK) separate_partners(blocks->codes, distance);
    blocks->scale = float_of(*scale_at(&a, row, index), scale_type);
    int32_t sum = sum_of_block(block);
    EACH(plane, BYTE_PLANES)
      blocks->corrections[plane] = -sum * (WHOLE_BYTES ? zero : zero & 15 << 4 * plane);
  }
}

// Few rows: each column of B is read once, along k.

// The last vector of a column ends where the column does, and may overlap the one before it.
static void prepare_steps(const byte_slab *slab, int64_t row, const byte_workspace *space) {
  row_block *blocks = space->rows;
  read_row(slab, row, blocks, 1);
  const bool nibbles = has_nibbles(&slab->b);
  const int64_t length = slab->blocks * block_bytes(&slab->b);
  const bytes ones = (bytes){0} + 1;
  dot_step *const steps = space->steps + row * steps_in_row(slab), *step = steps;
  for (int64_t start = 0; start < length; start += VECTOR_BYTES, step++) {
    int64_t first = min(start, length - VECTOR_BYTES);
    *step = (dot_step){0};
    for (int64_t at = start - first; at < VECTOR_BYTES; at += HALF_BLOCK) {
      uint64_t half = (first + at) / HALF_BLOCK;
      const row_block *block = &blocks[nibbles ? half : half / 2];
      const int8_t *codes = block->codes + (nibbles ? 0 : half % 2 * HALF_BLOCK);
      memcpy((char *)&step->low + at, codes, HALF_BLOCK);
      if (nibbles) memcpy((char *)&step->high + at, codes + HALF_BLOCK, HALF_BLOCK);
      EACH(lane, 4) ((float *)&step->scale)[at / 4 + lane] = block->scale;
    }
  }
  for (dot_step *each = steps; each < step; each++) {
    ints sums = add_dot(add_dot((ints){0}, ones, each->low), ones, each->high);
    each->correction = finish_dot(sums, 1, (ints){0}) * -zero_of(&slab->b);
  }
}

INLINE ints dot_of(bytes w, const dot_step *x, bool nibbles) {
  ints start = start_dot(x->correction);
  if (nibbles) {
    ints sums = add_dot(add_dot(start, low_nibbles(w), x->low), high_nibbles(w), x->high);
    return finish_dot(sums, 1, x->correction);
  }
  if (WHOLE_BYTES) return add_dot(start, w, x->low);
  ints low = finish_dot(add_dot(start, low_nibbles(w), x->low), 1, x->correction);
  return finish_dot(add_dot(start, high_nibbles(w), x->low), 16, low);
}

typedef struct {
  const uint8_t *codes[DOT_COLUMNS];
  const uint16_t *scales[DOT_COLUMNS];
} column_group;

INLINE void dots(const column_group *group, const dot_step *x, int64_t length, uint8_t flip,
                 bool nibbles, int scale_type, float totals[DOT_COLUMNS]) {
  const uint64_t per_block = nibbles ? HALF_BLOCK : BLOCK;
  floats sums[DOT_COLUMNS];
  EACH(i, DOT_COLUMNS) sums[i] = (floats){0};
  for (int64_t start = 0; start < length; start += VECTOR_BYTES, x++) {
    uint64_t at = min(start, length - VECTOR_BYTES);
    EACH(i, DOT_COLUMNS) {
      __builtin_prefetch(group->codes[i] + at + CODES_AHEAD);
      ints dot = dot_of(load_bytes(group->codes[i] + at) ^ flip, x, nibbles);
      floats scale =
          spread_scales(group->scales[i] + at / per_block, VECTOR_BYTES / per_block, scale_type);
      sums[i] = multiply_add(__builtin_convertvector(dot, floats), scale * x->scale, sums[i]);
    }
  }
  sum_lanes(sums, totals);
}

// The columns of a group lie far apart, so that memory sees a few long streams.
INLINE void multiply_dots_of(const byte_slab *slab, const byte_workspace *space, bool nibbles,
                             int scale_type) {
  const byte_operand b = slab->b;
  const int64_t groups = divide_up(slab->n, DOT_COLUMNS), length = slab->blocks * block_bytes(&b);
  const int64_t steps = steps_in_row(slab);
  const bool has_dense_scales = b.scale_step == 1 && b.source->format.blocks_per_scale == 1;
  const uint8_t flip = flip_of(&b), *codes = codes_at(&b, 0, 0);
  const uint16_t *scales = scale_at(&b, 0, 0);
  for (int64_t first = 0; first < groups; first++) {
    column_group group;
    EACH(i, DOT_COLUMNS) {
      int64_t column = min(first + i * groups, slab->n - 1);
      __builtin_prefetch(scales + column * b.scale_stride + SCALES_AHEAD);
      group.codes[i] = codes + column * b.code_stride;
      uint16_t *gathered = space->scales + i * slab->blocks;
      group.scales[i] = has_dense_scales ? scales + column * b.scale_stride : gathered;
      for (int64_t block = 0; !has_dense_scales && block < slab->blocks; block++)
        gathered[block] = *scale_at(&b, column, block);
    }
    for (int64_t row = 0; row < slab->m; row++) {
      float totals[DOT_COLUMNS], *c = slab->c + row * slab->c_stride;
      dots(&group, space->steps + row * steps, length, flip, nibbles, scale_type, totals);
      EACH(i, DOT_COLUMNS) {
        int64_t column = first + i * groups;
        if (column < slab->n) c[column] = slab->accumulate ? c[column] + totals[i] : totals[i];
      }
    }
  }
}

static void multiply_byte_dots(const byte_slab *slab, bool is_prepared, const byte_workspace *space) {
  for (int64_t row = 0; !is_prepared && row < slab->m; row++) prepare_steps(slab, row, space);
  bool is_f16 = slab->b.source->scales.storage == STORAGE_F16;
  if (has_nibbles(&slab->b))
    is_f16 ? multiply_dots_of(slab, space, true, STORAGE_F16)
           : multiply_dots_of(slab, space, true, STORAGE_BF16);
  else
    is_f16 ? multiply_dots_of(slab, space, false, STORAGE_F16)
           : multiply_dots_of(slab, space, false, STORAGE_BF16);
}

// Many rows: B is packed a panel at a time, which every tile of rows then reads from the cache.

// `word` counts from the start of the slab's column.
INLINE void unpack_word(bytes codes, uint64_t word, int vector, bool nibbles, panel_block *panel) {
  if (nibbles) {
    enum { WORDS = BLOCK_WORDS / 2 };
    panel[word / WORDS].codes[0][word % WORDS][vector] = low_nibbles(codes);
    panel[word / WORDS].codes[0][word % WORDS + WORDS][vector] = high_nibbles(codes);
    return;
  }
  EACH(plane, BYTE_PLANES)
    panel[word / BLOCK_WORDS].codes[plane][word % BLOCK_WORDS][vector] =
        WHOLE_BYTES ? codes : plane ? high_nibbles(codes) : low_nibbles(codes);
}

static void pack_panel(const byte_slab *slab, int64_t column, int64_t width, const byte_workspace *space) {
  const byte_operand b = slab->b;
  panel_block *panel = space->panel;
  const int64_t blocks = slab->blocks, words = blocks * block_bytes(&b) / 4;
  const uint8_t flip = flip_of(&b);
  const bool nibbles = has_nibbles(&b);
  for (int64_t first = 0; first < words; first += TRANSPOSED_WORDS) {
    int64_t count = min(TRANSPOSED_WORDS, words - first);
    kina_pack_transposed_f32((const float *)codes_at(&b, column, 0) + first, b.code_stride / 4, count,
                             width, space->transposed[0], 0);
    for (int64_t word = 0; word < count; word++)
      EACH(vector, BYTE_TILE_VECTORS) {
        bytes codes = load_bytes(&space->transposed[word][vector * LANES]) ^ flip;
        unpack_word(codes, first + word, vector, nibbles, panel);
      }
  }
  const int scale_type = b.source->scales.storage;
  for (int64_t block = 0; block < blocks; block++) {
    const uint16_t *scales = scale_at(&b, column, block);
    float *target = (float *)panel[block].scales;
    for (int64_t i = 0; i < width; i++) target[i] = float_of(scales[i * b.scale_stride], scale_type);
    for (int64_t i = width; i < PANEL_COLUMNS; i++) target[i] = 0;
  }
}

typedef floats byte_tile[BYTE_TILE_ROWS][BYTE_TILE_VECTORS];

INLINE void add_plane(const row_block *rows, const panel_block *block, int plane, byte_tile sums) {
  ints dots[BYTE_TILE_ROWS][BYTE_TILE_VECTORS];
  EACH(row, BYTE_TILE_ROWS) EACH(vector, BYTE_TILE_VECTORS)
    dots[row][vector] = start_dot(splat_int(rows[row].corrections[plane]));
  EACH(word, BLOCK_WORDS) EACH(row, BYTE_TILE_ROWS) {
    int32_t four;
    memcpy(&four, rows[row].codes + 4 * word, sizeof four);
    EACH(vector, BYTE_TILE_VECTORS) {
      ints *dot = &dots[row][vector];
      *dot = add_dot(*dot, block->codes[plane][word][vector], (bytes)splat_int(four));
      KEEP_IN_REGISTER(*dot);
    }
  }
  EACH(row, BYTE_TILE_ROWS) EACH(vector, BYTE_TILE_VECTORS) {
    ints correction = splat_int(rows[row].corrections[plane]);
    ints dot = finish_dot(dots[row][vector], 1 << 4 * plane, correction);
    floats scale = block->scales[vector] * splat_float(rows[row].scale);
    sums[row][vector] = multiply_add(__builtin_convertvector(dot, floats), scale, sums[row][vector]);
  }
}

static __attribute__((noinline)) void multiply_tile(const row_block *rows, const panel_block *panel,
                                                    int64_t blocks, int planes, byte_tile result) {
  byte_tile sums;
  EACH(row, BYTE_TILE_ROWS) EACH(vector, BYTE_TILE_VECTORS) sums[row][vector] = (floats){0};
  for (int plane = 0; plane < (WHOLE_BYTES ? 1 : planes); plane++)
    for (int64_t block = 0; block < blocks; block++)
      add_plane(rows + block * BYTE_TILE_ROWS, &panel[block], plane, sums);
  EACH(row, BYTE_TILE_ROWS) EACH(vector, BYTE_TILE_VECTORS) result[row][vector] = sums[row][vector];
}

static void prefetch_column(const byte_slab *slab, int64_t column) {
  const uint8_t *end = codes_at(&slab->b, column, slab->blocks);
  for (const uint8_t *line = codes_at(&slab->b, column, 0); line < end; line += LINE_BYTES)
    __builtin_prefetch(line, 0, 2);
  __builtin_prefetch(scale_at(&slab->b, column, 0), 0, 2);
  __builtin_prefetch(scale_at(&slab->b, column, slab->blocks - 1), 0, 2);
}

static void multiply_byte_tiles(const byte_slab *slab, bool is_prepared, const byte_workspace *space) {
  const int64_t tiles = divide_up(slab->m, BYTE_TILE_ROWS), blocks = slab->blocks;
  const int64_t tile_size = blocks * BYTE_TILE_ROWS, fetched = divide_up(PANEL_COLUMNS, tiles);
  row_block *rows = space->rows;
  // A short last tile repeats its last row.
  for (int64_t row = 0; !is_prepared && row < tiles * BYTE_TILE_ROWS; row++)
    read_row(slab, min(row, slab->m - 1),
             rows + row / BYTE_TILE_ROWS * tile_size + row % BYTE_TILE_ROWS, BYTE_TILE_ROWS);
  int planes = has_nibbles(&slab->b) ? 1 : BYTE_PLANES;
  for (int64_t column = 0; column < slab->n; column += PANEL_COLUMNS) {
    int64_t width = min(PANEL_COLUMNS, slab->n - column);
    pack_panel(slab, column, width, space);
    for (int64_t tile = 0; tile < tiles; tile++) {
      // A prefetch never faults, so it may run on into the next block's columns.
      for (int64_t i = tile * fetched; i < min((tile + 1) * fetched, PANEL_COLUMNS); i++)
        prefetch_column(slab, column + PANEL_COLUMNS + i);
      byte_tile sums[2];  // the second is only there to be read past
      multiply_tile(rows + tile * tile_size, space->panel, blocks, planes, sums[0]);
      int64_t row = tile * BYTE_TILE_ROWS;
      kina_write_rows_f32((float *)sums, PANEL_COLUMNS, slab->c + row * slab->c_stride + column,
                          slab->c_stride, min(BYTE_TILE_ROWS, slab->m - row), width,
                          slab->accumulate);
    }
  }
}
