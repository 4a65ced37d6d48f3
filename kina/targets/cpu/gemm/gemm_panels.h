// How one thread multiplies one block, if `bind` has packed B ahead of the call.
//
// B is then a row of panels, each of all k rows by `TILE_COLUMNS`, and last a narrower one of the
// columns that are left. Such a B is large and comes from memory. So the tiles take turns on one
// slab of one panel, and between them prefetch the next.
#pragma once

#include "gemm_computed.h"

enum { LEAST_PREFETCHING_ROWS = KINA_GEMM_LEAST_PREFETCHING_ROWS };

// Where the panel that starts at `column` has its row `k`.
static view stored_panel(const kina_product *product, int64_t batch, int64_t k, int64_t column) {
  const int64_t width = min(TILE_COLUMNS, product->n - column);
  element *first = (element *)product->b.data + batch_offset(product, &product->b, batch);
  return (view){first + column * product->k + k * width, width, 1};
}

static void multiply_panel(const block *work, const element *next, bool accumulate,
                           const workspace *space) {
  // The vectors of a ragged panel would pass its end.
  const view b = work->n % LANES ? pack_b(work->b, work->k, work->n, space).first : work->b;
  int64_t a_row_offsets[TILE_ROWS];
  tile operands = first_tile(work, work->a, b, accumulate, a_row_offsets);
  operands.c_line_offsets = space->c_line_offsets;
  const int64_t tiles = divide_up(work->m, TILE_ROWS);
  const int64_t pace = min(LINE_ELEMENTS, divide_up(TILE_COLUMNS, tiles));
  // A very short tile waits on its own sums, so all have about as many rows.
  const int64_t fewer = divide(work->m, tiles), longer_tiles = work->m - fewer * tiles;
  for (int64_t index = 0, row = 0, rows; index < tiles; index++, row += rows) {
    rows = fewer + (index < longer_tiles);
    operands.a = at(work->a, row, 0);
    operands.c = at(work->c, row, 0);
    operands.wanted = next + min(index * pace, TILE_COLUMNS - pace) * work->k;
    operands.wanted_stride = pace;
    if (work->n < TILE_COLUMNS)
      multiply_edge(&operands, rows, work->n, space);
    else if (work->a.column_stride == 1 && rows >= LEAST_PREFETCHING_ROWS)
      TYPED(kina_tile_of_panel)(&operands, rows);
    else if (work->a.row_stride == 1 && rows == TILE_ROWS)
      TYPED(kina_tile_along_columns)(&operands);
    else
      multiply_edge(&operands, rows, work->n, space);
  }
}

// `next` is the start of what this thread will probably read after this slab.
static void multiply_stored_panels(const kina_product *product, operand_block a, operand_block b,
                                   const block *slab, const element *next, bool accumulate,
                                   const workspace *space) {
  schedule_c_lines(slab, space->c_line_offsets);
  const int64_t height = a.matrix->evaluator ? STRIP_ROWS : slab->m;
  for (int64_t row = 0; row < slab->m; row += height) {
    block work = {.m = min(height, slab->m - row), .k = slab->k};
    work.a = chunk_of(operand_from(a, row, 0), work.m, work.k, space->a_chunk);
    for (int64_t column = 0; column < slab->n; column += TILE_COLUMNS) {
      work.n = min(TILE_COLUMNS, slab->n - column);
      work.b = stored_panel(product, b.batch, b.k, b.index + column);
      work.c = from(slab->c, row, column);
      const int64_t beside = b.index + column + work.n;
      const bool is_last = column + work.n == slab->n;
      multiply_panel(&work, is_last ? next : stored_panel(product, b.batch, b.k, beside).data,
                     accumulate, space);
    }
  }
}
