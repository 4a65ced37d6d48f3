// Runs the steps of a compiled body: kernels over their tiles, and plain copies.
#include <string.h>

#include "arithmetic.h"
#include "launch.h"

enum { COPY_TASK_BYTES = 1 << 14 };

// How much of an axis of the grid one tile covers.
static inline int64_t tile_along(const launch_table *table, int64_t axis) {
  const int64_t last = table->grid.count - 1;
  return axis == last ? table->tile : axis == last - 1 ? table->band : 1;
}

static inline int64_t tiles_along(const launch_table *table, int64_t axis) {
  return divide_up(ITEMS(table->grid)[axis], tile_along(table, axis));
}

// Runs `count` tiles in row-major order from `point`, or as many as there are.
static inline void run_tiles(const launch *job, int64_t *point, int64_t count, int thread) {
  const launch_table *table = job->table;
  const int64_t last = table->grid.count - 1, *grid = ITEMS(table->grid);
  char *addresses[table->operands.count];
  while (count--) {
    const int64_t left = grid[last] - point[last];
    const int64_t band = table->band > 1 ? min(table->band, grid[last - 1] - point[last - 1]) : 1;
    locate(job, point, thread, addresses);
    job->kernel(addresses, min(left, table->tile), band);
    point[last] += table->tile;
    for (int64_t axis = last; point[axis] >= grid[axis]; axis--) {
      if (axis == 0) return;
      point[axis] = 0;
      point[axis - 1] += tile_along(table, axis - 1);
    }
  }
}

typedef struct {
  launch job;
  int64_t tiles, tasks;
} shared_launch;

static void run_task(void *context, int64_t task, int thread) {
  const shared_launch *all = context;
  const launch_table *table = all->job.table;
  const int64_t first = all->tiles * task / all->tasks, stop = all->tiles * (task + 1) / all->tasks;
  int64_t point[table->grid.count];
  for (int64_t axis = table->grid.count - 1, rest = first; axis >= 0; axis--)
    point[axis] = take_digit(&rest, tiles_along(table, axis)) * tile_along(table, axis);
  run_tiles(&all->job, point, stop - first, thread);
}

void kina_launch(kina_call *call, char **slots, const launch_table *table,
                 kernel_function *kernel) {
  for (int64_t axis = 0; axis < table->grid.count; axis++)
    if (ITEMS(table->grid)[axis] == 0) return;
  const int count = table->temporary_bytes.count;
  kina_part temporaries[count + 1];
  if (count) kina_divide_scratch(call, count, ITEMS(table->temporary_bytes), temporaries);
  launch job = {slots, table, kernel, temporaries};
  if (table->tasks > 1) {
    int64_t tiles = 1;
    for (int64_t axis = 0; axis < table->grid.count; axis++) tiles *= tiles_along(table, axis);
    shared_launch all = {job, tiles, min(table->tasks, tiles)};
    kina_parallel(call, run_task, &all, all.tasks);
    return;
  }
  int64_t origin[table->grid.count];
  origin[0] = 0;
  for (int64_t axis = 1; axis < table->grid.count; axis++) origin[axis] = 0;
  run_tiles(&job, origin, INT64_MAX, 0);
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
  memcpy(job->target + start, job->source + start, min(left, COPY_TASK_BYTES));
}

void kina_copy(const kina_call *call, char **slots, const copy_table *table) {
  copy job = {slots[table->source.slot] + table->source.offset,
              slots[table->target.slot] + table->target.offset, table->bytes};
  if (job.source == job.target) return;  // the caller passed a parameter as its own result
  if (job.bytes < SIZE_OF_LEAST_SHARED_COPY)
    memcpy(job.target, job.source, job.bytes);
  else
    kina_parallel(call, copy_part, &job, (job.bytes + COPY_TASK_BYTES - 1) / COPY_TASK_BYTES);
}
