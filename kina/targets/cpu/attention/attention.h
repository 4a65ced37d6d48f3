// What attention and its gradient share: their table, and the way that they cut up the scores.
//
// A group is the heads that share keys and values. Its rows of scores are cut into strips, and its
// keys into blocks. One strip by one block is a tile, which is all of the scores that ever exists.
// Every cut depends on sizes and the mask alone, so the bits do not depend on the threads.
#ifndef KINA_ATTENTION_H
#define KINA_ATTENTION_H

#include <math.h>

#include "attention_blocks.h"
#include "support.h"

// The tables come from `table.py`, and `schedule.py` explains their numbers.
typedef struct {
  int64_t slot, offset, type, row_stride, column_stride;
  int64_t head_strides[];
} operand;

typedef struct {
  int64_t t, n, d, e, groups, heads, rank, operands, inputs, zero_if_masked, stored_mask;
  int64_t strip_queries, strip_heads, strip_rows, block_keys, tile_pitch;
  int64_t task_strips, parts, streams, scratch_bytes;
  int64_t head_sizes[];  // and after those, the operands
} attention_table;

enum { Q, K, V, RESULT, PEAK, TOTAL, FORWARD_OPERANDS };

// A compiled region, or `visible_keys`. Its arguments are the addresses of two tiles, the first
// query and key, and then the address of each input there and of each input's gradient.
typedef void region(char **arguments, int64_t rows, int64_t columns);
enum { TILE_ARGUMENTS = 4 };

typedef struct {
  const kina_call *call;
  char **slots;
  const attention_table *table;
  int first_input;
  // `visible_keys` is given a count of queries, and writes a `span` to its first argument.
  region *visible_keys, *scores, *pullback;
} attention;

typedef struct {
  int64_t start, stop;
} span;

// The same queries of one or more heads. Its rows are those of each head in turn.
typedef struct {
  int64_t head, heads, query, queries;
} strip;

static inline const operand *operand_of(const attention_table *table, int64_t index) {
  const int64_t words = sizeof(operand) / sizeof(int64_t) + table->rank;
  return (const operand *)(table->head_sizes + table->rank + index * words);
}

// An operand from one of its elements on. `head` counts through all groups.
static matrix matrix_at(const attention *job, int64_t index, int64_t head, int64_t row,
                        int64_t column) {
  const attention_table *table = job->table;
  const operand *x = operand_of(table, index);
  char *data = job->slots[x->slot] + x->offset + row * x->row_stride + column * x->column_stride;
  for (int64_t axis = table->rank - 1; axis > 0; head /= table->head_sizes[axis--])
    data += head % table->head_sizes[axis] * x->head_strides[axis];
  return (matrix){data + head * x->head_strides[0], x->type, x->row_stride, x->column_stride};
}

static inline int64_t strips_across_heads(const attention_table *table) {
  return ceil_div(table->heads, table->strip_heads);
}

static inline int64_t strips_in_group(const attention_table *table) {
  return ceil_div(table->t, table->strip_queries) * strips_across_heads(table);
}

// Neighbouring strips have the same queries or the next, and so see much the same keys.
static inline strip strip_at(const attention_table *table, int64_t group, int64_t index) {
  const int64_t across = strips_across_heads(table);
  const int64_t head = index % across * table->strip_heads;
  const int64_t query = index / across * table->strip_queries;
  return (strip){group * table->heads + head, smaller(table->strip_heads, table->heads - head),
                 query, smaller(table->strip_queries, table->t - query)};
}

static inline int64_t rows_in(strip s) { return s.heads * s.queries; }

static void load_strip(const attention *job, block to, int64_t index, strip s, int64_t width) {
  for (int64_t i = 0; i < s.heads; i++) {
    const matrix from = matrix_at(job, index, s.head + i, s.query, 0);
    load_rows(from_row(to, i * s.queries), from, s.queries, width);
  }
  if (rows_in(s) % TILE_ROWS)
    clear_rows(from_row(to, rows_in(s)), TILE_ROWS - rows_in(s) % TILE_ROWS);
}

static void store_strip(const attention *job, int64_t index, block from, strip s, int64_t width) {
  for (int64_t i = 0; i < s.heads; i++) {
    const matrix to = matrix_at(job, index, s.head + i, s.query, 0);
    store_rows(to, from_row(from, i * s.queries), s.queries, width);
  }
}

// The element of PEAK or TOTAL for a row of a strip. That of the next query is `row_stride` on.
static inline matrix statistic(const attention *job, int64_t index, strip s, int64_t head) {
  return matrix_at(job, index, s.head + head, s.query, 0);
}

static void call_region(const attention *job, region *function, void *first, void *second,
                        int64_t head, strip s, span keys) {
  const int64_t count = job->table->operands - job->first_input;
  char *arguments[TILE_ARGUMENTS + count];
  arguments[0] = first;
  arguments[1] = second;
  arguments[2] = (char *)s.query;
  arguments[3] = (char *)keys.start;
  for (int64_t i = 0; i < count; i++)
    arguments[TILE_ARGUMENTS + i] =
        matrix_at(job, job->first_input + i, s.head + head, s.query, keys.start).data;
  function(arguments, s.queries, keys.stop - keys.start);
}

static void apply_region(const attention *job, region *function, block first, block second, strip s,
                         span keys) {
  for (int64_t head = 0; head < s.heads; head++)
    call_region(job, function, row_of(first, head * s.queries), row_of(second, head * s.queries),
                head, s, keys);
}

static inline int is_empty(span s) { return s.start >= s.stop; }

static inline span overlap(span a, span b) {
  return (span){larger(a.start, b.start), smaller(a.stop, b.stop)};
}

static inline span hull(span a, span b) {
  if (is_empty(a) || is_empty(b)) return is_empty(a) ? b : a;
  return (span){smaller(a.start, b.start), larger(a.stop, b.stop)};
}

static inline int is_zero_word(const char *bytes) {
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
    const matrix mask = matrix_at(job, job->first_input + stored, s.head + head, s.query, 0);
    for (int64_t row = 0; row < (mask.row_stride ? s.queries : 1); row++)
      all = hull(all, trimmed(mask.data + row * mask.row_stride, own));
  }
  return is_empty(all) ? (span){0, 0} : (span){all.start / LANES * LANES, all.stop};
}

// Fills the lanes of a tile's row from `count` to the end of that vector.
TEMPLATE void fill_padding(float *row, int64_t count, float value) {
  static const float lanes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  if (count % LANES == 0) return;
  float *last = row + count / LANES * LANES;
  const bits present = (bits)(AT(lanes) < (float)(count % LANES));
  AT(last) = (vector)choose(present, (bits)AT(last), (bits)splat(value));
}

// Hands out a thread's scratch. `schedule.py` adds up the same blocks.
typedef struct {
  float *next, *end;
} allocator;

static inline allocator allocator_of(const attention *job, int thread) {
  char *start = kina_scratch(job->call, thread);
  return (allocator){(float *)start, (float *)(start + job->table->scratch_bytes)};
}

static inline block allocate(allocator *scratch, int64_t rows, int64_t width) {
  const block taken = {scratch->next, round_up(width, LANES)};
  scratch->next += rows * taken.pitch;
  if (scratch->next > scratch->end) __builtin_trap();
  return taken;
}

#endif
