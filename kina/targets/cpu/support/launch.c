// Runs the steps of a compiled body: kernels over their tiles, products and plain copies.
// The tables come from `kina/targets/cpu/calls.py`.
#include <string.h>

#include "support.h"

enum { SCRATCH_SLOT = -1, NULL_SLOT = -2, COPY_TASK_BYTES = 1 << 16 };

typedef void kernel_function(char **addresses, int64_t rows, int64_t columns);
typedef void gemm_function(const kina_call *call, const kina_product *product);

// `offset` bytes from the address in a slot. In scratch, it counts from the end of a thread's block.
typedef struct {
  int64_t slot, offset;
} place;

// After the grid's sizes come, for each operand, a place and a stride in bytes for each axis.
typedef struct {
  int64_t operands, rank, tile, tasks;
  int64_t grid[];
} launch_table;

// After the batch's sizes come, for each matrix, a place and its row, column and batch strides.
typedef struct {
  int64_t m, n, k, batch_rank;
  int64_t batch_sizes[];
} product_table;

typedef struct {
  int64_t bytes;
  place source, target;
} copy_table;

typedef struct {
  const kina_call *call;
  char **slots;
  const launch_table *table;
  kernel_function *kernel;
} launch;

// The addresses of the operands at one point of the grid. A position is passed as an address too.
static inline void locate(const launch *job, const int64_t *point, int thread, char **addresses) {
  const int64_t rank = job->table->rank;
  const int64_t *operand = job->table->grid + rank;
  for (int64_t i = 0; i < job->table->operands; i++, operand += 2 + rank) {
    uintptr_t address = operand[1];
    if (operand[0] >= 0)
      address += (uintptr_t)job->slots[operand[0]];
    else if (operand[0] == SCRATCH_SLOT)
      address += (uintptr_t)kina_scratch(job->call, thread + 1);
    for (int64_t axis = 0; axis < rank; axis++) address += point[axis] * operand[2 + axis];
    addresses[i] = (char *)address;
  }
}

// Runs `count` tiles in row-major order from `point`, or as many as there are.
static inline void run_tiles(const launch *job, int64_t *point, int64_t count, int thread) {
  const launch_table *table = job->table;
  const int64_t last = table->rank - 1;
  char *addresses[table->operands];
  while (count--) {
    const int64_t left = table->grid[last] - point[last];
    locate(job, point, thread, addresses);
    job->kernel(addresses, left < table->tile ? left : table->tile, 0);
    point[last] += table->tile;
    for (int64_t axis = last; point[axis] >= table->grid[axis]; point[--axis]++) {
      if (axis == 0) return;
      point[axis] = 0;
    }
  }
}

static void run_task(void *context, int64_t task, int thread) {
  const launch *job = context;
  const launch_table *table = job->table;
  const int64_t last = table->rank - 1;
  const int64_t across = (table->grid[last] + table->tile - 1) / table->tile;
  int64_t tiles = across, point[table->rank];
  for (int64_t axis = 0; axis < last; axis++) tiles *= table->grid[axis];
  const int64_t first = tiles * task / table->tasks, stop = tiles * (task + 1) / table->tasks;
  point[last] = first % across * table->tile;
  for (int64_t axis = last - 1, rest = first / across; axis >= 0; rest /= table->grid[axis--])
    point[axis] = rest % table->grid[axis];
  run_tiles(job, point, stop - first, thread);
}

void kina_launch(const kina_call *call, char **slots, const launch_table *table,
                 kernel_function *kernel) {
  launch job = {call, slots, table, kernel};
  if (table->tasks > 1) {
    kina_parallel(call, run_task, &job, table->tasks);
    return;
  }
  int64_t origin[table->rank];
  origin[0] = 0;
  for (int64_t axis = 1; axis < table->rank; axis++) origin[axis] = 0;
  run_tiles(&job, origin, INT64_MAX, 0);
}

static void run_epilogue(void *context, int64_t row, int64_t rows, int64_t column, int64_t columns,
                         int thread) {
  const launch *job = context;
  const int64_t point[] = {row, column};
  char *addresses[job->table->operands];
  locate(job, point, thread, addresses);
  job->kernel(addresses, rows, columns);
}

static kina_product read_product(char **slots, const product_table *table) {
  kina_product product = {.m = table->m,
                          .n = table->n,
                          .k = table->k,
                          .batch_rank = table->batch_rank,
                          .batch_sizes = table->batch_sizes};
  kina_matrix *matrices[] = {&product.a, &product.b, &product.c};
  const int64_t *entry = table->batch_sizes + table->batch_rank;
  for (int i = 0; i < 3; i++, entry += 4 + table->batch_rank)
    *matrices[i] = (kina_matrix){slots[entry[0]] + entry[1], entry[2], entry[3], entry + 4};
  return product;
}

void kina_multiply(const kina_call *call, char **slots, const product_table *table,
                   gemm_function *gemm) {
  const kina_product product = read_product(slots, table);
  gemm(call, &product);
}

void kina_multiply_and_launch(const kina_call *call, char **slots, const product_table *table,
                              gemm_function *gemm, const launch_table *epilogue,
                              kernel_function *kernel) {
  launch job = {call, slots, epilogue, kernel};
  kina_product product = read_product(slots, table);
  product.epilogue = run_epilogue;
  product.epilogue_context = &job;
  gemm(call, &product);
}

typedef struct {
  const char *source;
  char *target;
  int64_t bytes;
} copy;

static void copy_part(void *context, int64_t task, int thread) {
  (void)thread;
  const copy *job = context;
  const int64_t start = task * COPY_TASK_BYTES, left = job->bytes - start;
  memcpy(job->target + start, job->source + start, left < COPY_TASK_BYTES ? left : COPY_TASK_BYTES);
}

void kina_copy(const kina_call *call, char **slots, const copy_table *table) {
  copy job = {slots[table->source.slot] + table->source.offset,
              slots[table->target.slot] + table->target.offset, table->bytes};
  if (job.source == job.target) return;  // the caller passed a parameter as its own result
  if (job.bytes < 2 * COPY_TASK_BYTES)
    memcpy(job.target, job.source, job.bytes);
  else
    kina_parallel(call, copy_part, &job, (job.bytes + COPY_TASK_BYTES - 1) / COPY_TASK_BYTES);
}
