// Runs a contraction from the tables of `tables.py`: gives a product its operands, and
// calls the generated kernels of its operands and its epilogue on the chunks that it asks for.
#include <string.h>

#include "launch.h"
#include "product.h"

typedef struct {
  kina_evaluator evaluator;
  const block_kernel_table *table;
  launch job;
} block_kernel;

typedef struct {
  int64_t first, count;
} range;

// Sets `rank` coordinates from a flat position. Gives how far the last can go, up to `left`.
static int64_t move_to(int64_t position, int64_t left, int64_t rank, const int64_t *sizes,
                       int64_t *point) {
  if (rank == 0) return left;
  for (int64_t axis = rank - 1; axis > 0; axis--) point[axis] = take_digit(&position, sizes[axis]);
  point[0] = position;
  return min(left, sizes[rank - 1] - point[rank - 1]);
}

static void run_block_kernel(const block_kernel *work, int64_t batch, range lines, range units,
                             char *block) {
  const block_kernel_table *table = work->table;
  const int64_t rank = table->launch.grid.count, *grid = ITEMS(table->launch.grid);
  const int64_t unit_axis = rank - table->unit_rank, line_axis = unit_axis - table->line_rank;
  int64_t point[rank];
  char *addresses[table->launch.operands.count];
  move_to(batch, 1, line_axis, grid, point);
  for (int64_t line = 0, height; line < lines.count; line += height) {
    height = move_to(lines.first + line, lines.count - line, table->line_rank, grid + line_axis,
                     point + line_axis);
    for (int64_t unit = 0, width; unit < units.count; unit += width) {
      width = move_to(units.first + unit, units.count - unit, table->unit_rank, grid + unit_axis,
                      point + unit_axis);
      locate(&work->job, point, 0, addresses);  // no operand is a thread's temporary
      if (table->local >= 0)
        addresses[table->local] =
            block + (line * table->pitch + unit * table->unit) * table->itemsize;
      work->job.kernel(addresses, height, width);
    }
  }
}

static char *evaluate(const kina_evaluator *self, kina_chunk chunk, char *buffer) {
  const block_kernel *work = (const block_kernel *)self;
  range indices = {chunk.index, chunk.count}, steps = {chunk.k, chunk.depth};
  range along = self->is_along_k ? steps : indices;
  int64_t unit = work->table->unit, first = divide(along.first, unit);
  range units = {first, divide_up(along.first + along.count, unit) - first};
  run_block_kernel(work, chunk.batch, self->is_along_k ? indices : steps, units, buffer);
  return buffer + (along.first - first * unit) * work->table->itemsize;
}

static void run_epilogue(void *context, const kina_finished *block) {
  run_block_kernel(context, block->batch, (range){block->row, block->rows},
                   (range){block->column, block->columns}, block->sums);
}

static void run_transposed_epilogue(void *context, const kina_finished *block) {
  run_block_kernel(context, block->batch, (range){block->column, block->columns},
                   (range){block->row, block->rows}, block->sums);
}

static inline block_kernel block_kernel_of(char **slots, const block_kernel_table *table,
                                           kernel_function *kernel) {
  if (!table) return (block_kernel){0};
  launch job = {slots, &table->launch, kernel};
  return (block_kernel){{evaluate, table->is_along_k, table->pitch}, table, job};
}

static inline kina_matrix matrix_of(char **slots, const matrix_table *table) {
  char *data =
      table->storage == STORAGE_NOTHING ? NULL : slots[table->start.slot] + table->start.offset;
  return (kina_matrix){data, table->row_stride, table->column_stride, ITEMS(table->batch_strides),
                       table->storage};
}

static inline kina_product product_of(char **slots, const product_table *table,
                                      block_kernel *epilogue) {
  return (kina_product){.m = table->m,
                        .n = table->n,
                        .k = table->k,
                        .batch_rank = table->batch_sizes.count,
                        .batch_sizes = ITEMS(table->batch_sizes),
                        .a = matrix_of(slots, &table->a),
                        .b = matrix_of(slots, &table->b),
                        .c = matrix_of(slots, &table->c),
                        .epilogue = epilogue->table ? run_epilogue : NULL,
                        .epilogue_context = epilogue};
}

static inline bool is_empty(const kina_product *product) {
  return product->m == 0 || product->n == 0 || batch_count(product) == 0;
}

static kina_matrix transposed(kina_matrix matrix) {
  const int64_t row_stride = matrix.row_stride;
  matrix.row_stride = matrix.column_stride, matrix.column_stride = row_stride;
  return matrix;
}

// A computed matrix times a column is taken as a row times its transpose, for which there are
// methods. `select.py` has done so already, unless the column's width is a run-time size. A chunk
// of A that does not run along k has too little room to be one of B.
static void turn_column_into_row(kina_product *product) {
  const kina_matrix a = product->a, b = product->b;
  const bool is_column = product->n == 1 && product->m > 1 && product->c.row_stride == 1;
  if (!is_column || !product->c.data || !(a.evaluator || b.evaluator)) return;
  if (a.evaluator && !a.evaluator->is_along_k) return;
  product->a = transposed(b), product->b = transposed(a);
  product->n = product->m, product->m = 1;
  if (product->epilogue) product->epilogue = run_transposed_epilogue;
}

// Sums of no terms are those of one term that is zero.
static void multiply_zeros(kina_call *call, kina_product product, kina_gemm *gemm) {
  int64_t zeros[product.batch_rank + 1];
  memset(zeros, 0, sizeof zeros);
  product.a = product.b = (kina_matrix){(char *)zeros, 0, 0, zeros, STORAGE_ACCUMULATOR_TYPE};
  product.k = 1;
  gemm(call, &product);
}

// A table and its kernel are NULL where there is nothing to compute.
void kina_contract(kina_call *call, char **slots, const product_table *table, kina_gemm *gemm,
                   const block_kernel_table *epilogue_table, kernel_function *epilogue_kernel,
                   const block_kernel_table *a_table, kernel_function *a_kernel,
                   const block_kernel_table *b_table, kernel_function *b_kernel) {
  block_kernel epilogue = block_kernel_of(slots, epilogue_table, epilogue_kernel);
  block_kernel a = block_kernel_of(slots, a_table, a_kernel),
               b = block_kernel_of(slots, b_table, b_kernel);
  kina_product product = product_of(slots, table, &epilogue);
  if (is_empty(&product)) return;
  if (product.k == 0) return multiply_zeros(call, product, gemm);
  if (a_table) product.a.evaluator = &a.evaluator;
  if (b_table) product.b.evaluator = &b.evaluator;
  turn_column_into_row(&product);
  gemm(call, &product);
}

void kina_contract_bytes(kina_call *call, char **slots, const byte_product_table *table,
                         kina_byte_gemm *gemm, const block_kernel_table *epilogue_table,
                         kernel_function *epilogue_kernel) {
  block_kernel epilogue = block_kernel_of(slots, epilogue_table, epilogue_kernel);
  const kina_product product = product_of(slots, &table->codes, &epilogue);
  const kina_scaled_bytes a = {product.a, matrix_of(slots, &table->a_scales), table->a_format};
  const kina_scaled_bytes b = {product.b, matrix_of(slots, &table->b_scales), table->b_format};
  if (!is_empty(&product)) gemm(call, &product, &a, &b);
}
