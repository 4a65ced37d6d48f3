// What attention and its gradient share: how they reach their operands, regions and scratch.
#pragma once

#include <math.h>
#include <stdatomic.h>

#include "attention_blocks.h"
#include "support.h"

// A function of `outline.py`, whose arguments are in the order of `RegionArgument`.
typedef void region(char **arguments, int64_t rows, int64_t columns);

typedef struct {
  char **slots;
  const attention_table *table;
  // `visible_keys` is given a count of queries, and writes a `span` in place of its first tile.
  region *visible_keys, *scores, *pullback;
  blocking blocking;
  kina_part scratch[GRADIENT_PARTS];
  float weight_scale;  // a power of two, by which weights are multiplied before they meet the values
  atomic_bool has_overflowed;
} attention;

static void allocate_scratch(kina_call *call, attention *job, int parts) {
  const extent *extents = job->blocking.scratch;
  int64_t bytes[GRADIENT_PARTS];
  for (int i = 0; i < parts; i++) bytes[i] = extents[i].rows * extents[i].pitch * sizeof(float);
  kina_divide_scratch(call, parts, bytes, job->scratch);
}

static inline block scratch_of(const attention *job, int part, int thread) {
  return (block){kina_part_of(job->scratch[part], thread), job->blocking.scratch[part].pitch};
}

// An operand from one of its elements on. `head` counts through all groups.
static matrix matrix_at(const attention *job, const attention_operand *x, int64_t head, int64_t row,
                        int64_t column) {
  const int64_t *sizes = ITEMS(job->table->head_sizes), *strides = ITEMS(x->head_strides);
  char *data = (x->start.slot == SLOT_NULL ? NULL : job->slots[x->start.slot]) + x->start.offset;
  for (int64_t axis = x->head_strides.count - 1; axis > 0; axis--)
    data += take_digit(&head, sizes[axis]) * strides[axis];
  data += head * strides[0] + row * x->row_stride + column * x->column_stride;
  return (matrix){data, x->dtype, x->row_stride, x->column_stride};
}

// The rows of a strip that belong to one of its heads.
static inline matrix rows_of(const attention *job, const attention_operand *x, strip s,
                             int64_t head) {
  return matrix_at(job, x, s.head + head, s.query, 0);
}

static void load_strip(const attention *job, block to, const attention_operand *x, strip s,
                       int64_t width) {
  for (int64_t head = 0; head < s.heads; head++)
    load_rows(from_row(to, head * s.queries), rows_of(job, x, s, head), s.queries, width);
}

static void store_strip(const attention *job, const attention_operand *x, block from, strip s,
                        int64_t width) {
  for (int64_t head = 0; head < s.heads; head++)
    store_rows(rows_of(job, x, s, head), from_row(from, head * s.queries), s.queries, width);
}

static inline float *first_in_row(matrix m, int64_t row) {
  return (float *)(m.data + row * m.row_stride);
}

static void call_region(const attention *job, region *function, void *first, void *second,
                        int64_t head, strip s, span keys) {
  const attention_operand *operands = ITEMS(job->table->beside_scores);
  const int64_t count = job->table->beside_scores.count;
  const int64_t first_size = REGION_ARGUMENT_FIRST_INPUT + count;
  char *arguments[first_size + job->table->region_sizes.count];
  arguments[REGION_ARGUMENT_FIRST_TILE] = first;
  arguments[REGION_ARGUMENT_SECOND_TILE] = second;
  arguments[REGION_ARGUMENT_QUERY] = (char *)s.query;
  arguments[REGION_ARGUMENT_KEY] = (char *)keys.start;
  for (int64_t i = 0; i < count; i++)
    arguments[REGION_ARGUMENT_FIRST_INPUT + i] =
        matrix_at(job, &operands[i], s.head + head, s.query, keys.start).data;
  for (int64_t i = 0; i < job->table->region_sizes.count; i++)
    arguments[first_size + i] = (char *)ITEMS(job->table->region_sizes)[i];
  function(arguments, s.queries, keys.stop - keys.start);
}

static void apply_region(const attention *job, region *function, block first, block second, strip s,
                         span keys) {
  for (int64_t head = 0; head < s.heads; head++)
    call_region(job, function, row_of(first, head * s.queries), row_of(second, head * s.queries),
                head, s, keys);
}

static inline bool is_zero_word(const char *bytes) {
  uint64_t word;
  memcpy(&word, bytes, sizeof word);
  return word == 0;
}

// `keys` without the ends at which a row of a stored mask is 0.
static inline span trimmed(const char *mask, span keys) {
  while (keys.stop - keys.start >= 8 && is_zero_word(mask + keys.stop - 8)) keys.stop -= 8;
  while (!is_empty(keys) && !mask[keys.stop - 1]) keys.stop--;
  while (keys.stop - keys.start >= 8 && is_zero_word(mask + keys.start)) keys.start += 8;
  return keys;
}

// Of the keys `among`, the strip sees none outside the result. Both start at a whole vector.
static span keys_of(const attention *job, strip s, span among) {
  const int64_t stored = job->table->stored_mask;
  span all = {0, 0};
  for (int64_t head = 0; head < s.heads; head++) {
    span own;
    call_region(job, job->visible_keys, &own, NULL, head, s, (span){0, 0});
    own = overlap(own, among);
    if (stored < 0) {
      all = hull(all, own);
      continue;
    }
    const matrix mask = rows_of(job, &ITEMS(job->table->beside_scores)[stored], s, head);
    for (int64_t row = 0; row < (mask.row_stride ? s.queries : 1); row++)
      all = hull(all, trimmed(mask.data + row * mask.row_stride, own));
  }
  return is_empty(all) ? (span){0, 0} : (span){all.start / LANES * LANES, all.stop};
}
