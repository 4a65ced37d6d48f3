// How a product of scaled bytes is cut up, and how much scratch that takes: a pure function, which
// `tests/backend/c/byte_blocking.c` checks by itself. The order of each sum depends only on the
// sizes.
#pragma once

#include "byte_blocks.h"

enum {
  // Multiply-adds. Reading a byte of B from memory takes about as long as `READ_WORK` of them.
  MIN_TASK_WORK = 1 << 19,
  READ_WORK = 16,
  // Of B, for each task that reads it only once. Less would make short streams.
  STREAM_BYTES = 1 << 20,
  // Keeps a block of the result in the second-level cache for the epilogue.
  MAX_BLOCK_COLUMNS = 256,
  BLOCKS_PER_THREAD = 4,
};

typedef struct {
  bool has_few_rows;
  cut rows, columns, slabs;  // slabs count blocks of k
  int64_t block_count, blocks_per_task;
  int64_t scratch_bytes[BYTE_SCRATCH_PARTS];
} byte_blocking;

// Every thread reads all the rows of a band, so the columns are cut first.
static void choose_blocks(byte_blocking *plan, const kina_product *product, int most_threads) {
  int64_t m = product->m, n = product->n, k = product->k, batch = batch_count(product);
  double work = (double)batch * (m + READ_WORK) * n * k;
  int64_t threads = max(1, min(most_threads, work / MIN_TASK_WORK));
  plan->rows = cut_to_fit(m, MAX_BLOCK_ROWS, BYTE_TILE_ROWS);
  if (plan->has_few_rows) {
    int64_t shares = divide_up(threads, batch);
    plan->columns =
        cut_into(n, round_up(divide_up(n * k, 2 * STREAM_BYTES), shares), LINE_ELEMENTS);
  } else {
    // With one slab, A is prepared once, so narrow blocks cost nothing and even out the threads.
    int64_t wanted = divide_up(threads * BLOCKS_PER_THREAD, batch * plan->rows.count);
    int64_t chunks = plan->slabs.count > 1 ? max(wanted, n / MAX_BLOCK_COLUMNS) : n / PANEL_COLUMNS;
    plan->columns = cut_into(n, chunks, PANEL_COLUMNS);
    if (batch * plan->rows.count * plan->columns.count < 2 * threads)
      plan->rows = cut_into(m, divide_up(2 * threads, batch * plan->columns.count), BYTE_TILE_ROWS);
  }
  plan->block_count = batch * plan->rows.count * plan->columns.count;
  plan->blocks_per_task =
      threads == 1 ? plan->block_count : divide_up(plan->block_count, 64 * threads);
}

static void size_scratch(byte_blocking *plan, const kina_scaled_bytes *b) {
  const int64_t blocks = plan->slabs.size, rows = plan->rows.size;
  int64_t *bytes = plan->scratch_bytes;
  if (plan->has_few_rows) {
    const byte_slab deepest = {.b.source = b, .blocks = blocks};
    bytes[ROW_BLOCKS] = blocks * sizeof(row_block);
    bytes[DOT_STEPS] = rows * steps_in_row(&deepest) * sizeof(dot_step);
    bytes[DOT_SCALES] = DOT_COLUMNS * blocks * sizeof(uint16_t);
  } else {
    bytes[ROW_BLOCKS] = round_up(rows, BYTE_TILE_ROWS) * blocks * sizeof(row_block);
    bytes[PANEL_BLOCKS] = blocks * sizeof(panel_block);
    bytes[TRANSPOSED] = sizeof(float[TRANSPOSED_WORDS][TILE_COLUMNS]);
  }
}

static byte_blocking choose_byte_blocking(const kina_product *product, const kina_scaled_bytes *b,
                                          int threads) {
  byte_blocking plan = {.has_few_rows = product->m <= MAX_DOT_ROWS};
  plan.slabs =
      cut_to_fit(product->k / BLOCK, plan.has_few_rows ? MAX_DOT_BLOCKS : MAX_TILE_BLOCKS, 1);
  choose_blocks(&plan, product, threads);
  size_scratch(&plan, b);
  return plan;
}

// The first block of k in a slab. Slabs are even, so that none is shorter than a vector.
static int64_t slab_start(const byte_blocking *plan, const kina_product *product, int64_t slab) {
  return divide(product->k / BLOCK * slab, plan->slabs.count);
}
