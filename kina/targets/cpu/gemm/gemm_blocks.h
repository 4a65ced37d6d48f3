// How one thread multiplies one block. Each element of the result is summed in an order that
// depends on the method and the slabs' depth, and never on the bounds of the block.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "gemm_kernels.h"
#include "product.h"

enum {
  // Packed B stays in the second-level cache, beside the slab that will replace it.
  PANELS_BYTES = 256 * 1024,
  // Deeper slabs make narrower blocks, which unequal threads share more evenly, but which read A
  // more often.
  MAX_TILE_DEPTH = 2048 / ELEMENT_BYTES,
  MAX_DOT_DEPTH = 4096,
  // By itself the processor has too few reads in flight, most of all while it widens them.
  DOT_PREFETCH_BYTES = 1024,
  // The rows of A that are prefetched or packed together.
  STRIP_ROWS = KINA_GEMM_STRIP_ROWS,
  // The fewest rows whose sums hide the latency of a multiply-add.
  BUSY_TILE_ROWS = 4,
  // Keeps panels out of each other's cache sets.
  PANEL_PADDING = LINE_ELEMENTS,
  // Lines that are a multiple of this apart fall in a sixteenth of a cache's sets, or fewer.
  CROWDED_BYTES = 1024,
  MAX_BLOCK_COLUMNS = 4096,
  LOOKAHEAD_ROWS = 3 * STRIP_ROWS,
  MAX_IN_PLACE_ROWS = 3 * TILE_ROWS,
  MAX_BLOCK_ROWS = 8 * STRIP_ROWS,
  SUMS_PITCH = KINA_GEMM_SUMS_PITCH / ELEMENT_BYTES,
};

typedef struct {
  element *data;
  int64_t row_stride, column_stride;
} view;

// A product, or part of one. A slab is a block that is cut short along k.
typedef struct {
  view a, b, c;
  int64_t m, n, k;
} block;

// The slab of B that is in a workspace's panels. Blocks that share it pack it once.
typedef struct {
  _Alignas(LINE_BYTES) const void *data;
  int64_t k, n;
  int64_t batch, column, start;  // where it is in an operand that has no address
} packed_slab;

// A thread's scratch. `gemm_blocking.h` gives each part its size.
enum {
  B_PANELS,
  A_PANELS,
  A_CHUNK,
  B_CHUNK,
  SUMS,
  EDGE_TILE,
  C_LINE_OFFSETS,
  PARTIALS,
  SCRATCH_PARTS
};

typedef struct {
  element *a_panels, *b_panels;
  element *a_chunk, *b_chunk;  // evaluated or gathered
  element *sums;               // that are stored nowhere else
  element *edge_tile;
  int64_t *c_line_offsets;
  packed_slab *held;
} workspace;

static inline bool is_same_slab(const packed_slab *a, const packed_slab *b) {
  return a->data == b->data && a->k == b->k && a->n == b->n && a->batch == b->batch &&
         a->column == b->column && a->start == b->start;
}

static inline element *at(view matrix, int64_t row, int64_t column) {
  return matrix.data + row * matrix.row_stride + column * matrix.column_stride;
}

static inline view from(view matrix, int64_t row, int64_t column) {
  return (view){at(matrix, row, column), matrix.row_stride, matrix.column_stride};
}

static inline view transposed(view matrix) {
  return (view){matrix.data, matrix.column_stride, matrix.row_stride};
}

static inline block slab_of(const block *whole, int64_t start, int64_t depth) {
  return (block){
      from(whole->a, 0, start),    from(whole->b, start, 0), whole->c, whole->m, whole->n,
      min(depth, whole->k - start)};
}

// Every `count`th step of k, starting from `first`. Slab after slab, each row of B then carries on
// from where the last slab's ended.
static inline block interleaved_slab(const block *whole, int64_t first, int64_t count) {
  block slab = slab_of(whole, first, divide_up(whole->k - first, count));
  slab.a.column_stride *= count;
  slab.b.row_stride *= count;
  return slab;
}

static inline void multiply_scalars(const block *work) {
  for (int64_t row = 0; row < work->m; row++)
    for (int64_t column = 0; column < work->n; column++) {
      element sum = 0;
      for (int64_t k = 0; k < work->k; k++) sum += *at(work->a, row, k) * *at(work->b, k, column);
      *at(work->c, row, column) = sum;
    }
}

// The columns of a group lie far apart, and the next group takes the neighbour of each. Memory
// then sees a few long streams, which it serves a third faster than many short ones.
static void run_dots(dots_kernel *kernel, const block *slab, const void *b, int64_t stored_bytes,
                     int64_t column_stride, bool accumulate) {
  const int64_t column_bytes = column_stride * stored_bytes;
  // Rows of A take turns on a group, so that B comes from memory once. If there are several turns,
  // each prefetches its share of the next group, so that memory is never idle.
  const int64_t turns = divide_up(slab->m, DOT_HEIGHT);
  const int64_t pace = divide_up(LANES * stored_bytes, turns), share = slab->k / LANES * pace;
  int64_t groups = divide_up(slab->n, DOT_GROUP), count = divide_up(slab->n, groups);
  for (int64_t first = 0; first < groups; first++) {
    if (first + (count - 1) * groups >= slab->n) count--;
    int64_t ahead = turns == 1 ? DOT_PREFETCH_BYTES : column_bytes;
    for (int64_t row = 0; row < slab->m; row += DOT_HEIGHT, ahead += share) {
      element sums[DOT_HEIGHT][DOT_GROUP];
      const int64_t height = min(DOT_HEIGHT, slab->m - row);
      kernel(at(slab->a, row, 0), (const char *)b + first * column_bytes, sums, slab->a.row_stride,
             height, groups * column_bytes, count, slab->k, ahead, pace);
      for (int64_t i = 0; i < height; i++) {
        element *c = at(slab->c, row + i, first);
        for (int64_t j = 0; j < count; j++, c += groups * slab->c.column_stride)
          *c = accumulate ? *c + sums[i][j] : sums[i][j];
      }
    }
  }
}

static void multiply_dots(const block *slab, bool accumulate, const workspace *space) {
  block dense = *slab;
  if (slab->a.column_stride != 1) {
    dense.a = (view){space->a_chunk, slab->k, 1};
    for (int64_t row = 0; row < slab->m; row++)
      for (int64_t k = 0; k < slab->k; k++) *at(dense.a, row, k) = *at(slab->a, row, k);
  }
  run_dots(TYPED(kina_dots), &dense, slab->b.data, ELEMENT_BYTES, slab->b.column_stride,
           accumulate);
}

// Memory that will be read soon, as contiguous rows. Each full tile prefetches one line from each
// of some rows while it computes. All at once, they would stall it.
typedef struct {
  const element *data;
  int64_t rows, width, stride;
  int64_t row, column;  // how far the tiles have got
} region;

static inline region region_of(view matrix, int64_t rows, int64_t columns) {
  if (matrix.column_stride == 1)
    return (region){matrix.data, rows, columns, matrix.row_stride, 0, 0};
  if (matrix.row_stride == 1)
    return (region){matrix.data, columns, rows, matrix.column_stride, 0, 0};
  return (region){0};
}

static inline region region_of_next_b(const block *slab, const block *next) {
  return next->b.data == slab->b.data ? (region){0} : region_of(next->b, next->k, next->n);
}

static inline bool assign_prefetch(region *soon, tile *operands) {
  if (soon->row >= soon->rows) return false;
  int64_t iterations = operands->depth / TILE_UNROLL;
  int64_t row = max(0, min(soon->row, soon->rows - iterations));
  operands->wanted = soon->data + row * soon->stride + min(soon->column, soon->width - 1);
  operands->wanted_stride = soon->stride;
  // Rows that start inside a line reach into one more.
  int64_t skew = (uintptr_t)soon->data % LINE_BYTES / ELEMENT_BYTES;
  soon->column += LINE_ELEMENTS;
  if (soon->column >= soon->width + skew) {
    soon->column = 0;
    soon->row += iterations;
  }
  return true;
}

// Operands as the tiles read them: `step` leads from one micro-panel to the next.
typedef struct {
  view first;
  int64_t step;
} panels;

static inline int64_t panel_step(int64_t depth, int64_t width) {
  return depth * width + PANEL_PADDING;
}

static inline panels empty_panels(int64_t k, const workspace *space) {
  return (panels){{space->b_panels, TILE_COLUMNS, 1}, panel_step(k, TILE_COLUMNS)};
}

static panels pack_b(view b, int64_t k, int64_t n, const workspace *space) {
  panels packed = empty_panels(k, space);
  packed_slab wanted = {.data = b.data, k, n};
  if (is_same_slab(space->held, &wanted)) return packed;
  *space->held = wanted;
  if (b.column_stride == 1)
    TYPED(kina_pack_panels)(b.data, b.row_stride, k, n, space->b_panels, packed.step);
  else if (b.row_stride == 1)
    TYPED(kina_pack_transposed)(b.data, b.column_stride, k, n, space->b_panels, packed.step);
  else
    for (int64_t row = 0; row < k; row++)
      for (int64_t column = 0; column < round_up(n, LANES); column++)
        at(packed.first, row, column % TILE_COLUMNS)[column / TILE_COLUMNS * packed.step] =
            column < n ? *at(b, row, column) : 0;
  return packed;
}

static inline bool is_crowded(view a) {
  return a.row_stride == 1 && a.column_stride * ELEMENT_BYTES % CROWDED_BYTES == 0;
}

// A is read in place, unless its columns would crowd into a few cache sets. A chunk's never do.
static panels micro_panels_of(const block *strip, const workspace *space) {
  view a = strip->a;
  if (!is_crowded(a) || strip->n <= TILE_COLUMNS) return (panels){a, TILE_ROWS * a.row_stride};
  panels packed = {{space->a_panels, 1, MICRO_PANEL_PITCH},
                   panel_step(strip->k, MICRO_PANEL_PITCH)};
  TYPED(kina_pack_a)(a.data, a.column_stride, strip->k, strip->m, space->a_panels, packed.step);
  return packed;
}

static inline tile first_tile(const block *work, view a, view b, bool accumulate,
                              int64_t a_row_offsets[TILE_ROWS]) {
  for (int row = 0; row < TILE_ROWS; row++) a_row_offsets[row] = row * a.row_stride;
  return (tile){.a = a.data,
                .b = b.data,
                .c = work->c.data,
                .wanted = b.data,
                .a_row_offsets = a_row_offsets,
                .a_column_stride = a.column_stride,
                .b_row_stride = b.row_stride,
                .c_row_stride = work->c.row_stride,
                .wanted_stride = 0,
                .depth = work->k,
                .accumulate = accumulate};
}

// Kernels write whole vectors, so a tile that ends inside one goes through a buffer.
static inline void multiply_edge(tile *operands, int64_t rows, int64_t columns,
                                 const workspace *space) {
  int64_t vectors = divide_up(columns, LANES);
  if (columns % LANES == 0) return TYPED(kina_tile)(operands, rows, vectors);
  tile buffered = *operands;
  buffered.c = space->edge_tile;
  buffered.c_row_stride = TILE_COLUMNS;
  buffered.accumulate = false;
  TYPED(kina_tile)(&buffered, rows, vectors);
  TYPED(kina_write_rows)(buffered.c, TILE_COLUMNS, operands->c, operands->c_row_stride, rows,
                         columns, operands->accumulate);
}

static void multiply_strip(const block *strip, panels b, bool accumulate, region *next_a,
                           region *next_b, const workspace *space) {
  panels a = micro_panels_of(strip, space);
  int64_t a_row_offsets[TILE_ROWS];
  tile operands = first_tile(strip, a.first, b.first, accumulate, a_row_offsets);
  operands.c_line_offsets = space->c_line_offsets;
  void (*multiply_full)(const tile *) = a.first.column_stride == 1 ? TYPED(kina_tile_along_rows)
                                        : a.first.row_stride == 1  ? TYPED(kina_tile_along_columns)
                                                                   : NULL;
  bool is_packed = a.first.data != strip->a.data;
  for (int64_t row = 0, rows; row < strip->m; row += rows) {
    int64_t left = strip->m - row, columns = strip->n;
    // A very short tile waits on its own sums, so the tile before it gives it some rows.
    bool shares = !is_packed && left > TILE_ROWS && left <= 2 * BUSY_TILE_ROWS;
    rows = shares ? BUSY_TILE_ROWS : min(TILE_ROWS, left);
    operands.a = is_packed ? a.first.data + row / TILE_ROWS * a.step : at(a.first, row, 0);
    operands.b = b.first.data;
    operands.c = at(strip->c, row, 0);
    for (; columns > 0; columns -= TILE_COLUMNS, operands.b += b.step, operands.c += TILE_COLUMNS) {
      operands.wanted = operands.b;
      operands.wanted_stride = 0;
      if (multiply_full && rows == TILE_ROWS && columns >= TILE_COLUMNS) {
        if (!assign_prefetch(next_a, &operands)) assign_prefetch(next_b, &operands);
        multiply_full(&operands);
      } else {
        multiply_edge(&operands, rows, min(columns, TILE_COLUMNS), space);
      }
    }
  }
}

// Spreads the lines of a tile of C evenly over the iterations of its loop.
static void schedule_c_lines(const block *slab, int64_t *offsets) {
  enum { ROW_LINES = (TILE_COLUMNS + LINE_ELEMENTS - 1) / LINE_ELEMENTS, FRACTION_BITS = 16 };
  int64_t iterations = slab->k / TILE_UNROLL;
  int64_t pace = divide((TILE_ROWS * ROW_LINES) << FRACTION_BITS, max(iterations, 1));
  for (int64_t iteration = 0; iteration < iterations; iteration++) {
    uint64_t line = iteration * pace >> FRACTION_BITS;
    // Rows may start inside a line. The tile before has then fetched that one.
    int64_t column = min((line % ROW_LINES + 1) * LINE_ELEMENTS, TILE_COLUMNS) - 1;
    offsets[iteration] = line / ROW_LINES * slab->c.row_stride + column;
  }
}

// `next` is the slab that this thread will probably take next, and is empty if there is none.
static void multiply_packed(const block *slab, const block *next, bool accumulate,
                            const workspace *space) {
  panels b = pack_b(slab->b, slab->k, slab->n, space);
  if (slab->m >= TILE_ROWS && slab->n >= TILE_COLUMNS)
    schedule_c_lines(slab, space->c_line_offsets);
  region next_b = region_of_next_b(slab, next), nothing = {0};
  for (int64_t row = 0; row < slab->m; row += STRIP_ROWS) {
    block strip = {from(slab->a, row, 0),          slab->b, from(slab->c, row, 0),
                   min(STRIP_ROWS, slab->m - row), slab->n, slab->k};
    int64_t left = slab->m - row - strip.m;
    region next_a = {0};
    // The hardware follows the rows of A by itself, but not its columns.
    if (slab->a.column_stride != 1)
      next_a = left > 0 ? region_of(from(strip.a, strip.m, 0), min(STRIP_ROWS, left), slab->k)
                        : region_of(next->a, min(STRIP_ROWS, next->m), next->k);
    // Fetched much earlier, B would only push other things out of the cache.
    bool b_is_due = left < LOOKAHEAD_ROWS;
    multiply_strip(&strip, b, accumulate, &next_a, b_is_due ? &next_b : &nothing, space);
  }
}

// Reads B in place, but for a ragged last panel, whose vectors would pass the end of its rows.
static void multiply_in_place(const block *slab, bool accumulate, const workspace *space) {
  int64_t a_row_offsets[TILE_ROWS];
  tile operands = first_tile(slab, slab->a, slab->b, accumulate, a_row_offsets);
  int64_t whole = slab->n - slab->n % TILE_COLUMNS;
  // Rows of tiles take turns on a panel of B, while it is in the first-level cache.
  int64_t stretch = slab->m <= TILE_ROWS ? whole : TILE_COLUMNS;
  for (int64_t column = 0, columns; column < slab->n; column += columns) {
    columns = column < whole ? min(stretch, whole - column) : slab->n - whole;
    view b = from(slab->b, 0, column);
    if (columns % LANES != 0) b = pack_b(b, slab->k, columns, space).first;
    operands.b = b.data;
    operands.b_row_stride = b.row_stride;
    for (int64_t row = 0; row < slab->m; row += TILE_ROWS) {
      int64_t rows = min(TILE_ROWS, slab->m - row);
      operands.a = at(slab->a, row, 0);
      operands.c = at(slab->c, row, column);
      if (column < whole)
        TYPED(kina_tiles_across)(&operands, rows, columns);
      else
        multiply_edge(&operands, rows, columns, space);
    }
  }
}
