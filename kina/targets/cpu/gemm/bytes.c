// The product of sides that are bytes or nibbles with a scale for each block: cuts the result into
// blocks, and shares them among threads. The order of each sum depends only on the sizes.
//
// It is compiled a second time, as `KINA_WITH_BYTE_DOTS`, if some processors of the library's level
// have instructions for dot products of bytes.
#include "byte_blocks.h"
#include "cpu.h"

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
  const kina_call *call;
  const kina_product *product;
  const kina_scaled_bytes *a, *b;
  bool has_few_rows;
  cut rows, columns, slabs;  // slabs count blocks of k
  int64_t block_count, blocks_per_task;
  struct {
    _Alignas(LINE_BYTES) int64_t slab;
  } *prepared;  // the slab of A that is in each thread's workspace
} byte_plan;

static byte_side side_at(const byte_plan *job, bool is_b, int64_t batch, int64_t index) {
  const kina_scaled_bytes *format = is_b ? job->b : job->a;
  const kina_matrix *codes = &format->codes, *scales = &format->scales;
  byte_side side = {.format = format,
                    .codes = (const uint8_t *)codes->data,
                    .scales = (const uint16_t *)scales->data,
                    .code_stride = is_b ? codes->column_stride : codes->row_stride,
                    .scale_stride = is_b ? scales->column_stride : scales->row_stride,
                    .scale_step = is_b ? scales->row_stride : scales->column_stride};
  side.codes += batch_offset(job->product, codes, batch) + index * side.code_stride;
  side.scales += batch_offset(job->product, scales, batch) + index * side.scale_stride;
  return side;
}

static void multiply_block(const byte_plan *job, int64_t index, int thread) {
  const kina_product *product = job->product;
  int64_t column = take_digit(&index, job->columns.count) * job->columns.size, band = index;
  int64_t row = take_digit(&index, job->rows.count) * job->rows.size, batch = index;
  byte_slab slab = {.a = side_at(job, false, batch, row),
                    .b = side_at(job, true, batch, column),
                    .c = (float *)product->c.data + batch_offset(product, &product->c, batch),
                    .c_stride = product->c.row_stride,
                    .m = min(job->rows.size, product->m - row),
                    .n = min(job->columns.size, product->n - column)};
  slab.c += row * slab.c_stride + column;
  int64_t blocks = product->k / BLOCK, count = job->slabs.count;
  for (int64_t part = 0; part < count; part++) {
    // Even slabs, so that none is shorter than a vector.
    slab.a.first_block = slab.b.first_block = divide(blocks * part, count);
    slab.blocks = divide(blocks * (part + 1), count) - slab.a.first_block;
    slab.accumulate = part > 0;
    bool is_prepared = job->prepared[thread].slab == band * count + part;
    job->prepared[thread].slab = band * count + part;
    (job->has_few_rows ? multiply_byte_dots : multiply_byte_tiles)(
        &slab, is_prepared, (byte_workspace *)kina_scratch(job->call, thread));
  }
  kina_finished finished = {batch, row, slab.m, column, slab.n, (char *)slab.c};
  if (product->epilogue) product->epilogue(product->epilogue_context, &finished);
}

static void run_task(void *context, int64_t task, int thread) {
  const byte_plan *job = context;
  int64_t first = task * job->blocks_per_task;
  for (int64_t index = first; index < min(first + job->blocks_per_task, job->block_count); index++)
    multiply_block(job, index, thread);
}

// Every thread reads all the rows of a band, so the columns are cut first.
static void choose_blocks(byte_plan *job) {
  const kina_product *product = job->product;
  int64_t m = product->m, n = product->n, k = product->k, batch = batch_count(product);
  double work = (double)batch * (m + READ_WORK) * n * k;
  int64_t threads = max(1, min(job->call->threads, work / MIN_TASK_WORK));
  job->rows = cut_to_fit(m, MAX_BLOCK_ROWS, BYTE_TILE_ROWS);
  if (job->has_few_rows) {
    int64_t shares = divide_up(threads, batch);
    job->columns = cut_into(n, round_up(divide_up(n * k, 2 * STREAM_BYTES), shares), LINE_ELEMENTS);
  } else {
    // With one slab, A is prepared once, so narrow blocks cost nothing and even out the threads.
    int64_t wanted = divide_up(threads * BLOCKS_PER_THREAD, batch * job->rows.count);
    int64_t pieces = job->slabs.count > 1 ? max(wanted, n / MAX_BLOCK_COLUMNS) : n / PANEL_COLUMNS;
    job->columns = cut_into(n, pieces, PANEL_COLUMNS);
    if (batch * job->rows.count * job->columns.count < 2 * threads)
      job->rows = cut_into(m, divide_up(2 * threads, batch * job->columns.count), BYTE_TILE_ROWS);
  }
  job->block_count = batch * job->rows.count * job->columns.count;
  job->blocks_per_task = threads == 1 ? job->block_count : divide_up(job->block_count, 64 * threads);
}

static void multiply(const kina_call *call, const kina_product *product, const kina_scaled_bytes *a,
                     const kina_scaled_bytes *b) {
  byte_plan job = {call, product, a, b, .has_few_rows = product->m <= MAX_DOT_ROWS};
  __typeof__(*job.prepared) prepared[call->threads];
  for (int thread = 0; thread < call->threads; thread++) prepared[thread].slab = -1;
  job.prepared = prepared;
  job.slabs = cut_to_fit(product->k / BLOCK, job.has_few_rows ? MAX_DOT_BLOCKS : MAX_TILE_BLOCKS, 1);
  choose_blocks(&job);
  kina_parallel(call, run_task, &job, divide_up(job.block_count, job.blocks_per_task));
}

kina_byte_gemm kina_multiply_with_byte_dots;

#ifdef KINA_WITH_BYTE_DOTS
void kina_multiply_with_byte_dots(const kina_call *call, const kina_product *product,
                                  const kina_scaled_bytes *a, const kina_scaled_bytes *b) {
  multiply(call, product, a, b);
}
#else
void kina_gemm_bytes(const kina_call *call, const kina_product *product, const kina_scaled_bytes *a,
                     const kina_scaled_bytes *b) {
#ifdef KINA_MAY_HAVE_BYTE_DOTS
  if (has_extension(BYTE_DOTS)) return kina_multiply_with_byte_dots(call, product, a, b);
#endif
  multiply(call, product, a, b);
}
#endif
