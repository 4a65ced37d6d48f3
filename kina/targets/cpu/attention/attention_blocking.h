// How attention and its gradient cut up the scores, and the scratch that this needs.
//
// A group is the heads that share keys and values. Its rows of scores are cut into strips, and its
// keys into blocks. One strip by one block is a tile, which is all of the scores that ever exists.
// Every cut is a pure function of the sizes and the mask. The count of threads decides only which
// strips share a task, so the bits do not depend on it.
#pragma once

#include <stdbool.h>

#define KINA_GEMM_ELEMENT f32
#include "arithmetic.h"
#include "gemm_kernels.h"
#include "tables.h"

enum {
  MOST_LANES = 16,        // sizes that suit the widest vector suit the narrower ones
  BLOCK_BYTES = 1 << 17,  // of one block's keys and values, which stay in the second level of cache
  ENOUGH_TASKS = 32,      // to keep many threads busy
  TASKS_PER_THREAD = 4,
  TASK_ROWS = 256,  // that share one load of each block, or more if they are narrow
  MOST_STREAMED_ROWS = 8,
  USUAL_RUN = 128,
  DQ_RUN = 1024,  // longer, since a second run costs memory
};

// The parts of the scratch: those of both kernels, and then those of each.
enum { SCORES, QUERIES, KEYS, PACKED_KEYS, VALUES, COMMON_PARTS };
enum { PEAKS = COMMON_PARTS, TOTALS, SUMS, FORWARD_PARTS };
enum {
  PACKED_VALUES = COMMON_PARTS, DK, DV,  // of a block
  RESULTS, COTANGENTS, DQ,               // of a strip
  WEIGHTS, SCORE_COTANGENTS,             // tiles
  GRADIENT_PARTS
};

// Of a part of the scratch, in floats.
typedef struct {
  int64_t rows, pitch;
} extent;

// It starts as zeros, and `block_forward` or `block_gradient` fills it in.
typedef struct {
  attention_sizes sizes;
  int64_t strip_queries, strip_heads;
  int64_t strip_rows;             // the room for a strip
  int64_t strips_across, strips;  // across the heads of a group, and in all of it
  int64_t block_keys, blocks;
  int64_t run_blocks, run_strips;  // how many are added up before their sum is set aside
  int64_t task_strips, group_tasks;
  int64_t states;
  int64_t splits;  // how many tasks share the keys of a strip or, in the gradient, of a group
  bool streams;    // whether the keys and values are read in place, for a few rows
  extent scratch[GRADIENT_PARTS];
} blocking;

typedef struct {
  int64_t start, stop;
} span;

static inline bool is_empty(span s) { return s.start >= s.stop; }

static inline span overlap(span a, span b) {
  return (span){max(a.start, b.start), min(a.stop, b.stop)};
}

static inline span hull(span a, span b) {
  if (is_empty(a) || is_empty(b)) return is_empty(a) ? b : a;
  return (span){min(a.start, b.start), max(a.stop, b.stop)};
}

// The first of `keys`, up to the next multiple of `step`.
static inline span first_piece(span keys, int64_t step) {
  return (span){keys.start, min((divide(keys.start, step) + 1) * step, keys.stop)};
}

// The same queries of one or more heads. Its rows are those of each head in turn.
typedef struct {
  int64_t head, heads, query, queries;
} strip;

static inline int64_t rows_in(strip s) { return s.heads * s.queries; }

static inline extent padded(int64_t rows, int64_t width) {
  return (extent){rows, round_up(width, LANES)};
}

// The transpose of a block's rows, as the product's panels. Each is a row of the extent.
static inline extent packed(const blocking *b, int64_t width) {
  return (extent){divide_up(b->block_keys, TILE_COLUMNS), width * TILE_COLUMNS};
}

// A sum of very many terms would stall in F32. It is taken in runs, whose sums are then added.
static inline int64_t run_length(int64_t terms) {
  int64_t run = USUAL_RUN;
  while (run * run < terms) run *= 2;
  return run;
}

static inline int64_t both_widths(attention_sizes sizes) {
  return round_up(sizes.key_width, MOST_LANES) + round_up(sizes.value_width, MOST_LANES);
}

static inline void cut_into_tiles(blocking *b, attention_sizes sizes, bool streams) {
  const int64_t width = both_widths(sizes);
  const int64_t cached_keys = 64 * min(max(divide(BLOCK_BYTES / sizeof(float) / 64, width), 1), 4);
  b->sizes = sizes, b->streams = streams;
  // Short strips waste less along the edge of a causal mask, and tall ones reuse more.
  b->strip_rows = sizes.queries <= 8 * MOST_LANES ? MOST_LANES : 2 * MOST_LANES;
  b->strip_queries = min(sizes.queries, b->strip_rows);
  b->strip_heads = min(sizes.heads, divide(b->strip_rows, b->strip_queries));
  b->strips_across = divide_up(sizes.heads, b->strip_heads);
  b->strips = divide_up(sizes.queries, b->strip_queries) * b->strips_across;
  const int64_t most_keys = streams ? SCORE_TILE_MOST_KEYS : cached_keys;  // memory likes long runs
  b->block_keys = min(most_keys, round_up(max(sizes.keys, 1), MOST_LANES));
  b->blocks = divide_up(sizes.keys, b->block_keys);
  b->run_blocks = run_length(b->blocks), b->run_strips = run_length(b->strips);
  b->scratch[SCORES] = (extent){b->strip_rows, SCORE_TILE_PITCH};
  if (streams) return;
  b->scratch[KEYS] = padded(b->block_keys, sizes.key_width);
  b->scratch[PACKED_KEYS] = packed(b, sizes.key_width);
  b->scratch[VALUES] = padded(b->block_keys, sizes.value_width);
}

// Neighbouring strips have the same queries or the next, and so see much the same keys.
static inline strip strip_at(const blocking *b, int64_t group, int64_t index) {
  const int64_t head = take_digit(&index, b->strips_across) * b->strip_heads;
  const int64_t query = index * b->strip_queries;
  return (strip){group * b->sizes.heads + head, min(b->strip_heads, b->sizes.heads - head), query,
                 min(b->strip_queries, b->sizes.queries - query)};
}

// A task takes some strips of a group through their keys. With too few strips to share among
// threads, it takes one strip through one split of its keys.
static inline void block_forward(blocking *b, attention_sizes sizes, bool may_stream, int threads) {
  const bool has_whole_vectors = (sizes.key_width | sizes.value_width) % MOST_LANES == 0;
  const bool has_few_rows = sizes.queries * sizes.heads <= MOST_STREAMED_ROWS;
  cut_into_tiles(b, sizes, may_stream && has_whole_vectors && has_few_rows);
  const int64_t strips = sizes.groups * b->strips, few_tasks = ENOUGH_TASKS / 4;
  const bool is_split = b->strips == 1 || strips < few_tasks;
  b->splits = is_split ? min(divide_up(ENOUGH_TASKS, strips), b->blocks) : 1;
  // Each task loads every block, which is a small cost only beside four strips or so.
  const int64_t tasks = min(ENOUGH_TASKS, TASKS_PER_THREAD * threads);
  const int64_t wanted = max(divide(strips, tasks), min(strips / few_tasks, 4));
  const int64_t rows = max(TASK_ROWS, divide(2 * BLOCK_BYTES / sizeof(float), both_widths(sizes)));
  b->group_tasks = divide_up(b->strips, max(min(wanted, divide(rows, b->strip_rows)), 1));
  b->task_strips = b->splits > 1 ? 1 : divide_up(b->strips, b->group_tasks);
  b->group_tasks = divide_up(b->strips, b->task_strips);

  // After the states of the strips come those of their later runs.
  b->states = b->splits > 1 ? strips * b->splits : b->task_strips;
  const int64_t states = b->states + (b->blocks > b->run_blocks ? b->task_strips : 0);
  b->scratch[QUERIES] = padded(b->task_strips * b->strip_rows, sizes.key_width);
  b->scratch[PEAKS] = b->scratch[TOTALS] = padded(states, b->strip_rows);
  b->scratch[SUMS] = padded(states * b->strip_rows, sizes.value_width);
}

// A task's strips in its group. Under a causal mask the last take longest, so they go first.
static inline span strips_of_task(const blocking *b, int64_t task_in_group) {
  const int64_t first = (b->group_tasks - 1 - task_in_group) * b->task_strips;
  return (span){first, min(first + b->task_strips, b->strips)};
}

// Whole blocks, from the first of `keys`. Only the last splits can be empty.
static inline span keys_of_split(const blocking *b, span keys, int64_t split) {
  const int64_t blocks = divide_up(keys.stop - keys.start, b->block_keys);
  const int64_t share = divide_up(blocks, b->splits) * b->block_keys;
  return overlap(keys, (span){keys.start + split * share, keys.start + (split + 1) * share});
}

// Whether a task has several runs of blocks, and so keeps one run's `dq` for all of its strips.
static inline bool holds_dq(const blocking *b) { return b->blocks > b->run_blocks * b->splits; }

// A tile adds to the gradients of its queries and of its keys, so no two threads may share either.
// Where there are few groups, the blocks and the strips of each are dealt out to `splits` sets. A
// task takes one set of blocks, and in each pass another set of strips.
static inline void block_gradient(blocking *b, attention_sizes sizes) {
  cut_into_tiles(b, sizes, false);
  b->run_blocks = max(b->run_blocks, DQ_RUN);
  // Each pass reloads every block of keys, so give each task many query rows.
  const int64_t whole = min(divide(sizes.queries, b->strip_rows), divide(sizes.keys, b->block_keys));
  const int64_t most = min(sizes.queries * sizes.heads / TASK_ROWS, whole);
  b->splits = max(min(divide_up(ENOUGH_TASKS / 2, sizes.groups), most), 1);

  b->scratch[PACKED_VALUES] = packed(b, sizes.value_width);
  b->scratch[DK] = b->scratch[KEYS];
  b->scratch[DV] = b->scratch[VALUES];
  b->scratch[QUERIES] = padded(b->strip_rows, sizes.key_width);
  const int64_t own_strips = divide_up(b->strips / b->strips_across, b->splits) * b->strips_across;
  b->scratch[DQ] = padded((holds_dq(b) ? own_strips : 1) * b->strip_rows, sizes.key_width);
  b->scratch[RESULTS] = b->scratch[COTANGENTS] = padded(b->strip_rows, sizes.value_width);
  b->scratch[WEIGHTS] = b->scratch[SCORE_COTANGENTS] = b->scratch[SCORES];
}

// Whether the task that has set `split` of the blocks has strip `index` in this pass.
static inline bool has_strip(const blocking *b, int64_t split, int64_t pass, int64_t index) {
  return divide(index, b->strips_across) % b->splits == (split + pass) % b->splits;
}

static inline span keys_of_block(const blocking *b, int64_t index) {
  return (span){index * b->block_keys, min((index + 1) * b->block_keys, b->sizes.keys)};
}
