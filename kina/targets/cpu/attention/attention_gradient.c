// The gradient of attention. A tile's weights are worked out again from the saved peak and total.
//
// A tile adds to the gradients of its queries and of its keys, so no two threads may share either.
// Where there are few groups, the strips and the blocks of each are dealt into `parts` hands. In
// round `r`, hand `i` of the blocks meets hand `i + r` of the strips.
#include "attention.h"

// The gradients are F32. After them come the inputs, and then the gradients of some of those.
enum { COTANGENT = FORWARD_OPERANDS, DQ, DK, DV, GRADIENT_OPERANDS };

typedef struct {
  const attention *job;
  int64_t round;
} meeting;

typedef struct {
  block keys, values, transposed_keys, transposed_values, dk, dv;  // of a block
  block q, result, cotangent, dq;                                  // of a strip
  block products, weights, cotangents;                             // tiles
  int64_t first_key;
} workspace;

static workspace allocate_workspace(const attention *job, int thread) {
  const attention_table *table = job->table;
  const int64_t keys = table->block_keys, rows = table->strip_rows, d = table->d, e = table->e;
  allocator scratch = allocator_of(job, thread);
  return (workspace){
      .keys = allocate(&scratch, keys, d),
      .values = allocate(&scratch, keys, e),
      .transposed_keys = allocate(&scratch, round_up(d, LANES), table->tile_pitch),
      .transposed_values = allocate(&scratch, round_up(e, LANES), table->tile_pitch),
      .dk = allocate(&scratch, keys, d),
      .dv = allocate(&scratch, keys, e),
      .q = allocate(&scratch, rows, d),
      .result = allocate(&scratch, rows, e),
      .cotangent = allocate(&scratch, rows, e),
      .dq = allocate(&scratch, rows, d),
      .products = allocate(&scratch, rows, table->tile_pitch),
      .weights = allocate(&scratch, rows, table->tile_pitch),
      .cotangents = allocate(&scratch, rows, table->tile_pitch),
  };
}

// Each row's weighted mean of the cotangents of its weights, which is `cotangent . result`.
static void find_means(float *means, const workspace *w, int64_t rows) {
  for (int64_t first = 0; first < rows; first += LANES) {
    vector each[LANES];
    for (int64_t i = 0; i < LANES; i++) {
      vector sum = splat(0);
      for (int64_t j = 0; j < (first + i < rows ? w->result.pitch : 0); j += LANES)
        sum = multiply_add(AT(row_of(w->result, first + i) + j),
                           AT(row_of(w->cotangent, first + i) + j), sum);
      each[i] = sum;
    }
    AT(means + first) = reduce_each(SUM, each);
  }
}

// Turns scores into weights, and the cotangents of the weights into those of the scores.
static void undo_softmax(const attention *job, const workspace *w, strip s, int64_t count) {
  float means[job->table->strip_rows];
  find_means(means, w, rows_in(s));
  for (int64_t head = 0, row = 0; head < s.heads; head++) {
    const matrix peaks = statistic(job, PEAK, s, head), totals = statistic(job, TOTAL, s, head);
    for (int64_t query = 0; query < s.queries; query++, row++) {
      const vector peak = splat(*(float *)(peaks.data + query * peaks.row_stride));
      const vector share = splat(1 / *(float *)(totals.data + query * totals.row_stride));
      const vector mean = splat(means[row]);
      float *weights = row_of(w->weights, row), *cotangents = row_of(w->cotangents, row);
      fill_padding(weights, count, -INFINITY);
      for (int64_t j = 0; j < count; j += LANES) {
        const vector weight = AT(weights + j) = exponential(AT(weights + j) - peak) * share;
        AT(cotangents + j) = weight * (AT(cotangents + j) - mean);
      }
      // The products reach the masked keys in these lanes, but the pullback does not.
      fill_padding(cotangents, count, 0);
    }
  }
}

static void differentiate_tile(const attention *job, const workspace *w, strip s, span keys) {
  const int64_t rows = rows_in(s), count = keys.stop - keys.start;
  const int64_t skipped = keys.start - w->first_key, d = job->table->d, e = job->table->e;
  load_strip(job, w->q, Q, s, d);
  load_strip(job, w->result, RESULT, s, e);
  load_strip(job, w->cotangent, COTANGENT, s, e);
  load_strip(job, w->dq, DQ, s, d);
  const block k = from_column(w->transposed_keys, skipped);
  const block v = from_column(w->transposed_values, skipped);
  multiply(OVERWRITE, w->products, w->q, k, rows, d, count);
  multiply(OVERWRITE, w->cotangents, w->cotangent, v, rows, e, count);
  apply_region(job, job->scores, w->products, w->weights, s, keys);
  undo_softmax(job, w, s, count);
  apply_region(job, job->pullback, w->products, w->cotangents, s, keys);
  multiply(ADD_TRANSPOSED, from_row(w->dv, skipped), w->weights, w->cotangent, count, rows, e);
  multiply(ADD_TRANSPOSED, from_row(w->dk, skipped), w->cotangents, w->q, count, rows, d);
  multiply(ADD, w->dq, w->cotangents, from_row(w->keys, skipped), rows, count, d);
  store_strip(job, DQ, w->dq, s, d);
}

static void clear_matrix(matrix m, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; row++, m.data += m.row_stride) {
    if (m.column_stride == sizeof(float))
      memset(m.data, 0, columns * sizeof(float));
    else
      for (int64_t i = 0; i < columns; i++) *(float *)(m.data + i * m.column_stride) = 0;
  }
}

// An input's gradient that is summed over the queries goes with the keys, and any other with them.
static int follows_keys(matrix gradient) { return !gradient.row_stride && gradient.column_stride; }

static void clear_strip(const attention *job, strip s) {
  const attention_table *table = job->table;
  for (int64_t head = s.head; head < s.head + s.heads; head++) {
    clear_matrix(matrix_at(job, DQ, head, s.query, 0), s.queries, table->d);
    for (int64_t i = GRADIENT_OPERANDS + table->inputs; i < table->operands; i++) {
      const matrix gradient = matrix_at(job, i, head, s.query, 0);
      if (!follows_keys(gradient))
        clear_matrix(gradient, s.queries, gradient.column_stride ? table->n : 1);
    }
  }
}

static void clear_keys(const attention *job, int64_t group, span keys) {
  const attention_table *table = job->table;
  for (int64_t i = GRADIENT_OPERANDS + table->inputs; i < table->operands; i++)
    for (int64_t head = 0; head < table->heads; head++) {
      const matrix gradient = matrix_at(job, i, group * table->heads + head, 0, keys.start);
      if (follows_keys(gradient)) clear_matrix(gradient, 1, keys.stop - keys.start);
    }
}

static int is_in_hand(const attention_table *table, strip s, int64_t hand) {
  return s.query / table->strip_queries % table->parts == hand;
}

static void differentiate_block(const meeting *now, workspace *w, int64_t group, int64_t hand) {
  const attention *job = now->job;
  const attention_table *table = job->table;
  const int64_t head = group * table->heads, first = w->first_key, d = table->d, e = table->e;
  const int64_t count = smaller(table->block_keys, table->n - first);
  const span keys = {first, first + count};
  const matrix dk = matrix_at(job, DK, head, first, 0), dv = matrix_at(job, DV, head, first, 0);
  clear_rows(w->dk, round_up(count, TILE_ROWS));
  clear_rows(w->dv, round_up(count, TILE_ROWS));
  if (now->round == 0) {
    clear_keys(job, group, keys);
  } else {
    load_rows(w->dk, dk, count, d);
    load_rows(w->dv, dv, count, e);
  }
  load_transposed(w->transposed_keys, w->keys, matrix_at(job, K, head, first, 0), count, d);
  load_transposed(w->transposed_values, w->values, matrix_at(job, V, head, first, 0), count, e);
  for (int64_t i = 0, strips = strips_in_group(table); i < strips; i++) {
    const strip s = strip_at(table, group, i);
    if (!is_in_hand(table, s, hand)) continue;
    const span seen = keys_of(job, s, keys);
    if (!is_empty(seen)) differentiate_tile(job, w, s, seen);
  }
  store_rows(dk, w->dk, count, d);
  store_rows(dv, w->dv, count, e);
}

static void differentiate_hands(void *context, int64_t task, int thread) {
  const meeting *now = context;
  const attention_table *table = now->job->table;
  const int64_t parts = table->parts, group = task / parts, hand = (task + now->round) % parts;
  for (int64_t i = 0; now->round == 0 && i < strips_in_group(table); i++) {
    const strip s = strip_at(table, group, i);
    if (is_in_hand(table, s, hand)) clear_strip(now->job, s);
  }
  workspace w = allocate_workspace(now->job, thread);
  for (int64_t index = task % parts; index * table->block_keys < table->n; index += parts) {
    w.first_key = index * table->block_keys;
    differentiate_block(now, &w, group, hand);
  }
}

void kina_attention_gradient(const kina_call *call, char **slots, const attention_table *table,
                             region *visible_keys, region *scores, region *pullback) {
  const attention job = {call, slots, table, GRADIENT_OPERANDS, visible_keys, scores, pullback};
  for (meeting now = {&job, 0}; now.round < table->parts; now.round++)
    kina_parallel(call, differentiate_hands, &now, table->groups * table->parts);
}
