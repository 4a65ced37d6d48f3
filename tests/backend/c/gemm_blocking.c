// Checks, without multiplying, the blocking of as many random products as the argument says.
#include "gemm_blocking.h"

#include "blocking.h"

enum { MOST_LISTED_BLOCKS = 40 };

// Dense either way, padded, spread or broadcast.
static kina_matrix any_matrix(int64_t rows, int64_t columns) {
  const int64_t step = below(4) ? 1 : below(4), padding = below(4) ? 0 : below(3);
  const kina_matrix by_rows = {.row_stride = columns * step + padding, .column_stride = step};
  const kina_matrix by_columns = {.row_stride = step, .column_stride = rows * step + padding};
  return below(2) ? by_rows : by_columns;
}

static const kina_evaluator *any_evaluator(bool is_a) {
  static const kina_evaluator along_k = {.is_along_k = true, .pitch = LONG_PITCH};
  static const kina_evaluator across_a = {.pitch = STRIP_PITCH}, across_b = {.pitch = LONG_PITCH};
  if (below(4)) return NULL;
  return below(2) ? &along_k : is_a ? &across_a : &across_b;
}

// The most that the functions of one block write to each part, by the shapes that they give it.
static void check_scratch(const blocking *plan) {
  const kina_evaluator *a = plan->product->a.evaluator, *b = plan->product->b.evaluator;
  const int64_t m = plan->rows.size, n = plan->columns.size, depth = plan->slab_depth;
  int64_t room[SCRATCH_PARTS];
  for (int part = 0; part < SCRATCH_PARTS; part++)
    room[part] = plan->scratch_bytes[part] / ELEMENT_BYTES;
  CHECK(is_usual_scratch(plan->scratch_bytes, SCRATCH_PARTS));
  if (plan->method == PACKED || plan->method == PANELS) {
    const bool packs = plan->method == PACKED;
    const int64_t panels = packs ? divide_up(n, TILE_COLUMNS) : 1, strip = min(m, STRIP_ROWS);
    CHECK(packs || plan->columns.count == 1 || n % TILE_COLUMNS == 0);
    CHECK((panels - 1) * panel_step(depth, TILE_COLUMNS) + depth * TILE_COLUMNS <= room[B_PANELS]);
    CHECK(panels * TILE_COLUMNS * depth * ELEMENT_BYTES <= PANELS_BYTES);
    if (packs && !a && is_crowded(plan->whole.a))
      CHECK(divide_up(strip, TILE_ROWS) * panel_step(depth, MICRO_PANEL_PITCH) <= room[A_PANELS]);
    if (a) CHECK(depth * STEPS_PER_ELEMENT <= CHUNK_LENGTH);
    if (a) CHECK((a->is_along_k ? strip : depth * STEPS_PER_ELEMENT) * a->pitch <= room[A_CHUNK]);
    CHECK(depth / TILE_UNROLL * (int64_t)sizeof(int64_t) <= plan->scratch_bytes[C_LINE_OFFSETS]);
  } else if (plan->method != SCALARS) {
    const bool gathers =
        plan->is_computed || (plan->method == DOTS && plan->whole.a.column_stride != 1);
    CHECK(plan->rows.count == 1 || plan->whole.m <= MAX_IN_PLACE_ROWS);
    if (gathers) CHECK(m * depth <= room[A_CHUNK]);
    if (a) CHECK(m * a->pitch <= room[A_CHUNK] && CHUNK_LINES * a->pitch <= room[B_CHUNK]);
    if (plan->method != DOTS) CHECK(depth * TILE_COLUMNS <= room[B_PANELS]);
    if (plan->method == IN_PLACE && plan->is_computed)
      CHECK(m * round_up(n, LANES) + LANES <= room[SUMS]);
  }
  if (b) CHECK(CHUNK_LINES * b->pitch <= room[B_CHUNK]);
  if (!keeps_sums(plan)) CHECK(n <= SUMS_PITCH && m * SUMS_PITCH <= room[SUMS]);
  if (plan->parts.count > 1)
    CHECK(plan->parts.count * plan->whole.m * plan->whole.n + LANES <= room[PARTIALS]);
}

// Each block starts where the one before it ends, and the last ends where the batch does.
static void check_cover(const blocking *plan) {
  const block *whole = &plan->whole;
  CHECK(covers(plan->rows, whole->m) && covers(plan->columns, whole->n));
  CHECK(covers(plan->parts, whole->k) && plan->slab_depth >= 1 && plan->blocks_per_task >= 1);
  CHECK(plan->parts.count == 1 || plan->batch == 1);
  const block_position first = position_of(plan, 0);
  CHECK(!first.batch && !first.start && !first.row && !first.column);
  const int64_t count = plan->block_count, listed = min(count, MOST_LISTED_BLOCKS);
  for (int64_t turn = 0; turn < listed; turn++) {
    const int64_t index = turn == 0 ? count - 1 : count == listed ? turn - 1 : below(count);
    block_position end = position_of(plan, index);
    if ((end.column += plan->columns.size) >= whole->n) end.column = 0, end.row += plan->rows.size;
    if (end.row >= whole->m) end.row = 0, end.start += plan->parts.size;
    if (end.start >= whole->k) end.start = 0, end.batch++;
    const block_position next =
        index + 1 < count ? position_of(plan, index + 1) : (block_position){.batch = plan->batch};
    CHECK(next.batch == end.batch && next.start == end.start && next.row == end.row &&
          next.column == end.column);
  }
}

int main(int count, char **words) {
  int64_t uses[PACKED + 1] = {0};
  for (int64_t left = count == 2 ? atol(words[1]) : 0; left > 0; left--) {
    const int64_t most = below(8) ? 5000 : 1 << 24, batch = size_up_to(100);
    kina_product product = {size_up_to(most), size_up_to(most), size_up_to(most), below(2), &batch};
    product.a = any_matrix(product.m, product.k);
    product.b = any_matrix(product.k, product.n);
    product.c = (kina_matrix){.row_stride = product.n + below(2), .column_stride = 1};
    product.a.evaluator = any_evaluator(true);
    product.b.evaluator = any_evaluator(false);
    if (!IS_PAIRED && product.n > 1 && !below(8))
      product.b = (kina_matrix){.storage = STORAGE_PANELS};
    if (!below(8)) product.c.storage = STORAGE_NOTHING;
    const int threads = any_threads();
    snprintf(case_text, sizeof case_text, "m = %ld, k = %ld, n = %ld, %d threads", product.m,
             product.k, product.n, threads);

    blocking plan, alone;
    choose_blocking(&plan, &product, threads);
    choose_blocking(&alone, &product, 1);
    CHECK(plan.method == alone.method && plan.swapped == alone.swapped);
    CHECK(plan.parts.size == alone.parts.size && plan.slab_depth == alone.slab_depth);
    check_scratch(&plan);
    check_cover(&plan);
    uses[plan.method]++;
  }
  snprintf(case_text, sizeof case_text, "these cases");
  for (method each = IS_PAIRED ? PACKED : 0; each <= PACKED; each++) CHECK(uses[each] > 0);
}
