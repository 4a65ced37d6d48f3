// The gradient of attention. A tile's weights are worked out again from the saved peak and total.
#include "attention.h"

// The gradients are F32, but that of an input is F64 if it is a long sum.
typedef struct {
  attention job;
  const gradient_table *table;
  int64_t pass;
} gradient_job;

// Each row's weighted mean of the cotangents of its weights, which is `cotangent . result`.
static vector means_of(block results, block cotangents, int64_t rows) {
  vector each[LANES];
  for (int64_t i = 0; i < LANES; i++) {
    vector sum = splat(0);
    for (int64_t j = 0; j < (i < rows ? results.pitch : 0); j += LANES)
      sum += AT(row_of(results, i) + j) * AT(row_of(cotangents, i) + j);
    each[i] = sum;
  }
  return reduce_each(SUM, each);
}

// Turns scores into weights, and the cotangents of the weights into those of the scores.
static void undo_softmax(const attention *job, const block *scratch, strip s, int64_t count) {
  float peaks[job->blocking.strip_rows], totals[job->blocking.strip_rows];
  for (int64_t head = 0, row = 0; head < s.heads; head++) {
    const matrix peak = rows_of(job, &job->table->peak, s, head);
    const matrix total = rows_of(job, &job->table->total, s, head);
    for (int64_t query = 0; query < s.queries; query++, row++) {
      peaks[row] = *first_in_row(peak, query), totals[row] = *first_in_row(total, query);
      fill_padding(row_of(scratch[WEIGHTS], row), count, -INFINITY);
    }
  }
  for (int64_t first = 0; first < rows_in(s); first += LANES) {
    const int64_t present = min(LANES, rows_in(s) - first);
    const block tile = from_row(scratch[WEIGHTS], first);
    const vector means = means_of(from_row(scratch[RESULTS], first),
                                  from_row(scratch[COTANGENTS], first), present);
    vector unused[LANES];
    kina_exponentiate_f32(unused, tile.data, peaks + first, tile.pitch, present, count);
    for (int64_t i = 0; i < present; i++) {
      float *weights = row_of(tile, i), *cotangents = row_of(scratch[SCORE_COTANGENTS], first + i);
      const float share = 1 / totals[first + i], mean = means[i];
      for (int64_t j = 0; j < count; j += LANES) {
        const vector weight = AT(weights + j) *= share;
        AT(cotangents + j) = weight * (AT(cotangents + j) - mean);
      }
    }
  }
}

// The scratch holds a block that starts at `first_key`.
static void differentiate_tile(const gradient_job *all, const block *scratch, strip s, block dq,
                               int64_t first_key, span keys) {
  const attention *job = &all->job;
  const int64_t rows = rows_in(s), count = keys.stop - keys.start, skipped = keys.start - first_key;
  const int64_t key_width = job->table->sizes.key_width;
  const int64_t value_width = job->table->sizes.value_width;
  const block q = scratch[QUERIES], cotangent = scratch[COTANGENTS];
  const block products = scratch[SCORES], weights = scratch[WEIGHTS];
  const block back = scratch[SCORE_COTANGENTS];
  const block dk = from_row(scratch[DK], skipped), dv = from_row(scratch[DV], skipped);
  load_strip(job, q, &job->table->q, s, key_width);
  load_strip(job, scratch[RESULTS], &job->table->result, s, value_width);
  load_strip(job, cotangent, &all->table->cotangent, s, value_width);
  multiply_packed(products, q, scratch[PACKED_KEYS], skipped, rows, key_width, count);
  multiply_packed(back, cotangent, scratch[PACKED_VALUES], skipped, rows, value_width, count);
  apply_region(job, job->scores, products, weights, s, keys);
  undo_softmax(job, scratch, s, count);
  apply_region(job, job->pullback, products, back, s, keys);
  add_product(dv, TRANSPOSED, weights, cotangent, count, rows, value_width);
  add_product(dk, TRANSPOSED, back, q, count, rows, key_width);
  if (!holds_dq(&job->blocking)) load_strip(job, dq, &all->table->dq, s, key_width);
  add_product(dq, AS_IS, back, from_row(scratch[KEYS], skipped), rows, count, key_width);
  if (!holds_dq(&job->blocking)) store_strip(job, &all->table->dq, dq, s, key_width);
}

static void clear_matrix(matrix m, int64_t rows, int64_t columns) {
  const int64_t size = m.dtype == DTYPE_F64 ? sizeof(double) : sizeof(float);
  if (m.column_stride == size && m.row_stride == columns * size) columns *= rows, rows = 1;
  const int64_t adjacent = m.column_stride == size ? columns : 1;
  for (int64_t row = 0; row < rows; row++, m.data += m.row_stride)
    for (int64_t i = 0; i < columns; i += adjacent)
      memset(m.data + i * m.column_stride, 0, adjacent * size);
}

static void add_rows(matrix to, block from, int64_t rows, int64_t width) {
  for (int64_t row = 0; row < rows; row++, to.data += to.row_stride)
    for (int64_t i = 0; i < width; i++)
      *(float *)(to.data + i * to.column_stride) += row_of(from, row)[i];
}

// An input's gradient that is summed over the queries goes with the keys, and any other with them.
static bool follows_keys(matrix gradient) { return !gradient.row_stride && gradient.column_stride; }

static void clear_strip(const gradient_job *all, strip s) {
  const attention_table *table = all->job.table;
  for (int64_t head = 0; head < s.heads; head++) {
    clear_matrix(rows_of(&all->job, &all->table->dq, s, head), s.queries, table->sizes.key_width);
    for (int64_t i = table->inputs; i < table->beside_scores.count; i++) {
      const matrix gradient = rows_of(&all->job, &ITEMS(table->beside_scores)[i], s, head);
      if (!follows_keys(gradient))
        clear_matrix(gradient, s.queries, gradient.column_stride ? table->sizes.keys : 1);
    }
  }
}

static void clear_keys(const attention *job, int64_t first_head, span keys) {
  const attention_table *table = job->table;
  for (int64_t i = table->inputs; i < table->beside_scores.count; i++)
    for (int64_t head = first_head; head < first_head + table->sizes.heads; head++) {
      const matrix gradient = matrix_at(job, &ITEMS(table->beside_scores)[i], head, 0, keys.start);
      if (follows_keys(gradient)) clear_matrix(gradient, 1, keys.stop - keys.start);
    }
}

static void load_block(const attention *job, const block *scratch, int64_t head, span keys) {
  const attention_table *table = job->table;
  const int64_t count = keys.stop - keys.start, key_width = table->sizes.key_width;
  load_rows(scratch[KEYS], matrix_at(job, &table->k, head, keys.start, 0), count, key_width);
  pack_transposed(scratch[PACKED_KEYS], scratch[KEYS], count, key_width);
  load_transposed(scratch[PACKED_VALUES], scratch[VALUES],
                  matrix_at(job, &table->v, head, keys.start, 0), count, table->sizes.value_width);
}

// What one task works on.
typedef struct {
  int64_t group, split;
  block scratch[GRADIENT_PARTS];
} task_state;

// Takes a block of keys through one run of the strips. `dq` moves past those that the task has.
static void differentiate_run(const gradient_job *all, const task_state *task, span keys,
                              span strips, block *dq) {
  const blocking *b = &all->job.blocking;
  clear_rows(task->scratch[DK], keys.stop - keys.start);
  clear_rows(task->scratch[DV], keys.stop - keys.start);
  for (int64_t index = strips.start; index < strips.stop; index++) {
    if (!has_strip(b, task->split, all->pass, index)) continue;
    const strip s = strip_at(b, task->group, index);
    const span seen = keys_of(&all->job, s, keys);
    if (!is_empty(seen)) differentiate_tile(all, task->scratch, s, *dq, keys.start, seen);
    if (holds_dq(b)) *dq = from_row(*dq, b->strip_rows);
  }
}

static void differentiate_block(const gradient_job *all, const task_state *task, span keys) {
  const attention *job = &all->job;
  const blocking *b = &job->blocking;
  const int64_t head = task->group * b->sizes.heads, count = keys.stop - keys.start;
  const matrix dk = matrix_at(job, &all->table->dk, head, keys.start, 0);
  const matrix dv = matrix_at(job, &all->table->dv, head, keys.start, 0);
  if (all->pass == 0) clear_keys(job, head, keys);
  load_block(job, task->scratch, head, keys);
  block dq = task->scratch[DQ];
  for (int64_t first = 0; first < b->strips; first += b->run_strips) {
    differentiate_run(all, task, keys, (span){first, min(first + b->run_strips, b->strips)}, &dq);
    __auto_type write = all->pass == 0 && first == 0 ? store_rows : add_rows;
    write(dk, task->scratch[DK], count, b->sizes.key_width);
    write(dv, task->scratch[DV], count, b->sizes.value_width);
  }
}

static void add_held_dq(const gradient_job *all, const task_state *task) {
  const blocking *b = &all->job.blocking;
  block dq = task->scratch[DQ];
  for (int64_t index = 0; index < b->strips; index++) {
    if (!has_strip(b, task->split, all->pass, index)) continue;
    const strip s = strip_at(b, task->group, index);
    for (int64_t head = 0; head < s.heads; head++)
      add_rows(rows_of(&all->job, &all->table->dq, s, head), from_row(dq, head * s.queries),
               s.queries, b->sizes.key_width);
    dq = from_row(dq, b->strip_rows);
  }
}

static void differentiate_split(void *context, int64_t number, int thread) {
  const gradient_job *all = context;
  const blocking *b = &all->job.blocking;
  task_state task = {number / b->splits, number % b->splits};
  for (int part = 0; part < GRADIENT_PARTS; part++)
    task.scratch[part] = scratch_of(&all->job, part, thread);
  for (int64_t index = 0; all->pass == 0 && index < b->strips; index++)
    if (has_strip(b, task.split, 0, index)) clear_strip(all, strip_at(b, task.group, index));
  const int64_t run = b->run_blocks * b->splits;
  for (int64_t first = task.split; first < b->blocks; first += run) {
    if (holds_dq(b)) clear_rows(task.scratch[DQ], b->scratch[DQ].rows);
    for (int64_t index = first; index < min(first + run, b->blocks); index += b->splits)
      differentiate_block(all, &task, keys_of_block(b, index));
    if (holds_dq(b)) add_held_dq(all, &task);
  }
}

// Without a score, every gradient that has any elements is a sum of no terms.
static void clear_gradients(const gradient_job *all) {
  const attention *job = &all->job;
  const attention_table *table = job->table;
  const attention_sizes sizes = table->sizes;
  for (int64_t head = 0; head < sizes.groups * sizes.heads; head++) {
    clear_matrix(matrix_at(job, &all->table->dq, head, 0, 0), sizes.queries, sizes.key_width);
    clear_matrix(matrix_at(job, &all->table->dk, head, 0, 0), sizes.keys, sizes.key_width);
    clear_matrix(matrix_at(job, &all->table->dv, head, 0, 0), sizes.keys, sizes.value_width);
    for (int64_t i = table->inputs; i < table->beside_scores.count; i++) {
      const matrix m = matrix_at(job, &ITEMS(table->beside_scores)[i], head, 0, 0);
      clear_matrix(m, m.row_stride ? sizes.queries : 1, m.column_stride ? sizes.keys : 1);
    }
  }
}

void kina_attention_gradient(kina_call *call, char **slots, const gradient_table *table,
                             region *visible_keys, region *scores, region *pullback) {
  gradient_job all = {{slots, &table->forward, visible_keys, scores, pullback}, table};
  blocking *b = &all.job.blocking;
  const attention_sizes sizes = table->forward.sizes;
  if (sizes.groups * sizes.heads * sizes.queries * sizes.keys == 0) return clear_gradients(&all);
  block_gradient(b, sizes);
  allocate_scratch(call, &all.job, GRADIENT_PARTS);
  for (all.pass = 0; all.pass < b->splits; all.pass++)
    kina_parallel(call, differentiate_split, &all, b->sizes.groups * b->splits);
}
