// Attention, one tile of scores at a time. Each row keeps the largest score so far, and the sums of
// its exponentials and of its weighted values, which shrink whenever that peak grows.
#include "attention.h"

// They are slow to compile, so a library has only those of `attention_streams.c` that it calls.
__attribute__((weak, visibility("hidden"))) streaming_product kina_attention_streams_f32,
    kina_attention_streams_f16, kina_attention_streams_bf16;

TEMPLATE void stream(streamed kind, block c, block a, matrix b, int64_t rows, int64_t count,
                     int64_t width) {
  if (b.type == F32) kina_attention_streams_f32(kind, c, a, b, rows, count, width);
  if (b.type == F16) kina_attention_streams_f16(kind, c, a, b, rows, count, width);
  if (b.type == BF16) kina_attention_streams_bf16(kind, c, a, b, rows, count, width);
}

// The running state of one strip.
typedef struct {
  float *peak, *total;
  block sums;
} progress;

static progress allocate_progress(allocator *scratch, const attention_table *table) {
  float *peak = allocate(scratch, 1, table->strip_rows).data;
  float *total = allocate(scratch, 1, table->strip_rows).data;
  return (progress){peak, total, allocate(scratch, table->strip_rows, table->e)};
}

static void begin(progress state, int64_t rows) {
  for (int64_t row = 0; row < rows; row += LANES) {
    AT(state.peak + row) = splat(-INFINITY);
    AT(state.total + row) = splat(0);
  }
  clear_rows(state.sums, round_up(rows, TILE_ROWS));
}

static inline void scale_row(block sums, int64_t row, float factor) {
  for (int64_t i = 0; i < sums.pitch; i += LANES) AT(row_of(sums, row) + i) *= factor;
}

// What is subtracted before `exp`. While a row has seen nothing, that must not be -inf.
TEMPLATE vector shift_for(vector peak) { return (vector)(~(bits)(peak == -INFINITY) & (bits)peak); }

// Turns a tile's scores into exponentials, and brings the state to their peak.
static void exponentiate(progress state, block tile, int64_t rows, int64_t count) {
  for (int64_t first = 0; first < rows; first += LANES) {
    const int64_t present = smaller(LANES, rows - first);
    vector each[LANES];
    for (int64_t i = present; i < LANES; i++) each[i] = splat(0);
    for (int64_t i = 0; i < present; i++) {
      float *row = row_of(tile, first + i);
      fill_padding(row, count, -INFINITY);
      vector largest = AT(row);
      for (int64_t j = LANES; j < count; j += LANES) largest = maximum(largest, AT(row + j));
      each[i] = largest;
    }
    const vector old = AT(state.peak + first), peak = maximum(old, reduce_each(MAXIMUM, each));
    const vector shift = shift_for(peak), shrink = exponential(old - shift);
    for (int64_t i = 0; i < present; i++) {
      float *row = row_of(tile, first + i);
      const vector own = splat(shift[i]);
      vector sum = splat(0);
      for (int64_t j = 0; j < count; j += LANES) {
        AT(row + j) = exponential(AT(row + j) - own);
        sum += AT(row + j);
      }
      each[i] = sum;
      scale_row(state.sums, first + i, shrink[i]);
    }
    AT(state.peak + first) = peak;
    AT(state.total + first) = multiply_add(AT(state.total + first), shrink, reduce_each(SUM, each));
  }
}

static void finish(const attention *job, progress state, strip s) {
  for (int64_t head = 0, row = 0; head < s.heads; head++) {
    const matrix peaks = statistic(job, PEAK, s, head), totals = statistic(job, TOTAL, s, head);
    for (int64_t query = 0; query < s.queries; query++, row++) {
      float peak = state.peak[row], total = state.total[row];
      if (total == 0 && job->table->zero_if_masked) peak = 0, total = 1;
      if (total == 0) total = NAN;
      scale_row(state.sums, row, 1 / total);
      *(float *)(peaks.data + query * peaks.row_stride) = peak;
      *(float *)(totals.data + query * totals.row_stride) = total;
    }
  }
  store_strip(job, RESULT, state.sums, s, job->table->e);
}

// A strip that a task is working on.
typedef struct {
  strip rows;
  span keys;
  block q;
  progress state;
} active_strip;

// What a task has of one block of keys. If it streams them, only the tile is used.
typedef struct {
  block tile, transposed_keys, keys, values;
  int64_t first_key;
} workspace;

static void attend_tile(const attention *job, const workspace *w, const active_strip *s,
                        span keys) {
  const attention_table *table = job->table;
  const int64_t rows = rows_in(s->rows), count = keys.stop - keys.start;
  const int64_t head = s->rows.head, skipped = keys.start - w->first_key;
  if (table->streams)
    stream(KEYS, w->tile, s->q, matrix_at(job, K, head, keys.start, 0), rows, count, table->d);
  else
    multiply(OVERWRITE, w->tile, s->q, from_column(w->transposed_keys, skipped), rows, table->d,
             count);
  apply_region(job, job->scores, w->tile, w->tile, s->rows, keys);
  exponentiate(s->state, w->tile, rows, count);
  const block sums = s->state.sums;
  if (table->streams)
    stream(VALUES, sums, w->tile, matrix_at(job, V, head, keys.start, 0), rows, count, table->e);
  else
    multiply(ADD, sums, w->tile, from_row(w->values, skipped), rows, count, table->e);
}

// Takes strips of one group through `keys`. Each block is loaded once for all of them.
static void attend(const attention *job, allocator *scratch, active_strip *strips, int64_t count,
                   span keys) {
  const attention_table *table = job->table;
  const int64_t head = strips->rows.head;
  workspace w = {.tile = allocate(scratch, table->strip_rows, table->tile_pitch)};
  if (!table->streams) {
    w.transposed_keys = allocate(scratch, round_up(table->d, LANES), table->tile_pitch);
    w.keys = allocate(scratch, table->block_keys, table->d);
    w.values = allocate(scratch, table->block_keys, table->e);
  }
  for (active_strip *s = strips; s < strips + count; s++) {
    s->q = allocate(scratch, table->strip_rows, table->d);
    load_strip(job, s->q, Q, s->rows, table->d);
    begin(s->state, rows_in(s->rows));
  }
  for (w.first_key = keys.start; w.first_key < keys.stop; w.first_key += table->block_keys) {
    const int64_t length = smaller(table->block_keys, keys.stop - w.first_key);
    if (!table->streams) {
      const matrix k = matrix_at(job, K, head, w.first_key, 0);
      load_transposed(w.transposed_keys, w.keys, k, length, table->d);
      load_rows(w.values, matrix_at(job, V, head, w.first_key, 0), length, table->e);
    }
    for (const active_strip *s = strips; s < strips + count; s++) {
      const span seen = overlap(s->keys, (span){w.first_key, w.first_key + length});
      if (!is_empty(seen)) attend_tile(job, &w, s, seen);
    }
  }
}

static int64_t tasks_in_group(const attention_table *table) {
  return ceil_div(strips_in_group(table), table->task_strips);
}

static void attend_strips(void *context, int64_t task, int thread) {
  const attention *job = context;
  const attention_table *table = job->table;
  // Under a causal mask the last queries take longest, so they start first.
  const int64_t tasks = tasks_in_group(table);
  const int64_t first = (tasks - 1 - task % tasks) * table->task_strips;
  const int64_t count = smaller(table->task_strips, strips_in_group(table) - first);
  allocator scratch = allocator_of(job, thread);
  active_strip strips[count];
  span keys = {0, 0};
  for (int64_t i = 0; i < count; i++) {
    const strip rows = strip_at(table, task / tasks, first + i);
    const span seen = keys_of(job, rows, (span){0, table->n});
    strips[i] = (active_strip){rows, seen, .state = allocate_progress(&scratch, table)};
    keys = hull(keys, seen);
  }
  attend(job, &scratch, strips, count, keys);
  for (int64_t i = 0; i < count; i++) finish(job, strips[i].state, strips[i].rows);
}

// With too few strips to share among threads, each one's keys are cut into parts instead. Their
// states lie at the start of the first thread's scratch.
typedef struct {
  const attention *job;
  progress *states;
  int64_t used;  // the floats of scratch that they take
} split;

static strip strip_of_part(const attention_table *table, int64_t task) {
  const int64_t index = task / table->parts, strips = strips_in_group(table);
  return strip_at(table, index / strips, index % strips);
}

static void attend_part(void *context, int64_t task, int thread) {
  const split *all = context;
  const attention_table *table = all->job->table;
  const strip rows = strip_of_part(table, task);
  active_strip s = {rows, keys_of(all->job, rows, (span){0, table->n}), .state = all->states[task]};
  const int64_t blocks = ceil_div(s.keys.stop - s.keys.start, table->block_keys);
  const int64_t share = ceil_div(blocks, table->parts) * table->block_keys;
  const int64_t start = s.keys.start + task % table->parts * share;
  const span keys = overlap(s.keys, (span){start, start + share});
  if (is_empty(keys) && task % table->parts) {
    all->states[task].total = NULL;
    return;
  }
  allocator scratch = allocator_of(all->job, thread);
  scratch.next += all->used;
  attend(all->job, &scratch, &s, 1, keys);
}

static void merge(progress into, progress part, int64_t rows) {
  for (int64_t first = 0; first < rows; first += LANES) {
    const vector old = AT(into.peak + first), other = AT(part.peak + first);
    const vector peak = maximum(old, other), shift = shift_for(peak);
    const vector own = exponential(old - shift), added = exponential(other - shift);
    AT(into.peak + first) = peak;
    AT(into.total + first) = AT(into.total + first) * own + AT(part.total + first) * added;
    for (int64_t i = 0; i < smaller(LANES, rows - first); i++) {
      float *sums = row_of(into.sums, first + i), *more = row_of(part.sums, first + i);
      for (int64_t j = 0; j < into.sums.pitch; j += LANES)
        AT(sums + j) = AT(sums + j) * own[i] + AT(more + j) * added[i];
    }
  }
}

static void attend_in_parts(const attention *job) {
  const attention_table *table = job->table;
  const int64_t tasks = table->groups * strips_in_group(table) * table->parts;
  allocator scratch = allocator_of(job, 0);
  progress states[tasks];
  for (int64_t task = 0; task < tasks; task++) states[task] = allocate_progress(&scratch, table);
  split all = {job, states, scratch.next - allocator_of(job, 0).next};
  kina_parallel(job->call, attend_part, &all, tasks);
  for (int64_t first = 0; first < tasks; first += table->parts) {
    const strip rows = strip_of_part(table, first);
    for (int64_t part = 1; part < table->parts && states[first + part].total; part++)
      merge(states[first], states[first + part], rows_in(rows));
    finish(job, states[first], rows);
  }
}

void kina_attention(const kina_call *call, char **slots, const attention_table *table,
                    region *visible_keys, region *scores) {
  attention job = {call, slots, table, FORWARD_OPERANDS, visible_keys, scores, NULL};
  if (table->parts > 1)
    attend_in_parts(&job);
  else
    kina_parallel(call, attend_strips, &job, table->groups * tasks_in_group(table));
}
