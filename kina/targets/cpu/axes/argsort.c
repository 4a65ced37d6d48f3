// The first `kept` positions of a stable sort of each row. Elements become unsigned keys in the
// wanted order, so that one sort serves every type and both directions.
#include <string.h>

#include "axes.h"

enum {
  BLOCK = 256,         // keys made at a time
  MOST_INSERTED = 32,  // up to this many are kept in order by insertion
  DIGIT_BITS = 8,
  DIGITS = 1 << DIGIT_BITS,
};

typedef struct {
  const argsort_table *table;
  char **slots;
  sort_blocking blocking;
  kina_part scratch[SORT_PARTS];
} argsort_job;

// Flipping every bit of a negative float, and the sign of any other, orders them as integers.
// Adding 0 makes the two zeros equal.
static uint64_t key_of_f32(float x) {
  uint32_t bits;
  x += 0.0f;
  memcpy(&bits, &x, sizeof bits);
  return x != x ? UINT32_MAX : bits ^ (-(bits >> 31) | 1u << 31);
}

static uint64_t key_of_f64(double x) {
  uint64_t bits;
  x += 0.0;
  memcpy(&bits, &x, sizeof bits);
  return x != x ? UINT64_MAX : bits ^ (-(bits >> 63) | 1ull << 63);
}

static uint64_t key_of_i32(uint32_t bits) { return bits ^ 1u << 31; }
static uint64_t key_of_i64(uint64_t bits) { return bits ^ 1ull << 63; }

#define READ_KEYS(type, key_of) \
  for (int64_t i = 0; i < n; i++) keys[i] = flip ^ key_of(((const type *)x)[first + i * step])

INLINE void read_keys(const argsort_job *job, int64_t first, int64_t step, int64_t n,
                      uint64_t *restrict keys) {
  const void *x = start_of(&job->table->keys, job->slots);
  uint64_t flip = job->table->descending ? UINT64_MAX : 0;
  switch (job->table->dtype) {
    case DTYPE_F32: READ_KEYS(float, key_of_f32); break;
    case DTYPE_F64: READ_KEYS(double, key_of_f64); break;
    case DTYPE_I32: READ_KEYS(uint32_t, key_of_i32); break;
    case DTYPE_I64: READ_KEYS(uint64_t, key_of_i64); break;
  }
}

static void insert_least(item *items, int64_t n, int64_t count) {
  for (int64_t i = 1; i < n; i++) {
    item next = items[i];
    int64_t at = min(i, count);
    for (; at > 0 && items[at - 1].key > next.key; at--) items[at] = items[at - 1];
    items[at] = next;
  }
}

// A radix sort from the lowest digit, which skips the digits that all keys share.
static void radix_sort(item *items, item *spare, int64_t n, int64_t count) {
  uint64_t differing = 0;
  for (int64_t i = 1; i < n; i++) differing |= items[i].key ^ items[0].key;
  item *from = items, *to = spare;
  for (int shift = 0; shift < 64; shift += DIGIT_BITS) {
    if ((differing >> shift) % DIGITS == 0) continue;
    uint32_t starts[DIGITS] = {0};
    for (int64_t i = 0; i < n; i++) starts[(from[i].key >> shift) % DIGITS]++;
    for (uint32_t digit = 0, total = 0; digit < DIGITS; digit++) {
      uint32_t equal = starts[digit];
      starts[digit] = total;
      total += equal;
    }
    for (int64_t i = 0; i < n; i++) to[starts[(from[i].key >> shift) % DIGITS]++] = from[i];
    item *sorted = to;
    to = from, from = sorted;
  }
  if (from != items) memcpy(items, from, count * sizeof *items);
}

// Leaves the least `count` of the `n` items first, in order.
static void keep_least(item *items, item *spare, int64_t n, int64_t count) {
  if (count <= MOST_INSERTED)
    insert_least(items, n, count);
  else
    radix_sort(items, spare, n, count);
}

// Candidates gather until there is no more room, and then all but the least `kept` are dropped.
// The largest of those bounds all later candidates, so a top-k looks at most elements only once.
static void sort_row(const argsort_job *job, int64_t outer, int64_t inner, int thread) {
  item *items = kina_part_of(job->scratch[CANDIDATES], thread);
  item *spare = kina_part_of(job->scratch[SPARE_CANDIDATES], thread);
  const argsort_table t = *job->table;
  int64_t n = 0, is_bounded = 0;
  uint64_t bound = 0, keys[BLOCK];
  for (int64_t start = 0; start < t.sizes.length; start += BLOCK) {
    int64_t size = min(BLOCK, t.sizes.length - start);
    int64_t first = outer * t.keys.outer + start * t.keys.step + inner * t.keys.inner;
    if (t.keys.step == 1)
      read_keys(job, first, 1, size, keys);
    else
      read_keys(job, first, t.keys.step, size, keys);
    if (is_bounded) {
      int64_t candidates = 0;
      for (int64_t i = 0; i < size; i++) candidates += keys[i] < bound;
      if (!candidates) continue;
    }
    for (int64_t i = 0; i < size; i++) {
      if (is_bounded && keys[i] >= bound) continue;
      if (n == job->blocking.capacity) {
        keep_least(items, spare, n, t.kept);
        n = t.kept, bound = items[n - 1].key, is_bounded = 1;
      }
      items[n++] = (item){keys[i], (int32_t)(start + i)};
    }
  }
  keep_least(items, spare, n, t.kept);
  int32_t *order = start_of(&t.order, job->slots);
  order += outer * t.order.outer + inner * t.order.inner;
  for (int64_t i = 0; i < t.kept; i++) order[i * t.order.step] = items[i].position;
}

static void sort_rows(void *context, int64_t task, int thread) {
  const argsort_job *job = context;
  const axis_sizes sizes = job->table->sizes;
  const int64_t first = task * job->blocking.tasks.size;
  const int64_t stop = min(first + job->blocking.tasks.size, sizes.outer * sizes.inner);
  for (int64_t row = first; row < stop; row++)
    sort_row(job, row / sizes.inner, row % sizes.inner, thread);
}

void kina_argsort(kina_call *call, char **slots, const argsort_table *table) {
  if (table->sizes.outer * table->kept * table->sizes.inner == 0) return;
  const int all_threads = call->threads;
  argsort_job job = {table, slots, block_sort(table->sizes, table->kept, all_threads)};
  call->threads = job.blocking.threads;
  kina_divide_scratch(call, SORT_PARTS, job.blocking.scratch_bytes, job.scratch);
  kina_parallel(call, sort_rows, &job, job.blocking.tasks.count);
  call->threads = all_threads;
}
