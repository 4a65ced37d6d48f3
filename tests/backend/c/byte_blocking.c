// Checks, without multiplying, the blocking of as many products of scaled bytes as the argument
// says.
#include "byte_blocking.h"

#include "blocking.h"

static void check_slab(const byte_blocking *plan, const kina_scaled_bytes *b, int64_t blocks) {
  const int64_t *room = plan->scratch_bytes, rows = plan->rows.size;
  const int64_t length = blocks * (b->format.nibble_distance ? BLOCK / 2 : BLOCK);
  CHECK(length >= VECTOR_BYTES);
  if (plan->has_few_rows) {
    CHECK(blocks * (int64_t)sizeof(row_block) <= room[ROW_BLOCKS]);
    CHECK(rows * divide_up(length, VECTOR_BYTES) * (int64_t)sizeof(dot_step) <= room[DOT_STEPS]);
    CHECK(DOT_COLUMNS * blocks * 2 <= room[DOT_SCALES]);
  } else {
    CHECK(round_up(rows, BYTE_TILE_ROWS) * blocks * (int64_t)sizeof(row_block) <= room[ROW_BLOCKS]);
    CHECK(blocks * (int64_t)sizeof(panel_block) <= room[PANEL_BLOCKS]);
  }
}

int main(int count, char **words) {
  for (int64_t left = count == 2 ? atol(words[1]) : 0; left > 0; left--) {
    const int64_t most = below(8) ? 5000 : 1 << 24, batch = size_up_to(100);
    const int64_t blocks = 3 + size_up_to(32000);
    const kina_product product = {size_up_to(most), size_up_to(most), blocks * BLOCK, below(2),
                                  &batch};
    const kina_scaled_bytes b = {.format.nibble_distance = below(2) << below(5)};
    const int threads = any_threads();
    snprintf(case_text, sizeof case_text, "m = %ld, k = %ld, n = %ld, %d threads", product.m,
             product.k, product.n, threads);

    const byte_blocking plan = choose_byte_blocking(&product, &b, threads);
    const byte_blocking alone = choose_byte_blocking(&product, &b, 1);
    CHECK(plan.has_few_rows == alone.has_few_rows && plan.slabs.count == alone.slabs.count);
    CHECK(covers(plan.rows, product.m) && covers(plan.columns, product.n));
    CHECK(plan.block_count == batch_count(&product) * plan.rows.count * plan.columns.count);
    CHECK(plan.blocks_per_task >= 1 && is_usual_scratch(plan.scratch_bytes, BYTE_SCRATCH_PARTS));
    CHECK(slab_start(&plan, &product, 0) == 0);
    CHECK(slab_start(&plan, &product, plan.slabs.count) == blocks);
    for (int64_t slab = 0; slab < plan.slabs.count; slab++)
      check_slab(&plan, &b,
                 slab_start(&plan, &product, slab + 1) - slab_start(&plan, &product, slab));
  }
}
