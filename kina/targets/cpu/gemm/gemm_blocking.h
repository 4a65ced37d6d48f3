// How a product is cut up, and how much scratch that takes. It is a pure function of the sizes, the
// strides and the count of threads, which `tests/backend/c/gemm_blocking.c` checks by itself.
//
// The method, the depth of slabs and the parts of k fix the order of every sum, so they depend only
// on sizes and strides. The number of threads may change nothing but the bounds of blocks.
#pragma once

#include "gemm_panels.h"

enum {
  // Work counts multiply-adds.
  MAX_SCALAR_WORK = 128,
  MIN_TASK_WORK = 4096 * LANES,
  // Reading an element from memory takes about as long as this much work.
  READ_WORK = 8,
  MAX_DOT_ROWS = KINA_GEMM_DOT_ROWS,
  MIN_DOT_DEPTH = 8,
  // Long dot products beat packing B for more rows.
  LONG_DOT_DEPTH = 16 * LANES,
  MAX_LONG_DOT_ROWS = 4 * DOT_HEIGHT,
  // Of B, for each task that reads it only once. Less would make short streams.
  STREAM_ELEMENTS = 1024 * 1024 / ELEMENT_BYTES,
  MIN_STREAMED_COLUMNS = 512 / ELEMENT_BYTES + 1,
  // Hardware prefetchers follow only a few rows at once.
  STREAMED_DEPTH = 8,
  MAX_STREAMED_SLABS = 4096,
  SHORT_BLOCK_ROWS = STRIP_ROWS,
  // Whole tiles on every target, and wide enough for an epilogue's vectors.
  COLUMN_UNIT = 64,
  DOT_COLUMN_UNIT = LINE_ELEMENTS,
  MIN_PART_DEPTH = 512,
  MAX_PARTS = 64,
  PARTIAL_ELEMENTS = 128 * 1024 / ELEMENT_BYTES,
  MIN_SHARED_PARTIALS = PARTIAL_ELEMENTS / 4,
  TASKS_PER_THREAD = 16,
  // Over stored panels, a slab of A and the block of C stay in the second-level cache.
  MAX_PANELS_ROWS = 5 * STRIP_ROWS,
  MAX_PANELS_COLUMNS = 6 * COLUMN_UNIT,
};

typedef enum {
  SCALARS,   // too small for vectors to pay
  DOTS,      // few rows, and the columns of B are contiguous
  IN_PLACE,  // few rows, and the rows of B are contiguous: tiles read B where it is
  STREAMED,  // the same for a large, wide B, which is read along a few rows at a time
  PANELS,    // tiles read B where `bind` has packed it
  PACKED,    // tiles read a packed copy of B
} method;

typedef struct {
  const kina_product *product;
  int threads;
  block whole;
  bool swapped;      // `whole` is the transpose of the product
  bool is_computed;  // an operand has an evaluator
  method method;
  int64_t batch, slab_depth;
  cut parts, rows, columns;
  int64_t block_count, blocks_per_task;
  int64_t scratch_bytes[SCRATCH_PARTS];
} blocking;

// Of an operand with an evaluator, the view only tells which way its chunks are contiguous.
static view view_of(const kina_matrix *matrix, bool is_b) {
  if (!matrix->evaluator)
    return (view){(element *)matrix->data, matrix->row_stride, matrix->column_stride};
  return matrix->evaluator->is_along_k == is_b ? (view){NULL, 1, 0} : (view){NULL, 0, 1};
}

static block whole_of(const kina_product *product) {
  return (block){view_of(&product->a, false),
                 view_of(&product->b, true),
                 view_of(&product->c, false),
                 product->m,
                 product->n,
                 divide_up(product->k, STEPS_PER_ELEMENT)};
}

static bool keeps_sums(const blocking *plan) { return plan->product->c.storage != STORAGE_NOTHING; }

static bool is_tiny(const block *work) {
  return max(work->m, max(work->n, work->k)) <= MAX_SCALAR_WORK &&
         work->m * work->n * work->k <= MAX_SCALAR_WORK;
}

// A matrix times a column is a row times the transpose, for which there are methods.
static void orient(blocking *plan) {
  block *work = &plan->whole;
  if (work->m == 1) work->c.row_stride = 1;
  bool has_dots = work->a.column_stride == 1 && work->k >= MIN_DOT_DEPTH;
  bool is_column = work->n == 1 && work->m > 1 && !plan->is_computed && keeps_sums(plan);
  plan->swapped = is_column && (has_dots || work->c.row_stride == 1);
  if (plan->swapped)
    *work =
        (block){transposed(work->b), transposed(work->a), transposed(work->c), 1, work->m, work->k};
}

static bool suits_dots(const block *work) {
  if (work->b.row_stride != 1 || work->k < MIN_DOT_DEPTH) return false;
  return work->m <= MAX_DOT_ROWS || (work->m <= MAX_LONG_DOT_ROWS && work->k >= LONG_DOT_DEPTH);
}

static method choose_method(const blocking *plan) {
  const block *work = &plan->whole;
  if (plan->product->b.storage == STORAGE_PANELS) return PANELS;
  if (IS_PAIRED || !keeps_sums(plan)) return PACKED;
  if (is_tiny(work) && !plan->is_computed) return SCALARS;
  if (suits_dots(work)) return DOTS;
  if (work->m > MAX_IN_PLACE_ROWS || work->b.column_stride != 1) return PACKED;
  if (plan->is_computed) return IN_PLACE;
  bool is_large = work->k * work->n * ELEMENT_BYTES > PANELS_BYTES;
  if (work->n < MIN_STREAMED_COLUMNS || !is_large) return IN_PLACE;
  return work->m <= TILE_ROWS ? STREAMED : PACKED;
}

// A small result of a long k is summed in parts, which gives threads work and keeps sums short.
static cut choose_parts(const blocking *plan) {
  const block *work = &plan->whole;
  int64_t least = MIN_PART_DEPTH;
  // Keep streams long. They run along the rows of B in one method, and its columns in the other.
  if (plan->method == STREAMED) least = min(least, divide_up(STREAM_ELEMENTS, work->n));
  if (plan->method == DOTS && work->n > COLUMN_UNIT) least = MAX_DOT_DEPTH;
  if (plan->batch > 1 || work->k < 2 * least || work->c.column_stride != 1 || !keeps_sums(plan))
    return (cut){work->k, 1};
  int64_t room = min(MAX_PARTS, divide(PARTIAL_ELEMENTS, work->m * work->n));
  int64_t parts = 1;
  while (2 * parts <= min(room, divide(work->k, least))) parts *= 2;
  return cut_into(work->k, parts, LANES);
}

static int64_t choose_slab_depth(const blocking *plan) {
  int64_t k = plan->parts.size, limit = MAX_TILE_DEPTH;
  // Each step along a transposed A takes a line of the first-level cache. A narrow tile does too
  // little with that line to afford losing it.
  if (plan->method == PACKED && plan->whole.a.column_stride != 1 && TILE_COLUMNS <= LINE_ELEMENTS)
    limit /= 2;
  if ((plan->method == PACKED || plan->method == PANELS) && plan->product->a.evaluator)
    limit = min(limit, CHUNK_LENGTH / STEPS_PER_ELEMENT);
  if (plan->method == DOTS)
    limit = plan->whole.a.column_stride == 1 ? MAX_DOT_DEPTH : divide(MAX_DOT_DEPTH, plan->whole.m);
  if (plan->method == STREAMED) limit = min(limit, max(STREAMED_DEPTH, k / MAX_STREAMED_SLABS));
  return cut_to_fit(k, limit, min(limit, LINE_ELEMENTS)).size;
}

static int64_t widest_block(const blocking *plan) {
  if (!keeps_sums(plan)) return SUMS_PITCH - LINE_ELEMENTS;
  if (plan->method == IN_PLACE && plan->is_computed)  // its rows wait in the workspace's sums
    return min(MAX_BLOCK_COLUMNS, divide(MAX_BLOCK_ROWS * SUMS_PITCH, plan->whole.m) - LANES);
  if (plan->method == PANELS) return MAX_PANELS_COLUMNS;
  if (plan->method != DOTS && plan->method != PACKED) return MAX_BLOCK_COLUMNS;
  int64_t elements = plan->method == DOTS ? 2 * STREAM_ELEMENTS : PANELS_BYTES / ELEMENT_BYTES;
  int64_t columns = min(MAX_BLOCK_COLUMNS, divide(elements, plan->slab_depth));
  return plan->method == DOTS ? columns : columns - columns % TILE_COLUMNS;  // panels are whole
}

static int64_t column_unit(const blocking *plan) {
  return plan->method == DOTS ? DOT_COLUMN_UNIT : COLUMN_UNIT;
}

// How many tasks the product can keep busy for long enough to repay handing them out.
static int64_t worthwhile_tasks(const blocking *plan) {
  const block *work = &plan->whole;
  double total = (double)plan->batch * max(work->n, LANES) *
                 ((work->m + READ_WORK) * (double)work->k + 2 * READ_WORK * work->m);
  int64_t most = plan->threads == 1 ? 1 : plan->threads * TASKS_PER_THREAD;
  return total >= (double)most * MIN_TASK_WORK ? most : max(1, total / MIN_TASK_WORK);
}

// How long the busiest thread takes over a grid of blocks, each of which packs its own operands.
static double grid_time(const blocking *plan, cut rows, cut columns) {
  int64_t threads = plan->threads, bands = plan->batch * plan->parts.count * rows.count;
  int64_t full_blocks = bands * (columns.count - 1), rounds = divide_up(full_blocks, threads);
  int64_t full_width = columns.size + 2 * READ_WORK;
  int64_t last_width = plan->whole.n - (columns.count - 1) * columns.size + 2 * READ_WORK;
  // A band's last block may be narrow. Such blocks first fill the gaps that the full ones leave.
  int64_t in_gaps = (rounds * threads - full_blocks) * divide(full_width, last_width);
  int64_t last_rounds = divide_up(max(0, bands - in_gaps), threads);
  return (double)(rows.size + 2 * READ_WORK) * (rounds * full_width + last_rounds * last_width);
}

// Cuts finer than the caches ask for, where that keeps more threads at work.
static void balance(blocking *plan) {
  const block *work = &plan->whole;
  int threads = plan->threads;
  int64_t fewest_rows = plan->rows.count, fewest_columns = plan->columns.count;
  int64_t most_rows = min(fewest_rows + threads - 1, max(fewest_rows, work->m / (2 * TILE_ROWS)));
  double best = grid_time(plan, plan->rows, plan->columns);
  for (int64_t row_count = fewest_rows; row_count <= most_rows; row_count++) {
    cut rows = cut_into(work->m, row_count, TILE_ROWS);
    int64_t most_columns = fewest_columns + divide_up(threads, row_count);
    for (int64_t column_count = fewest_columns; column_count <= most_columns; column_count++) {
      cut columns = cut_into(work->n, column_count, column_unit(plan));
      double time = grid_time(plan, rows, columns);
      if (time >= best) continue;
      best = time;
      plan->rows = rows;
      plan->columns = columns;
    }
  }
}

static void choose_blocks(blocking *plan) {
  const block *work = &plan->whole;
  int64_t tasks = worthwhile_tasks(plan), products = plan->batch * plan->parts.count;
  const bool has_panels = plan->method == PANELS;
  plan->rows = cut_to_fit(work->m, has_panels ? MAX_PANELS_ROWS : MAX_BLOCK_ROWS, TILE_ROWS);
  plan->columns = cut_to_fit(work->n, widest_block(plan), column_unit(plan));
  bool packs_once = !has_panels && plan->columns.count == 1 && plan->slab_depth >= work->k;
  if (packs_once && work->m >= SHORT_BLOCK_ROWS * plan->threads) {
    // Short blocks then cost nothing. They even out the threads, and reach the epilogue warmer.
    int64_t chunks = max(divide_up(tasks, products), work->m / SHORT_BLOCK_ROWS);
    plan->rows = cut_into(work->m, chunks, 2 * TILE_ROWS);
  } else if (tasks > 1) {
    balance(plan);
  }
  plan->block_count = products * plan->rows.count * plan->columns.count;
  plan->blocks_per_task =
      tasks == 1 ? plan->block_count : max(1, divide(plan->block_count, 4 * tasks));
}

static int64_t chunk_elements(const kina_evaluator *evaluator, int64_t lines) {
  return evaluator ? lines * evaluator->pitch : 0;
}

static void size_scratch(blocking *plan) {
  const block *work = &plan->whole;
  const kina_evaluator *a = plan->product->a.evaluator, *b = plan->product->b.evaluator;
  const int64_t depth = plan->slab_depth, strip_rows = min(STRIP_ROWS, plan->rows.size);
  const bool is_packed = plan->method == PACKED || plan->method == PANELS;
  int64_t elements[SCRATCH_PARTS] = {0};
  if (plan->method == PACKED) {
    elements[B_PANELS] =
        divide_up(plan->columns.size, TILE_COLUMNS) * panel_step(depth, TILE_COLUMNS);
    if (!a && is_crowded(work->a))
      elements[A_PANELS] = divide_up(strip_rows, TILE_ROWS) * panel_step(depth, MICRO_PANEL_PITCH);
  }
  if (is_packed) {
    elements[A_CHUNK] =
        chunk_elements(a, a && a->is_along_k ? strip_rows : depth * STEPS_PER_ELEMENT);
  } else if (plan->is_computed) {
    elements[A_CHUNK] = max(work->m * depth, chunk_elements(a, work->m));
  } else if (plan->method == DOTS && work->a.column_stride != 1) {
    elements[A_CHUNK] = work->m * depth;
  }
  if (plan->method == IN_PLACE || plan->method == STREAMED || plan->method == PANELS)
    elements[B_PANELS] = panel_step(depth, TILE_COLUMNS);
  elements[B_CHUNK] =
      max(chunk_elements(b, CHUNK_LINES), is_packed ? 0 : chunk_elements(a, CHUNK_LINES));
  if (!keeps_sums(plan))
    elements[SUMS] = plan->rows.size * SUMS_PITCH;
  else if (plan->method == IN_PLACE && plan->is_computed)
    elements[SUMS] = readable_rows(work->m, round_up(plan->columns.size, LANES));
  elements[EDGE_TILE] = readable_rows(TILE_ROWS, TILE_COLUMNS);
  if (plan->parts.count > 1)
    elements[PARTIALS] = readable_rows(plan->parts.count * work->m, work->n);
  for (int part = 0; part < SCRATCH_PARTS; part++)
    plan->scratch_bytes[part] = elements[part] * ELEMENT_BYTES;
  if (is_packed) plan->scratch_bytes[C_LINE_OFFSETS] = depth / TILE_UNROLL * sizeof(int64_t);
}

static void choose_blocking(blocking *plan, const kina_product *product, int threads) {
  plan->product = product;
  plan->threads = threads;
  plan->whole = whole_of(product);
  plan->is_computed = product->a.evaluator || product->b.evaluator;
  plan->batch = batch_count(product);
  orient(plan);
  plan->method = choose_method(plan);
  plan->parts = choose_parts(plan);
  plan->slab_depth = choose_slab_depth(plan);
  choose_blocks(plan);
  size_scratch(plan);
}

// Where a block lies. It has the steps of k from `start` on that are in its part.
typedef struct {
  int64_t batch, part, row, column, start;
} block_position;

// Blocks are numbered by batch, part, row and column, so a thread's share is a range of rows.
static block_position position_of(const blocking *plan, int64_t index) {
  const int64_t column = take_digit(&index, plan->columns.count) * plan->columns.size;
  const int64_t row = take_digit(&index, plan->rows.count) * plan->rows.size;
  const int64_t part = take_digit(&index, plan->parts.count);
  return (block_position){index, part, row, column, part * plan->parts.size};
}
