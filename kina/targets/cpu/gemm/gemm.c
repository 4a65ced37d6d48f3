// The matrix product: chooses a method, cuts the result into blocks, and shares them among threads.
// It is compiled once for each `KINA_GEMM_ELEMENT`.
//
// The method, the depth of slabs and the parts of k fix the order of every sum, so they depend only
// on sizes and strides. The number of threads may change nothing but the bounds of blocks.
#include "cpu.h"
#include "gemm_computed.h"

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

typedef struct {
  const kina_call *call;
  const kina_product *product;
  block whole;
  int64_t whole_depth;  // in steps of k, which may be paired in `whole`
  bool swapped;         // `whole` is the transpose of the product
  bool is_computed;     // a side has an evaluator
  method method;
  int64_t batch, slab_depth;
  cut parts, rows, columns;
  int64_t block_count, blocks_per_task;
  packed_slab *held;  // by each thread
} plan;

// Of a side with an evaluator, the view only tells which way its pieces are contiguous.
static view view_of(const kina_matrix *matrix, bool is_b) {
  if (!matrix->evaluator)
    return (view){(element *)matrix->data, matrix->row_stride, matrix->column_stride};
  return matrix->evaluator->is_along_k == is_b ? (view){NULL, 1, 0} : (view){NULL, 0, 1};
}

static bool keeps_sums(const plan *job) { return job->product->c.storage != KINA_NOTHING; }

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

static method choose_method(const plan *job) {
  const block *work = &job->whole;
  if (IS_PAIRED || !keeps_sums(job)) return PACKED;
  if (is_tiny(work) && !job->is_computed) return SCALARS;
  if (work->m <= MAX_DOT_ROWS && work->b.row_stride == 1 && work->k >= MIN_DOT_DEPTH) return DOTS;
  if (work->m > MAX_IN_PLACE_ROWS || work->b.column_stride != 1) return PACKED;
  if (job->is_computed) return IN_PLACE;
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
  if (job->batch > 1 || work->k < 2 * least || work->c.column_stride != 1 || !keeps_sums(job))
    return (cut){work->k, 1};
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
  if (job->method == PACKED && job->product->a.evaluator)
    limit = min(limit, PIECE_LENGTH / STEPS_PER_ELEMENT);
  if (job->method == DOTS)
    limit = job->whole.a.column_stride == 1 ? MAX_DOT_DEPTH : divide(MAX_DOT_DEPTH, job->whole.m);
  if (job->method == STREAMED) limit = min(limit, max(STREAMED_DEPTH, k / MAX_STREAMED_SLABS));
  return cut_to_fit(k, limit, min(limit, LINE_ELEMENTS)).size;
}

static int64_t widest_block(const plan *job) {
  if (!keeps_sums(job)) return SUMS_PITCH - LINE_ELEMENTS;
  if (job->method == IN_PLACE && job->is_computed)  // its rows wait in the workspace's sums
    return min(MAX_BLOCK_COLUMNS, divide(MAX_BLOCK_ROWS * SUMS_PITCH, job->whole.m) - LANES);
  if (job->method != DOTS && job->method != PACKED) return MAX_BLOCK_COLUMNS;
  int64_t elements = job->method == DOTS ? 2 * STREAM_ELEMENTS : PANELS_BYTES / ELEMENT_BYTES;
  return min(MAX_BLOCK_COLUMNS, divide(elements, job->slab_depth));
}

static int64_t column_unit(const plan *job) {
  return job->method == DOTS ? DOT_COLUMN_UNIT : COLUMN_UNIT;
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
      cut columns = cut_into(work->n, column_count, column_unit(job));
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
  job->columns = cut_to_fit(work->n, widest_block(job), column_unit(job));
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

static workspace *workspace_of(const plan *job, int thread) {
  return &((scratch *)kina_scratch(job->call, thread))->space;
}

static view partial_result(const plan *job, int64_t part) {
  element *partials = ((scratch *)kina_scratch(job->call, 0))->partials;
  return (view){partials + part * job->whole.m * job->whole.n, job->whole.n, 1};
}

typedef struct {
  block work;
  int64_t batch, row, column, start;
} placed_block;

// Blocks are numbered by batch, part, row and column, so a thread's share is a range of rows.
static placed_block block_at(const plan *job, int64_t index, int thread) {
  if (index == job->block_count) return (placed_block){0};
  int64_t column = take_digit(&index, job->columns.count) * job->columns.size;
  int64_t row = take_digit(&index, job->rows.count) * job->rows.size;
  int64_t part = take_digit(&index, job->parts.count), start = part * job->parts.size;
  block work = slab_of(&job->whole, start, job->parts.size);
  if (job->parts.count > 1) work.c = partial_result(job, part);
  const kina_product *product = job->product;
  (job->swapped ? &work.b : &work.a)->data += batch_offset(product, &product->a, index);
  (job->swapped ? &work.a : &work.b)->data += batch_offset(product, &product->b, index);
  work.c.data += batch_offset(product, &product->c, index);
  work.a = from(work.a, row, 0);
  work.b = from(work.b, 0, column);
  work.c = keeps_sums(job) ? from(work.c, row, column)
                           : (view){workspace_of(job, thread)->sums, SUMS_PITCH, 1};
  work.m = min(job->rows.size, work.m - row);
  work.n = min(job->columns.size, work.n - column);
  return (placed_block){work, index, row, column, start};
}

static side side_of(const plan *job, const placed_block *place, bool is_b) {
  const kina_matrix *matrix = is_b ? &job->product->b : &job->product->a;
  int64_t bytes = matrix->storage == KINA_ACCUMULATOR_TYPE ? ELEMENT_BYTES : sizeof(uint16_t);
  char *data = matrix->data + batch_offset(job->product, matrix, place->batch) * bytes;
  view stored = {(element *)data, matrix->row_stride, matrix->column_stride};
  return (side){.matrix = matrix,
                .stored = is_b ? transposed(stored) : stored,
                .batch = place->batch,
                .index = is_b ? place->column : place->row,
                .k = place->start,
                .whole_depth = job->whole_depth};
}

// The slab of `work` that starts at `k`, or if there is none the first of `following`.
static block next_slab(const plan *job, const block *work, int64_t k, const block *following) {
  return k < work->k ? slab_of(work, k, job->slab_depth) : slab_of(following, 0, job->slab_depth);
}

static void multiply_computed_block(const plan *job, const placed_block *place,
                                    const block *following, int thread) {
  workspace *space = workspace_of(job, thread);
  for (int64_t k = 0; k < place->work.k; k += job->slab_depth) {
    block slab = slab_of(&place->work, k, job->slab_depth);
    side a = side_from(side_of(job, place, false), 0, k);
    side b = side_from(side_of(job, place, true), 0, k);
    if (IS_PAIRED || job->method == PACKED) {
      block next = next_slab(job, &place->work, k + slab.k, following);
      multiply_packed_sides(a, b, &slab, &next, k > 0, space, &job->held[thread]);
      continue;
    }
    slab.a = dense_rows(a, slab.m, slab.k, space);
    if (job->method == IN_PLACE)
      multiply_rows_of_side(b, &slab, k > 0, space);
    else if (b.matrix->evaluator)
      multiply_dots_of_side(b, &slab, k > 0, space);
    else
      multiply_dots(&slab, k > 0, space);
  }
}

static void multiply_block(const plan *job, const block *work, const block *following, int thread) {
  if (job->method == SCALARS) return multiply_scalars(work);
  workspace *space = workspace_of(job, thread);
  int64_t depth = job->slab_depth, count = divide_up(work->k, depth);
  for (int64_t index = 0; index < count; index++) {
    block slab = job->method == STREAMED ? interleaved_slab(work, index, count)
                                         : slab_of(work, index * depth, depth);
    if (job->method == DOTS) {
      multiply_dots(&slab, index > 0, space);
    } else if (job->method != PACKED) {
      multiply_in_place(&slab, index > 0, space, &job->held[thread]);
    } else {
      block next = next_slab(job, work, (index + 1) * depth, following);
      multiply_packed(&slab, &next, index > 0, space, &job->held[thread]);
    }
  }
}

static void finish(const plan *job, const placed_block *done) {
  if (job->product->epilogue == NULL) return;
  const block *work = &done->work;
  char *sums = (char *)work->c.data;
  kina_finished finished = {done->batch, done->row, work->m, done->column, work->n, sums};
  if (job->swapped)
    finished = (kina_finished){done->batch, done->column, work->n, done->row, work->m, sums};
  job->product->epilogue(job->product->epilogue_context, &finished);
}

static void run_task(void *context, int64_t task, int thread) {
  const plan *job = context;
  int64_t first = task * job->blocks_per_task;
  int64_t end = min(first + job->blocks_per_task, job->block_count);
  placed_block following = block_at(job, first, thread);
  for (int64_t index = first; index < end; index++) {
    placed_block current = following;
    following = block_at(job, index + 1, thread);
    if (job->is_computed)
      multiply_computed_block(job, &current, &following.work, thread);
    else
      multiply_block(job, &current.work, &following.work, thread);
    if (job->parts.count == 1) finish(job, &current);
  }
}

// A task takes one of the plan's bands of rows.
static void add_parts(void *context, int64_t task, int thread) {
  (void)thread;
  const plan *job = context;
  placed_block band = {job->whole, .row = task * job->rows.size};
  block *work = &band.work;
  work->c = from(work->c, band.row, 0);
  work->m = min(job->rows.size, work->m - band.row);
  for (int64_t part = 0; part < job->parts.count; part++)
    TYPED(kina_write_rows)(at(partial_result(job, part), band.row, 0), work->n, work->c.data,
                           work->c.row_stride, work->m, work->n, part > 0);
  finish(job, &band);
}

static void plan_and_run(const kina_call *call, const kina_product *product, const block *whole) {
  packed_slab held[call->threads];
  for (int thread = 0; thread < call->threads; thread++) held[thread].data = NULL;
  plan job = {.call = call,
              .product = product,
              .whole = *whole,
              .whole_depth = product->k,
              .is_computed = product->a.evaluator || product->b.evaluator,
              .batch = batch_count(product),
              .held = held};
  orient(&job);
  job.method = choose_method(&job);
  job.parts = choose_parts(&job);
  job.slab_depth = choose_slab_depth(&job);
  choose_blocks(&job);
  kina_parallel(call, run_task, &job, divide_up(job.block_count, job.blocks_per_task));
  if (job.parts.count == 1) return;
  bool is_worth_sharing = job.parts.count * whole->m * whole->n >= MIN_SHARED_PARTIALS;
  job.rows = cut_into(job.whole.m, is_worth_sharing ? call->threads : 1, 1);
  kina_parallel(call, add_parts, &job, job.rows.count);
}

static block whole_of(const kina_product *product) {
  return (block){view_of(&product->a, false), view_of(&product->b, true),
                 view_of(&product->c, false), product->m,
                 product->n,                  divide_up(product->k, STEPS_PER_ELEMENT)};
}

#ifndef KINA_GEMM_UNPAIRED

void TYPED(kina_gemm)(const kina_call *call, const kina_product *product) {
  block whole = whole_of(product);
  bool is_plain = !product->a.evaluator && !product->b.evaluator && whole.c.data;
  if (!is_plain || product->batch_rank > 0 || !is_tiny(&whole))
    return plan_and_run(call, product, &whole);
  multiply_scalars(&whole);
  kina_finished all = {0, 0, whole.m, 0, whole.n, product->c.data};
  if (product->epilogue) product->epilogue(product->epilogue_context, &all);
}

#else

// BF16 that is contiguous along k is already a matrix of pairs, unless a stride or k is odd.
static void read_pairs_in_place(const kina_product *product, kina_matrix *matrix, int64_t *stride,
                                int64_t *batch_strides) {
  int64_t odd = product->k | *stride;
  for (int64_t axis = 0; axis < product->batch_rank; axis++) {
    odd |= matrix->batch_strides[axis];
    batch_strides[axis] = matrix->batch_strides[axis] / 2;
  }
  if (matrix->storage != KINA_BF16 || odd & 1) return;
  *stride /= 2;
  matrix->batch_strides = batch_strides;
  matrix->storage = KINA_ACCUMULATOR_TYPE;
  matrix->evaluator = NULL;
}

// Pairs pay only where there is more arithmetic than memory to read.
void TYPED(kina_gemm)(const kina_call *call, const kina_product *product) {
  int64_t few_rows = product->b.evaluator->is_along_k ? MAX_DOT_ROWS : MAX_IN_PLACE_ROWS;
  if (product->m <= few_rows || !(IS_INTEGER || has_extension(BF16_DOTS)))
    return KINA_GEMM_UNPAIRED(call, product);
  kina_product paired = *product;
  int64_t a_strides[product->batch_rank + 1], b_strides[product->batch_rank + 1];
  read_pairs_in_place(product, &paired.a, &paired.a.row_stride, a_strides);
  read_pairs_in_place(product, &paired.b, &paired.b.column_stride, b_strides);
  block whole = whole_of(&paired);
  plan_and_run(call, &paired, &whole);
}

#endif
