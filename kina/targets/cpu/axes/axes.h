// What the kernels that walk the middle axis of an [outer, length, inner] tensor share. Their tables
// come from `calls.py`.
#ifndef KINA_AXES_H
#define KINA_AXES_H

#include "support.h"

// Below -O3, GCC vectorises only loops whose length it knows.
#ifndef __clang__
#pragma GCC optimize("tree-vectorize", "vect-cost-model=dynamic")
#endif

#define INLINE static inline __attribute__((always_inline))

enum { F32, F64, I32, I64 };

// It starts `offset` bytes from the address in a slot, and its strides count elements.
typedef struct {
  int64_t slot, offset, outer, step, inner;
} axis_view;

INLINE void *start_of(const axis_view *view, char **slots) {
  return slots[view->slot] + view->offset;
}

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

#endif
