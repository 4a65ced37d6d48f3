// The kernels that `kina.targets.cpu.gemm` generates, for the element type `KINA_GEMM_ELEMENT`.
// Strides count elements. In `bf16` and `i16`, an element of A or B holds two steps of k.
#pragma once

#include "tables.h"

#define PASTE(name, suffix) name##_##suffix
#define EXPAND_AND_PASTE(name, suffix) PASTE(name, suffix)
#define TYPED(name) EXPAND_AND_PASTE(name, KINA_GEMM_ELEMENT)

typedef float element_f32;
typedef double element_f64;
typedef uint32_t element_i32;  // so that it wraps
typedef element_f32 element_bf16;
typedef element_i32 element_i16;
typedef TYPED(element) element;

enum {
  ELEMENT_BYTES = sizeof(element),
  IS_INTEGER = _Generic((element)0, uint32_t: 1, default: 0),
#ifdef KINA_GEMM_UNPAIRED
  IS_PAIRED = 1,
#else
  IS_PAIRED = 0,
#endif
  STEPS_PER_ELEMENT = 1 + IS_PAIRED,
  LINE_BYTES = SIZE_OF_CACHE_LINE,
  LINE_ELEMENTS = LINE_BYTES / ELEMENT_BYTES,
  LANES = KINA_GEMM_VECTOR_BYTES / ELEMENT_BYTES,
  TILE_ROWS = KINA_GEMM_TILE_ROWS,
  TILE_COLUMNS = KINA_GEMM_TILE_VECTORS * LANES,
  TILE_UNROLL = KINA_GEMM_TILE_UNROLL,
  MICRO_PANEL_PITCH = KINA_GEMM_MICRO_PANEL_PITCH,
  DOT_GROUP = KINA_GEMM_DOT_GROUP,
  DOT_HEIGHT = KINA_GEMM_DOT_HEIGHT,
};

// `tiles.py` declares and explains these.
typedef struct {
  KINA_GEMM_TILE_MEMBERS
} tile;

// Full tiles of packed B, for A that is contiguous along its rows or along its columns. An
// iteration takes `TILE_UNROLL` steps of the depth, and prefetches one line.
void TYPED(kina_tile_along_rows)(const tile *operands);
void TYPED(kina_tile_along_columns)(const tile *operands);

// The same as the first, with some rows fewer too. Each step prefetches `wanted`, and moves it.
void TYPED(kina_tile_of_panel)(const tile *operands, int64_t rows);

// Any size and strides.
void TYPED(kina_tile)(const tile *operands, int64_t rows, int64_t vectors);

// Tiles side by side over B in place. `columns` is a multiple of `TILE_COLUMNS`.
void TYPED(kina_tiles_across)(const tile *operands, int64_t rows, int64_t columns);

// sums[i][j] is the dot product of row i of `a` and row j of `b`. For each vector of a row of `b`
// that it reads, it prefetches `pace` bytes further, starting `ahead` bytes past that row's start.
typedef void dots_kernel(const element *a, const char *b, element sums[DOT_HEIGHT][DOT_GROUP],
                         int64_t a_stride, int64_t a_count, int64_t b_stride_in_bytes,
                         int64_t b_count, int64_t depth, int64_t ahead, int64_t pace);
// For rows of elements, and of each half type.
dots_kernel TYPED(kina_dots), TYPED(kina_dots_bf16), TYPED(kina_dots_f16);

// Cuts a `depth` by `width` source into panels, and pads the last to whole vectors.
typedef void pack_kernel(const element *source, int64_t stride, int64_t depth, int64_t width,
                         element *panels, int64_t panel_stride);

// `TILE_ROWS` wide, with rows `MICRO_PANEL_PITCH` apart. The source is contiguous along its width.
pack_kernel TYPED(kina_pack_a);
// `TILE_COLUMNS` wide. The source is contiguous along its width.
pack_kernel TYPED(kina_pack_panels);
// `TILE_COLUMNS` wide. The source is contiguous along its depth.
pack_kernel TYPED(kina_pack_transposed);

// Copies or adds rows. It may read a vector past the end of each row of `source`.
void TYPED(kina_write_rows)(const element *source, int64_t source_stride, element *target,
                            int64_t target_stride, int64_t rows, int64_t width, int64_t accumulate);

// The elements that such a source needs.
static inline int64_t readable_rows(int64_t rows, int64_t stride) { return rows * stride + LANES; }
