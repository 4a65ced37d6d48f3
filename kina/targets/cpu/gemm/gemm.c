// The matrix product: chooses a method, cuts the result into blocks, and shares them among threads.
// It is compiled once for each `KINA_GEMM_ELEMENT`.
//
// The method, the depth of slabs and the parts of k fix the order of every sum, so they depend only
// on sizes and strides. The number of threads may change nothing but the bounds of blocks.
#include "gemm_blocks.h"
#include "support.h"

enum {
  // Work counts multiply-adds.
  MAX_SCALAR_WORK = 128,
  MIN_TASK_WORK = 4096 * LANES,
  // Reading an element from memory takes about as long as this much work.
  READ_WORK = 8,
  MAX_DOT_ROWS = 6,
  MIN_DOT_DEPTH = 8,
  // Of B, for each task that reads it only once. Less would make short streams.
  STREAM_ELEMENTS = 1024 * 1024 / ELEMENT_BYTES,
  MAX_IN_PLACE_ROWS = 3 * TILE_ROWS,
  MIN_STREAMED_COLUMNS = 512 / ELEMENT_BYTES + 1,
  // Hardware prefetchers follow only a few rows at once.
  STREAMED_DEPTH = 8,
  MAX_STREAMED_SLABS = 4096,
  SHORT_BLOCK_ROWS = STRIP_ROWS,
  MAX_BLOCK_ROWS = 8 * STRIP_ROWS,
  // Whole tiles on every target, and wide enough for an epilogue's vectors.
  COLUMN_UNIT = 64,
  MIN_PART_DEPTH = 512,
  MAX_PARTS = 64,
  PARTIAL_ELEMENTS = 128 * 1024 / ELEMENT_BYTES,
  TASKS_PER_THREAD = 16,
};

// The partial results of a product that is cut along k follow the first thread's workspace.
typedef struct {
  workspace space;
  _Alignas(LINE_BYTES) element partials[PARTIAL_ELEMENTS + LANES];
} scratch;
_Static_assert(sizeof(scratch) <= KINA_GEMM_SCRATCH, "the scratch is too small");

typedef enum {
  SCALARS,   // too small for vectors to pay
  DOTS,      // few rows, and the columns of B are contiguous
  IN_PLACE,  // few rows, and the rows of B are contiguous: tiles read B where it is
  STREAMED,  // the same for a large, wide B, which is read along a few rows at a time
  PACKED,    // tiles read a packed copy of B
} method;

// A size, cut into `count` pieces of `size`, of which the last may be short.
typedef struct {
  int64_t size, count;
} cut;

typedef struct {
  const kina_call *call;
  const kina_product *product;
  block whole;
  bool swapped;  // `whole` is the transpose of the product
  method method;
  int64_t batch, slab_depth;
  cut parts, rows, columns;
  int64_t block_count, blocks_per_task;
  packed_slab *held;  // by each thread
} plan;

static cut cut_into(int64_t total, int64_t pieces, int64_t unit) {
  if (pieces <= 1) return (cut){total, 1};
  int64_t size = round_up(divide_up(total, pieces), unit);
  return (cut){size, divide_up(total, size)};
}

// Even pieces of at most `limit`, rounded down to whole units.
static cut cut_to_fit(int64_t total, int64_t limit, int64_t unit) {
  return cut_into(total, total <= limit ? 1 : divide_up(total, limit - limit % unit), unit);
}

static view view_of(const kina_matrix *matrix) {
  return (view){(element *)matrix->data, matrix->row_stride, matrix->column_stride};
}

static bool is_tiny(const block *work) {
  return max(work->m, max(work->n, work->k)) <= MAX_SCALAR_WORK &&
         work->m * work->n * work->k <= MAX_SCALAR_WORK;
}

// A matrix times a column is a row times the transpose, for which there are methods.
static void orient(plan *job) {
  block *work = &job->whole;
  if (work->m == 1) work->c.row_stride = 1;
  bool has_dots = work->a.column_stride == 1 && work->k >= MIN_DOT_DEPTH;
  job->swapped = work->n == 1 && work->m > 1 && (has_dots || work->c.row_stride == 1);
  if (job->swapped)
    *work =
        (block){transposed(work->b), transposed(work->a), transposed(work->c), 1, work->m, work->k};
}

static method choose_method(const block *work) {
  if (is_tiny(work)) return SCALARS;
  if (work->m <= MAX_DOT_ROWS && work->b.row_stride == 1 && work->k >= MIN_DOT_DEPTH) return DOTS;
  if (work->m > MAX_IN_PLACE_ROWS || work->b.column_stride != 1) return PACKED;
  bool is_large = work->k * work->n * ELEMENT_BYTES > PANELS_BYTES;
  if (work->n < MIN_STREAMED_COLUMNS || !is_large) return IN_PLACE;
  return work->m <= TILE_ROWS ? STREAMED : PACKED;
}

// A small result of a long k is summed in parts, which gives threads work and keeps sums short.
static cut choose_parts(const plan *job) {
  const block *work = &job->whole;
  int64_t least = MIN_PART_DEPTH;
  // Keep streams long. They run along the rows of B in one method, and its columns in the other.
  if (job->method == STREAMED) least = min(least, divide_up(STREAM_ELEMENTS, work->n));
  if (job->method == DOTS && work->n > COLUMN_UNIT) least = MAX_DOT_DEPTH;
  if (job->batch > 1 || work->k < 2 * least || work->c.column_stride != 1) return (cut){work->k, 1};
  int64_t room = min(MAX_PARTS, divide(PARTIAL_ELEMENTS, work->m * work->n));
  int64_t parts = 1;
  while (2 * parts <= min(room, divide(work->k, least))) parts *= 2;
  return cut_into(work->k, parts, LANES);
}

static int64_t choose_slab_depth(const plan *job) {
  int64_t k = job->parts.size, limit = MAX_TILE_DEPTH;
  // Each step along a transposed A takes a line of the first-level cache. A narrow tile does too
  // little with that line to afford losing it.
  if (job->method == PACKED && job->whole.a.column_stride != 1 && TILE_COLUMNS <= LINE_ELEMENTS)
    limit /= 2;
  if (job->method == DOTS)
    limit = job->whole.a.column_stride == 1 ? MAX_DOT_DEPTH : divide(MAX_DOT_DEPTH, job->whole.m);
  if (job->method == STREAMED) limit = min(limit, max(STREAMED_DEPTH, k / MAX_STREAMED_SLABS));
  return cut_to_fit(k, limit, min(limit, LINE_ELEMENTS)).size;
}

static int64_t widest_block(const plan *job) {
  if (job->method != DOTS && job->method != PACKED) return MAX_BLOCK_COLUMNS;
  int64_t elements = job->method == DOTS ? 2 * STREAM_ELEMENTS : PANELS_BYTES / ELEMENT_BYTES;
  return min(MAX_BLOCK_COLUMNS, divide(elements, job->slab_depth));
}

// How many tasks the product can keep busy for long enough to repay handing them out.
static int64_t worthwhile_tasks(const plan *job) {
  const block *work = &job->whole;
  double total = (double)job->batch * max(work->n, LANES) *
                 ((work->m + READ_WORK) * (double)work->k + 2 * READ_WORK * work->m);
  int64_t most = job->call->threads == 1 ? 1 : job->call->threads * TASKS_PER_THREAD;
  return total >= (double)most * MIN_TASK_WORK ? most : max(1, total / MIN_TASK_WORK);
}

// How long the busiest thread takes over a grid of blocks, each of which packs its own operands.
static double grid_time(const plan *job, cut rows, cut columns) {
  int64_t threads = job->call->threads, bands = job->batch * job->parts.count * rows.count;
  int64_t full_blocks = bands * (columns.count - 1), rounds = divide_up(full_blocks, threads);
  int64_t full_width = columns.size + 2 * READ_WORK;
  int64_t last_width = job->whole.n - (columns.count - 1) * columns.size + 2 * READ_WORK;
  // A band's last block may be narrow. Such blocks first fill the gaps that the full ones leave.
  int64_t in_gaps = (rounds * threads - full_blocks) * divide(full_width, last_width);
  int64_t last_rounds = divide_up(max(0, bands - in_gaps), threads);
  return (double)(rows.size + 2 * READ_WORK) * (rounds * full_width + last_rounds * last_width);
}

// Cuts finer than the caches ask for, where that keeps more threads at work.
static void balance(plan *job) {
  const block *work = &job->whole;
  int threads = job->call->threads;
  int64_t fewest_rows = job->rows.count, fewest_columns = job->columns.count;
  int64_t most_rows = min(fewest_rows + threads - 1, max(fewest_rows, work->m / (2 * TILE_ROWS)));
  double best = grid_time(job, job->rows, job->columns);
  for (int64_t row_count = fewest_rows; row_count <= most_rows; row_count++) {
    cut rows = cut_into(work->m, row_count, TILE_ROWS);
    int64_t most_columns = fewest_columns + divide_up(threads, row_count);
    for (int64_t column_count = fewest_columns; column_count <= most_columns; column_count++) {
      cut columns = cut_into(work->n, column_count, COLUMN_UNIT);
      double time = grid_time(job, rows, columns);
      if (time >= best) continue;
      best = time;
      job->rows = rows;
      job->columns = columns;
    }
  }
}

static void choose_blocks(plan *job) {
  const block *work = &job->whole;
  int64_t tasks = worthwhile_tasks(job), products = job->batch * job->parts.count;
  job->rows = cut_to_fit(work->m, MAX_BLOCK_ROWS, TILE_ROWS);
  job->columns = cut_to_fit(work->n, widest_block(job), COLUMN_UNIT);
  bool packs_once = job->columns.count == 1 && job->slab_depth >= work->k;
  if (packs_once && work->m >= SHORT_BLOCK_ROWS * job->call->threads) {
    // Short blocks then cost nothing. They even out the threads, and reach the epilogue warmer.
    int64_t pieces = max(divide_up(tasks, products), work->m / SHORT_BLOCK_ROWS);
    job->rows = cut_into(work->m, pieces, 2 * TILE_ROWS);
  } else if (tasks > 1) {
    balance(job);
  }
  job->block_count = products * job->rows.count * job->columns.count;
  job->blocks_per_task =
      tasks == 1 ? job->block_count : max(1, divide(job->block_count, 4 * tasks));
}

// Takes the next digit off a mixed-radix number.
static int64_t take_digit(int64_t *number, int64_t radix) {
  if (radix == 1) return 0;
  int64_t rest = divide(*number, radix), digit = *number - rest * radix;
  *number = rest;
  return digit;
}

static view partial_result(const plan *job, int64_t part) {
  element *partials = ((scratch *)kina_scratch(job->call, 0))->partials;
  return (view){partials + part * job->whole.m * job->whole.n, job->whole.n, 1};
}

typedef struct {
  block work;
  int64_t row, column;
} placed_block;

// Blocks are numbered by batch, part, row and column, so a thread's share is a range of rows.
static placed_block block_at(const plan *job, int64_t index) {
  if (index == job->block_count) return (placed_block){0};
  int64_t column = take_digit(&index, job->columns.count) * job->columns.size;
  int64_t row = take_digit(&index, job->rows.count) * job->rows.size;
  int64_t part = take_digit(&index, job->parts.count);
  block work = slab_of(&job->whole, part * job->parts.size, job->parts.size);
  if (job->parts.count > 1) work.c = partial_result(job, part);
  const kina_product *product = job->product;
  for (int64_t axis = product->batch_rank - 1; axis >= 0; axis--) {
    int64_t position = take_digit(&index, product->batch_sizes[axis]);
    (job->swapped ? &work.b : &work.a)->data += position * product->a.batch_strides[axis];
    (job->swapped ? &work.a : &work.b)->data += position * product->b.batch_strides[axis];
    work.c.data += position * product->c.batch_strides[axis];
  }
  work.a = from(work.a, row, 0);
  work.b = from(work.b, 0, column);
  work.c = from(work.c, row, column);
  work.m = min(job->rows.size, work.m - row);
  work.n = min(job->columns.size, work.n - column);
  return (placed_block){work, row, column};
}

static void multiply_block(const plan *job, const block *work, const block *following, int thread) {
  if (job->method == SCALARS) return multiply_scalars(work);
  workspace *space = &((scratch *)kina_scratch(job->call, thread))->space;
  int64_t depth = job->slab_depth, count = divide_up(work->k, depth);
  for (int64_t index = 0; index < count; index++) {
    block slab = job->method == STREAMED ? interleaved_slab(work, index, count)
                                         : slab_of(work, index * depth, depth);
    if (job->method == DOTS) {
      multiply_dots(&slab, index > 0, space);
    } else if (job->method != PACKED) {
      multiply_in_place(&slab, index > 0, space, &job->held[thread]);
    } else {
      block next = index + 1 < count ? slab_of(work, (index + 1) * depth, depth)
                                     : slab_of(following, 0, depth);
      multiply_packed(&slab, &next, index > 0, space, &job->held[thread]);
    }
  }
}

static void finish(const plan *job, const placed_block *done, int thread) {
  kina_epilogue *epilogue = job->product->epilogue;
  void *context = job->product->epilogue_context;
  if (epilogue == NULL) return;
  if (job->swapped)
    epilogue(context, done->column, done->work.n, done->row, done->work.m, thread);
  else
    epilogue(context, done->row, done->work.m, done->column, done->work.n, thread);
}

static void run_task(void *context, int64_t task, int thread) {
  const plan *job = context;
  int64_t first = task * job->blocks_per_task;
  int64_t end = min(first + job->blocks_per_task, job->block_count);
  placed_block following = block_at(job, first);
  for (int64_t index = first; index < end; index++) {
    placed_block current = following;
    following = block_at(job, index + 1);
    multiply_block(job, &current.work, &following.work, thread);
    if (job->parts.count == 1) finish(job, &current, thread);
  }
}

static void add_parts(const plan *job) {
  const block *work = &job->whole;
  for (int64_t part = 0; part < job->parts.count; part++)
    TYPED(kina_write_rows)(partial_result(job, part).data, work->n, work->c.data,
                           work->c.row_stride, work->m, work->n, part > 0);
  finish(job, &(placed_block){*work, 0, 0}, 0);
}

static void plan_and_run(const kina_call *call, const kina_product *product, const block *whole) {
  packed_slab held[call->threads];
  for (int thread = 0; thread < call->threads; thread++) held[thread].data = NULL;
  plan job = {.call = call, .product = product, .whole = *whole, .batch = 1, .held = held};
  for (int64_t axis = 0; axis < product->batch_rank; axis++)
    job.batch *= product->batch_sizes[axis];
  orient(&job);
  job.method = choose_method(&job.whole);
  job.parts = choose_parts(&job);
  job.slab_depth = choose_slab_depth(&job);
  choose_blocks(&job);
  kina_parallel(call, run_task, &job, divide_up(job.block_count, job.blocks_per_task));
  if (job.parts.count > 1) add_parts(&job);
}

void TYPED(kina_gemm)(const kina_call *call, const kina_product *product) {
  block whole = {view_of(&product->a), view_of(&product->b), view_of(&product->c),
                 product->m,           product->n,           product->k};
  if (product->batch_rank > 0 || !is_tiny(&whole)) return plan_and_run(call, product, &whole);
  multiply_scalars(&whole);
  if (product->epilogue) product->epilogue(product->epilogue_context, 0, whole.m, 0, whole.n, 0);
}
