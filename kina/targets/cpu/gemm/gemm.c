// The matrix product: shares the blocks that `gemm_blocking.h` chooses among threads.
// It is compiled once for each `KINA_GEMM_ELEMENT`.
#include "cpu.h"
#include "gemm_blocking.h"

typedef struct {
  blocking plan;
  kina_part scratch[SCRATCH_PARTS];
  packed_slab *held;  // by each thread
} gemm_job;

static workspace workspace_of(const gemm_job *job, int thread) {
  const kina_part *parts = job->scratch;
  return (workspace){.a_panels = kina_part_of(parts[A_PANELS], thread),
                     .b_panels = kina_part_of(parts[B_PANELS], thread),
                     .a_chunk = kina_part_of(parts[A_CHUNK], thread),
                     .b_chunk = kina_part_of(parts[B_CHUNK], thread),
                     .sums = kina_part_of(parts[SUMS], thread),
                     .edge_tile = kina_part_of(parts[EDGE_TILE], thread),
                     .c_line_offsets = kina_part_of(parts[C_LINE_OFFSETS], thread),
                     .held = &job->held[thread]};
}

// Every thread writes these to the first one's scratch.
static view partial_result(const gemm_job *job, int64_t part) {
  const block *whole = &job->plan.whole;
  element *partials = kina_part_of(job->scratch[PARTIALS], 0);
  return (view){partials + part * whole->m * whole->n, whole->n, 1};
}

typedef struct {
  block work;
  block_position at;
} placed_block;

static placed_block block_at(const gemm_job *job, int64_t index, const workspace *space) {
  const blocking *plan = &job->plan;
  if (index == plan->block_count) return (placed_block){0};
  const block_position at = position_of(plan, index);
  block work = slab_of(&plan->whole, at.start, plan->parts.size);
  if (plan->parts.count > 1) work.c = partial_result(job, at.part);
  const kina_product *product = plan->product;
  (plan->swapped ? &work.b : &work.a)->data += batch_offset(product, &product->a, at.batch);
  (plan->swapped ? &work.a : &work.b)->data += batch_offset(product, &product->b, at.batch);
  work.c.data += batch_offset(product, &product->c, at.batch);
  work.a = from(work.a, at.row, 0);
  work.b = from(work.b, 0, at.column);
  work.c = keeps_sums(plan) ? from(work.c, at.row, at.column) : (view){space->sums, SUMS_PITCH, 1};
  work.m = min(plan->rows.size, work.m - at.row);
  work.n = min(plan->columns.size, work.n - at.column);
  return (placed_block){work, at};
}

static operand_block operand_of(const kina_product *product, block_position at, bool is_b) {
  const kina_matrix *matrix = is_b ? &product->b : &product->a;
  int64_t bytes = matrix->storage == STORAGE_ACCUMULATOR_TYPE ? ELEMENT_BYTES : sizeof(uint16_t);
  char *data = matrix->data + batch_offset(product, matrix, at.batch) * bytes;
  view stored = {(element *)data, matrix->row_stride, matrix->column_stride};
  return (operand_block){.matrix = matrix,
                         .stored = is_b ? transposed(stored) : stored,
                         .batch = at.batch,
                         .index = is_b ? at.column : at.row,
                         .k = at.start,
                         .whole_depth = product->k};
}

// The slab of `work` that starts at `k`, or if there is none the first of `following`.
static block next_slab(const blocking *plan, const block *work, int64_t k, const block *following) {
  return k < work->k ? slab_of(work, k, plan->slab_depth) : slab_of(following, 0, plan->slab_depth);
}

static void multiply_computed_block(const blocking *plan, const placed_block *place,
                                    const block *following, const workspace *space) {
  for (int64_t k = 0; k < place->work.k; k += plan->slab_depth) {
    block slab = slab_of(&place->work, k, plan->slab_depth);
    operand_block a = operand_from(operand_of(plan->product, place->at, false), 0, k);
    operand_block b = operand_from(operand_of(plan->product, place->at, true), 0, k);
    if (IS_PAIRED || plan->method == PACKED) {
      block next = next_slab(plan, &place->work, k + slab.k, following);
      multiply_packed_operands(a, b, &slab, &next, k > 0, space);
      continue;
    }
    slab.a = dense_rows(a, slab.m, slab.k, space);
    if (plan->method == IN_PLACE)
      multiply_rows_of_operand(b, &slab, k > 0, space);
    else if (b.matrix->evaluator)
      multiply_dots_of_operand(b, &slab, k > 0, space);
    else
      multiply_dots(&slab, k > 0, space);
  }
}

static void multiply_block_of_panels(const blocking *plan, const placed_block *place,
                                     const block_position *following, const workspace *space) {
  const kina_product *product = plan->product;
  const block_position *at = &place->at;
  for (int64_t k = 0; k < place->work.k; k += plan->slab_depth) {
    const block slab = slab_of(&place->work, k, plan->slab_depth);
    const view next =
        k + slab.k < place->work.k
            ? stored_panel(product, at->batch, at->start + k + slab.k, at->column)
            : stored_panel(product, following->batch, following->start, following->column);
    multiply_stored_panels(product, operand_from(operand_of(product, *at, false), 0, k),
                           operand_from(operand_of(product, *at, true), 0, k), &slab, next.data,
                           k > 0, space);
  }
}

static void multiply_block(const blocking *plan, const block *work, const block *following,
                           const workspace *space) {
  if (plan->method == SCALARS) return multiply_scalars(work);
  int64_t depth = plan->slab_depth, count = divide_up(work->k, depth);
  for (int64_t index = 0; index < count; index++) {
    block slab = plan->method == STREAMED ? interleaved_slab(work, index, count)
                                          : slab_of(work, index * depth, depth);
    if (plan->method == DOTS) {
      multiply_dots(&slab, index > 0, space);
    } else if (plan->method != PACKED) {
      multiply_in_place(&slab, index > 0, space);
    } else {
      block next = next_slab(plan, work, (index + 1) * depth, following);
      multiply_packed(&slab, &next, index > 0, space);
    }
  }
}

static void finish(const blocking *plan, const placed_block *done) {
  if (plan->product->epilogue == NULL) return;
  const block *work = &done->work;
  const block_position *at = &done->at;
  char *sums = (char *)work->c.data;
  kina_finished finished = {at->batch, at->row, work->m, at->column, work->n, sums};
  if (plan->swapped)
    finished = (kina_finished){at->batch, at->column, work->n, at->row, work->m, sums};
  plan->product->epilogue(plan->product->epilogue_context, &finished);
}

static void run_task(void *context, int64_t task, int thread) {
  const gemm_job *job = context;
  const blocking *plan = &job->plan;
  const workspace space = workspace_of(job, thread);
  int64_t first = task * plan->blocks_per_task;
  int64_t end = min(first + plan->blocks_per_task, plan->block_count);
  placed_block following = block_at(job, first, &space);
  for (int64_t index = first; index < end; index++) {
    placed_block current = following;
    following = block_at(job, index + 1, &space);
    if (plan->method == PANELS)
      multiply_block_of_panels(plan, &current, &following.at, &space);
    else if (plan->is_computed)
      multiply_computed_block(plan, &current, &following.work, &space);
    else
      multiply_block(plan, &current.work, &following.work, &space);
    if (plan->parts.count == 1) finish(plan, &current);
  }
}

// A task takes one of the plan's bands of rows.
static void add_parts(void *context, int64_t task, int thread) {
  (void)thread;
  const gemm_job *job = context;
  const blocking *plan = &job->plan;
  const int64_t row = task * plan->rows.size;
  placed_block band = {plan->whole, {.row = row}};
  block *work = &band.work;
  work->c = from(work->c, row, 0);
  work->m = min(plan->rows.size, work->m - row);
  for (int64_t part = 0; part < plan->parts.count; part++)
    TYPED(kina_write_rows)(at(partial_result(job, part), row, 0), work->n, work->c.data,
                           work->c.row_stride, work->m, work->n, part > 0);
  finish(plan, &band);
}

static void plan_and_run(kina_call *call, const kina_product *product) {
  packed_slab held[call->threads];
  for (int thread = 0; thread < call->threads; thread++) held[thread].data = NULL;
  gemm_job job;
  blocking *plan = &job.plan;
  job.held = held;
  choose_blocking(plan, product, call->threads);
  kina_divide_scratch(call, SCRATCH_PARTS, plan->scratch_bytes, job.scratch);
  kina_parallel(call, run_task, &job, divide_up(plan->block_count, plan->blocks_per_task));
  if (plan->parts.count == 1) return;
  bool is_worth_sharing = plan->parts.count * product->m * product->n >= MIN_SHARED_PARTIALS;
  plan->rows = cut_into(plan->whole.m, is_worth_sharing ? call->threads : 1, 1);
  kina_parallel(call, add_parts, &job, plan->rows.count);
}

#ifndef KINA_GEMM_UNPAIRED

void TYPED(kina_gemm)(kina_call *call, const kina_product *product) {
  block whole = whole_of(product);
  bool is_plain = !product->a.evaluator && product->b.storage == STORAGE_ACCUMULATOR_TYPE &&
                  !product->b.evaluator && whole.c.data;
  if (!is_plain || product->batch_rank > 0 || !is_tiny(&whole)) return plan_and_run(call, product);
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
  if (matrix->storage != STORAGE_BF16 || odd & 1) return;
  *stride /= 2;
  matrix->batch_strides = batch_strides;
  matrix->storage = STORAGE_ACCUMULATOR_TYPE;
  matrix->evaluator = NULL;
}

// Pairs pay only where there is more arithmetic than memory to read.
void TYPED(kina_gemm)(kina_call *call, const kina_product *product) {
  if (!product->b.evaluator) return KINA_GEMM_UNPAIRED(call, product);
  int64_t few_rows = product->b.evaluator->is_along_k ? MAX_DOT_ROWS : MAX_IN_PLACE_ROWS;
  if (product->m <= few_rows || !(IS_INTEGER || has_extension(BF16_DOTS)))
    return KINA_GEMM_UNPAIRED(call, product);
  kina_product paired = *product;
  int64_t a_strides[product->batch_rank + 1], b_strides[product->batch_rank + 1];
  read_pairs_in_place(product, &paired.a, &paired.a.row_stride, a_strides);
  read_pairs_in_place(product, &paired.b, &paired.b.column_stride, b_strides);
  plan_and_run(call, &paired);
}

#endif
