// Arithmetic on sizes.
#pragma once

#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))

static inline int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }

// A 64-bit division takes as long as a small tile on some processors.
static inline int64_t divide(int64_t a, int64_t b) {
  return (a | b) >> 32 ? a / b : (uint32_t)a / (uint32_t)b;
}
static inline int64_t divide_up(int64_t a, int64_t b) { return divide(a + b - 1, b); }
static inline int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

// Takes the next digit off a mixed-radix number.
static inline int64_t take_digit(int64_t *number, int64_t radix) {
  if (radix == 1) return 0;
  int64_t rest = divide(*number, radix), digit = *number - rest * radix;
  *number = rest;
  return digit;
}

// A size, cut into `count` chunks of `size`, of which the last may be short.
typedef struct {
  int64_t size, count;
} cut;

static inline cut cut_into(int64_t total, int64_t chunks, int64_t unit) {
  if (chunks <= 1) return (cut){total, 1};
  int64_t size = round_up(divide_up(total, chunks), unit);
  return (cut){size, divide_up(total, size)};
}

// Even chunks of at most `limit`, rounded down to whole units.
static inline cut cut_to_fit(int64_t total, int64_t limit, int64_t unit) {
  return cut_into(total, total <= limit ? 1 : divide_up(total, limit - limit % unit), unit);
}
