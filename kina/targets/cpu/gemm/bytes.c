// The product of operands that are bytes or nibbles with a scale for each block: shares the blocks
// that `byte_blocking.h` chooses among threads.
//
// It is compiled a second time, as `KINA_WITH_BYTE_DOTS`, if some processors of the library's level
// have instructions for dot products of bytes.
#include "byte_blocking.h"
#include "cpu.h"

typedef struct {
  const kina_product *product;
  const kina_scaled_bytes *a, *b;
  byte_blocking plan;
  kina_part scratch[BYTE_SCRATCH_PARTS];
  struct {
    _Alignas(LINE_BYTES) int64_t slab;
  } *prepared;  // the slab of A that is in each thread's workspace
} byte_job;

static byte_operand operand_at(const byte_job *job, bool is_b, int64_t batch, int64_t index) {
  const kina_scaled_bytes *source = is_b ? job->b : job->a;
  const kina_matrix *codes = &source->codes, *scales = &source->scales;
  byte_operand operand = {.source = source,
                          .codes = (const uint8_t *)codes->data,
                          .scales = (const uint16_t *)scales->data,
                          .code_stride = is_b ? codes->column_stride : codes->row_stride,
                          .scale_stride = is_b ? scales->column_stride : scales->row_stride,
                          .scale_step = is_b ? scales->row_stride : scales->column_stride};
  operand.codes += batch_offset(job->product, codes, batch) + index * operand.code_stride;
  operand.scales += batch_offset(job->product, scales, batch) + index * operand.scale_stride;
  return operand;
}

static void multiply_block(const byte_job *job, int64_t index, int thread) {
  const kina_product *product = job->product;
  const byte_blocking *plan = &job->plan;
  const byte_workspace space = {.rows = kina_part_of(job->scratch[ROW_BLOCKS], thread),
                                .steps = kina_part_of(job->scratch[DOT_STEPS], thread),
                                .scales = kina_part_of(job->scratch[DOT_SCALES], thread),
                                .panel = kina_part_of(job->scratch[PANEL_BLOCKS], thread),
                                .transposed = kina_part_of(job->scratch[TRANSPOSED], thread)};
  int64_t column = take_digit(&index, plan->columns.count) * plan->columns.size, band = index;
  int64_t row = take_digit(&index, plan->rows.count) * plan->rows.size, batch = index;
  byte_slab slab = {.a = operand_at(job, false, batch, row),
                    .b = operand_at(job, true, batch, column),
                    .c = (float *)product->c.data + batch_offset(product, &product->c, batch),
                    .c_stride = product->c.row_stride,
                    .m = min(plan->rows.size, product->m - row),
                    .n = min(plan->columns.size, product->n - column)};
  slab.c += row * slab.c_stride + column;
  for (int64_t part = 0, count = plan->slabs.count; part < count; part++) {
    slab.a.first_block = slab.b.first_block = slab_start(plan, product, part);
    slab.blocks = slab_start(plan, product, part + 1) - slab.a.first_block;
    slab.accumulate = part > 0;
    bool is_prepared = job->prepared[thread].slab == band * count + part;
    job->prepared[thread].slab = band * count + part;
    (plan->has_few_rows ? multiply_byte_dots : multiply_byte_tiles)(&slab, is_prepared, &space);
  }
  kina_finished finished = {batch, row, slab.m, column, slab.n, (char *)slab.c};
  if (product->epilogue) product->epilogue(product->epilogue_context, &finished);
}

static void run_task(void *context, int64_t task, int thread) {
  const byte_job *job = context;
  const byte_blocking *plan = &job->plan;
  int64_t first = task * plan->blocks_per_task;
  for (int64_t index = first; index < min(first + plan->blocks_per_task, plan->block_count);
       index++)
    multiply_block(job, index, thread);
}

static void multiply(kina_call *call, const kina_product *product, const kina_scaled_bytes *a,
                     const kina_scaled_bytes *b) {
  byte_job job = {product, a, b, choose_byte_blocking(product, b, call->threads)};
  __typeof__(*job.prepared) prepared[call->threads];
  for (int thread = 0; thread < call->threads; thread++) prepared[thread].slab = -1;
  job.prepared = prepared;
  kina_divide_scratch(call, BYTE_SCRATCH_PARTS, job.plan.scratch_bytes, job.scratch);
  kina_parallel(call, run_task, &job, divide_up(job.plan.block_count, job.plan.blocks_per_task));
}

kina_byte_gemm kina_multiply_with_byte_dots;

#ifdef KINA_WITH_BYTE_DOTS
void kina_multiply_with_byte_dots(kina_call *call, const kina_product *product,
                                  const kina_scaled_bytes *a, const kina_scaled_bytes *b) {
  multiply(call, product, a, b);
}
#else
void kina_gemm_bytes(kina_call *call, const kina_product *product, const kina_scaled_bytes *a,
                     const kina_scaled_bytes *b) {
#ifdef KINA_MAY_HAVE_BYTE_DOTS
  if (has_extension(BYTE_DOTS)) return kina_multiply_with_byte_dots(call, product, a, b);
#endif
  multiply(call, product, a, b);
}
#endif
