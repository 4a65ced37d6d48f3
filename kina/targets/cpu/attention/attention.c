// Attention, one tile of scores at a time. Each row keeps the largest score so far, and the sums of
// its exponentials and of its weighted values, which shrink whenever that peak grows.
#include "attention.h"

// The running state of one strip.
typedef struct {
  float *peak, *total;
  block sums;
} progress;

INLINE progress progress_at(const attention *job, int64_t index, int thread) {
  return (progress){row_of(scratch_of(job, PEAKS, thread), index),
                    row_of(scratch_of(job, TOTALS, thread), index),
                    from_row(scratch_of(job, SUMS, thread), index * job->blocking.strip_rows)};
}

static void begin(progress state, int64_t rows) {
  for (int64_t row = 0; row < rows; row += LANES) {
    AT(state.peak + row) = splat(-INFINITY);
    AT(state.total + row) = splat(0);
  }
  clear_rows(state.sums, rows);
}

static inline void scale_row(float *row, int64_t width, float factor) {
  for (int64_t i = 0; i < width; i += LANES) AT(row + i) *= factor;
}

// What is subtracted before `exp`. While a row has seen nothing, that must not be -inf.
INLINE vector shift_for(vector peak) { return choose((bits)(peak == -INFINITY), splat(0), peak); }

INLINE vector exponential(vector x) {
  vector unused;
  kina_exponentiate_f32(&unused, (float *)&x, &(float){0}, 0, 1, LANES);
  return x;
}

// Turns a tile's scores into exponentials, and brings the state to their peak.
static void exponentiate(progress state, block tile, int64_t rows, int64_t count,
                         bool is_first) {
  for (int64_t row = 0; count % LANES && row < rows; row++)
    fill_padding(row_of(tile, row), count, -INFINITY);
  for (int64_t first = 0; first < rows; first += LANES) {
    const int64_t present = min(LANES, rows - first);
    float *scores = row_of(tile, first);
    vector each[LANES];
    for (int64_t i = present; i < LANES; i++) each[i] = splat(0);
    kina_row_maxima_f32(each, scores, tile.pitch, present, count);
    const vector old = AT(state.peak + first), peak = maximum(old, reduce_each(MAXIMUM, each));
    const vector shift = shift_for(peak), shrink = is_first ? splat(1) : exponential(old - shift);
    kina_exponentiate_f32(each, scores, (const float *)&shift, tile.pitch, present, count);
    for (int64_t i = 0; !is_first && i < present; i++)  // quicker than a branch for each row
      scale_row(row_of(state.sums, first + i), state.sums.pitch, shrink[i]);
    AT(state.peak + first) = peak;
    AT(state.total + first) = AT(state.total + first) * shrink + reduce_each(SUM, each);
  }
}

static void merge(progress into, progress other, int64_t rows) {
  for (int64_t first = 0; first < rows; first += LANES) {
    const vector old = AT(into.peak + first), others = AT(other.peak + first);
    const vector peak = maximum(old, others), shift = shift_for(peak);
    const vector own = exponential(old - shift), added = exponential(others - shift);
    AT(into.peak + first) = peak;
    AT(into.total + first) = AT(into.total + first) * own + AT(other.total + first) * added;
    for (int64_t i = 0; i < min(LANES, rows - first); i++) {
      float *sums = row_of(into.sums, first + i), *more = row_of(other.sums, first + i);
      for (int64_t j = 0; j < into.sums.pitch; j += LANES)
        AT(sums + j) = AT(sums + j) * own[i] + AT(more + j) * added[i];
    }
  }
}

static bool are_finite(block sums, int64_t rows) {
  bits any = {0};  // x - x is 0, unless x is infinite or NaN
  for (const float *x = sums.data; x < row_of(sums, rows); x += LANES) any |= (bits)(AT(x) - AT(x));
  return !memcmp(&any, &(bits){0}, sizeof any);
}

static void finish(attention *job, progress state, strip s) {
  const attention_table *table = job->table;
  if (!are_finite(state.sums, rows_in(s))) job->has_overflowed = true;
  for (int64_t head = 0, row = 0; head < s.heads; head++) {
    const matrix peaks = rows_of(job, &table->peak, s, head);
    const matrix totals = rows_of(job, &table->total, s, head);
    for (int64_t query = 0; query < s.queries; query++, row++) {
      float peak = state.peak[row], total = state.total[row];
      if (total == 0 && (table->zero_if_masked || table->sizes.keys == 0)) peak = 0, total = 1;
      if (total == 0) total = NAN;
      scale_row(row_of(state.sums, row), state.sums.pitch, 1 / (total * job->weight_scale));
      *first_in_row(peaks, query) = peak;
      *first_in_row(totals, query) = total;
    }
  }
  store_strip(job, &table->result, state.sums, s, table->sizes.value_width);
}

// A strip that a task is working on.
typedef struct {
  strip rows;
  span keys;
  progress state;
  block q;
} active_strip;

// The thread has loaded a block that starts at `first_key`, unless it streams.
static void attend_tile(const attention *job, int thread, const active_strip *s, int64_t first_key,
                        span keys) {
  const attention_table *table = job->table;
  const int64_t rows = rows_in(s->rows), count = keys.stop - keys.start;
  const int64_t key_width = table->sizes.key_width, value_width = table->sizes.value_width;
  const int64_t head = s->rows.head, skipped = keys.start - first_key;
  const block tile = scratch_of(job, SCORES, thread), sums = s->state.sums;
  const block panels = scratch_of(job, PACKED_KEYS, thread);
  const block values = scratch_of(job, VALUES, thread);
  if (job->blocking.streams)
    stream_keys(tile, s->q, matrix_at(job, &table->k, head, keys.start, 0), rows, count, key_width);
  else
    multiply_packed(tile, s->q, panels, skipped, rows, key_width, count);
  apply_region(job, job->scores, tile, tile, s->rows, keys);
  exponentiate(s->state, tile, rows, count, keys.start == s->keys.start);
  for (int64_t row = 0; job->weight_scale != 1 && row < rows; row++)
    scale_row(row_of(tile, row), count, job->weight_scale);
  if (job->blocking.streams)
    stream_values(sums, tile, matrix_at(job, &table->v, head, keys.start, 0), rows, count,
                  value_width);
  else
    add_product(sums, AS_IS, tile, from_row(values, skipped), rows, count, value_width);
}

static void load_block(const attention *job, int thread, int64_t head, span keys) {
  const attention_table *table = job->table;
  const int64_t count = keys.stop - keys.start;
  load_transposed(scratch_of(job, PACKED_KEYS, thread), scratch_of(job, KEYS, thread),
                  matrix_at(job, &table->k, head, keys.start, 0), count, table->sizes.key_width);
  load_rows(scratch_of(job, VALUES, thread), matrix_at(job, &table->v, head, keys.start, 0), count,
            table->sizes.value_width);
}

// Takes strips of one group through `keys`. Each block is loaded once for all of them.
static void attend_run(const attention *job, int thread, const active_strip *strips, int64_t count,
                       span keys) {
  const blocking *b = &job->blocking;
  for (const active_strip *s = strips; s < strips + count; s++) begin(s->state, rows_in(s->rows));
  for (span loaded; !is_empty(keys); keys.start = loaded.stop) {
    loaded = first_piece(keys, b->block_keys);
    if (!b->streams) load_block(job, thread, strips->rows.head, loaded);
    for (const active_strip *s = strips; s < strips + count; s++) {
      const span seen = overlap(s->keys, loaded);
      if (!is_empty(seen)) attend_tile(job, thread, s, loaded.start, seen);
    }
  }
}

static void attend(const attention *job, int thread, active_strip *strips, int64_t count,
                   span keys) {
  const blocking *b = &job->blocking;
  const int64_t run = b->run_blocks * b->block_keys;
  for (int64_t i = 0; i < count; i++) {
    strips[i].q = from_row(scratch_of(job, QUERIES, thread), i * b->strip_rows);
    load_strip(job, strips[i].q, &job->table->q, strips[i].rows, b->sizes.key_width);
  }
  span piece = first_piece(keys, run);
  attend_run(job, thread, strips, count, piece);
  while (piece.stop < keys.stop) {
    piece = first_piece((span){piece.stop, keys.stop}, run);
    active_strip later[count];
    for (int64_t i = 0; i < count; i++) {
      later[i] = strips[i];
      later[i].state = progress_at(job, b->states + i, thread);
    }
    attend_run(job, thread, later, count, piece);
    for (int64_t i = 0; i < count; i++)
      merge(strips[i].state, later[i].state, rows_in(strips[i].rows));
  }
}

INLINE void activate(const attention *job, active_strip *s, strip rows, progress state) {
  s->rows = rows, s->state = state;
  s->keys = keys_of(job, rows, (span){0, job->blocking.sizes.keys});
}

static void attend_strips(void *context, int64_t task, int thread) {
  attention *job = context;
  const blocking *b = &job->blocking;
  int64_t group = task;
  const span own = strips_of_task(b, take_digit(&group, b->group_tasks));
  const int64_t count = own.stop - own.start;
  active_strip strips[count];
  span keys = {0, 0};
  for (int64_t i = 0; i < count; i++) {
    activate(job, &strips[i], strip_at(b, group, own.start + i), progress_at(job, i, thread));
    keys = hull(keys, strips[i].keys);
  }
  attend(job, thread, strips, count, keys);
  for (int64_t i = 0; i < count; i++) finish(job, strips[i].state, strips[i].rows);
}

// The states of all splits are in the first thread's scratch, until they are merged.
typedef struct {
  const attention *job;
  bool *has_keys;
} split_job;

static strip strip_of_split(const blocking *b, int64_t task) {
  int64_t group = divide(task, b->splits);
  const int64_t index = take_digit(&group, b->strips);
  return strip_at(b, group, index);
}

static void attend_split(void *context, int64_t task, int thread) {
  const split_job *all = context;
  const blocking *b = &all->job->blocking;
  active_strip s;
  activate(all->job, &s, strip_of_split(b, task), progress_at(all->job, task, 0));
  const span keys = keys_of_split(b, s.keys, task % b->splits);
  all->has_keys[task] = !is_empty(keys);
  if (!is_empty(keys) || task % b->splits == 0) attend(all->job, thread, &s, 1, keys);
}

static void attend_in_splits(kina_call *call, attention *job) {
  const blocking *b = &job->blocking;
  const int64_t tasks = b->sizes.groups * b->strips * b->splits;
  bool has_keys[tasks];
  kina_parallel(call, attend_split, &(split_job){job, has_keys}, tasks);
  for (int64_t first = 0; first < tasks; first += b->splits) {
    const strip rows = strip_of_split(b, first);
    const progress state = progress_at(job, first, 0);
    for (int64_t task = first + 1; task < first + b->splits && has_keys[task]; task++)
      merge(state, progress_at(job, task, 0), rows_in(rows));
    finish(job, state, rows);
  }
}

static void attend_all(kina_call *call, attention *job) {
  const blocking *b = &job->blocking;
  if (b->splits > 1)
    attend_in_splits(call, job);
  else
    kina_parallel(call, attend_strips, job, b->sizes.groups * b->group_tasks);
}

void kina_attention(kina_call *call, char **slots, const attention_table *table,
                    region *visible_keys, region *scores) {
  if (table->sizes.groups * table->sizes.heads * table->sizes.queries == 0) return;
  attention job = {slots, table, visible_keys, scores, .weight_scale = 1};
  block_forward(&job.blocking, table->sizes, table->may_stream, call->threads);
  allocate_scratch(call, &job, FORWARD_PARTS);
  attend_all(call, &job);
  if (!job.has_overflowed) return;
  // The sum of huge values overflows where their mean does not. Weights that add up to less than 1
  // prevent that, but tiny values would lose digits to them, so they are only the second try.
  while (job.weight_scale * table->sizes.keys >= 1) job.weight_scale /= 2;
  attend_all(call, &job);
}
