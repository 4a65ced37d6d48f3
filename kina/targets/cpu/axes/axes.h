// The kernels along the middle axis of an [outer, length, inner] tensor, and how they share out
// their work. That is a pure function of the sizes, and no result depends on it.
#pragma once

// Below -O3, GCC vectorises only loops whose length it knows.
#ifndef __clang__
#pragma GCC optimize("tree-vectorize", "vect-cost-model=dynamic")
#endif

#include "arithmetic.h"
#include "support.h"
#include "tables.h"

enum {
  CUMSUM_TASK_ELEMENTS = 1 << 16,
  SORT_TASK_ELEMENTS = 1 << 13,
  MOST_TASKS = 256,
  MOST_SORT_BYTES = 1 << 26,  // fewer threads sort if their candidates would take more than this
};

INLINE void *start_of(const axis_view *view, char **slots) {
  return slots[view->start.slot] + view->start.offset;
}

// Each task takes some of the `units`, which are rows or groups of rows.
static inline cut cut_into_tasks(axis_sizes sizes, int64_t units, int64_t task_elements) {
  const int64_t elements = sizes.outer * sizes.length * sizes.inner;
  return cut_into(units, min(elements / task_elements, MOST_TASKS), 1);
}

// A group is up to `width` sums of the inner axis, which advance together.
typedef struct {
  int64_t width, groups_across, groups;
  cut tasks;
} cumsum_blocking;

static inline cumsum_blocking block_cumsum(axis_sizes sizes, int64_t width) {
  const int64_t across = divide_up(sizes.inner, width), groups = sizes.outer * across;
  const cut tasks = cut_into_tasks(sizes, groups, CUMSUM_TASK_ELEMENTS);
  return (cumsum_blocking){width, across, groups, tasks};
}

typedef struct {
  uint64_t key;
  int32_t position;
} item;

enum { CANDIDATES, SPARE_CANDIDATES, SORT_PARTS };

typedef struct {
  int64_t capacity;  // for candidates: the row's length, or else more than are kept
  cut tasks;
  int threads;
  int64_t scratch_bytes[SORT_PARTS];
} sort_blocking;

static inline sort_blocking block_sort(axis_sizes sizes, int64_t kept, int threads) {
  const int64_t capacity = min(sizes.length, 4 * kept + 32), bytes = capacity * sizeof(item);
  const cut tasks = cut_into_tasks(sizes, sizes.outer * sizes.inner, SORT_TASK_ELEMENTS);
  const int64_t affordable = max(MOST_SORT_BYTES / (SORT_PARTS * bytes), 1);
  threads = min(threads, min(tasks.count, affordable));
  return (sort_blocking){capacity, tasks, threads, {bytes, bytes}};
}
