// Running sums. Each is taken in order, so its bits do not depend on the threads, and F32
// accumulates in F64, so that it does not stall. Several sums of the inner axis advance together.
#include "axes.h"

enum {
  COLUMNS = 256,  // where they are neighbours in memory, and so make vectors
  ROWS = 4,       // where they are not, to hide the latency of an addition
};

typedef struct {
  const cumsum_table *table;
  char **slots;
  cumsum_blocking blocking;
} cumsum_job;

static int are_columns(const cumsum_table *t) { return t->x.inner == 1 && t->y.inner == 1; }

// A sum starts from -0.0, which changes no first element.
#define ADVANCE(element, accumulator)                                                      \
  do {                                                                                     \
    const element *x = (const element *)start_of(&t.x, job->slots) + x_first;              \
    element *y = (element *)start_of(&t.y, job->slots) + y_first;                          \
    accumulator sums[COLUMNS];                                                             \
    for (int64_t j = 0; j < lanes; j++) sums[j] = (accumulator)-0.0;                       \
    for (int64_t i = 0; i < t.sizes.length; i++, x += t.x.step, y += t.y.step)                   \
      _Pragma("GCC unroll 4") for (int64_t j = 0; j < lanes; j++)                          \
          y[j * y_spacing] = sums[j] += x[j * x_spacing];                                  \
  } while (0)

// Inlined, so that a constant number of lanes are registers.
INLINE void advance(const cumsum_job *job, int64_t outer, int64_t inner, int64_t lanes,
                    int are_neighbours) {
  const cumsum_table t = *job->table;
  int64_t x_first = outer * t.x.outer + inner * t.x.inner;
  int64_t y_first = outer * t.y.outer + inner * t.y.inner;
  int64_t x_spacing = are_neighbours ? 1 : t.x.inner, y_spacing = are_neighbours ? 1 : t.y.inner;
  switch (t.dtype) {
    case DTYPE_F32: ADVANCE(float, double); break;
    case DTYPE_F64: ADVANCE(double, double); break;
    case DTYPE_I32: ADVANCE(uint32_t, uint32_t); break;
    case DTYPE_I64: ADVANCE(uint64_t, uint64_t); break;
  }
}

static void sum_groups(void *context, int64_t task, int thread) {
  const cumsum_job *job = context;
  const cumsum_table *t = job->table;
  const cumsum_blocking *b = &job->blocking;
  const int64_t first = task * b->tasks.size, stop = min(first + b->tasks.size, b->groups);
  for (int64_t group = first; group < stop; group++) {
    int64_t outer = group / b->groups_across, inner = group % b->groups_across * b->width;
    int64_t lanes = min(b->width, t->sizes.inner - inner);
    if (are_columns(t))
      advance(job, outer, inner, lanes, 1);
    else if (lanes == ROWS)
      advance(job, outer, inner, ROWS, 0);
    else
      while (lanes--) advance(job, outer, inner++, 1, 0);
  }
}

void kina_cumsum(const kina_call *call, char **slots, const cumsum_table *table) {
  cumsum_job job = {table, slots, block_cumsum(table->sizes, are_columns(table) ? COLUMNS : ROWS)};
  kina_parallel(call, sum_groups, &job, job.blocking.tasks.count);
}
