// What the tests of blocking share: seeded sizes, and checks that name the case that fails.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "product.h"

static uint64_t random_state = 1;

static int64_t below(int64_t limit) {
  random_state = random_state * 6364136223846793005 + 1442695040888963407;
  return (random_state >> 24) % limit;
}

// Spread evenly in the logarithm. A quarter lie beside a multiple of a power of two.
static int64_t size_up_to(int64_t most) {
  const int64_t size = exp(below(1 << 20) * log(most + 1) / (1 << 20));
  return below(4) ? size : max(1, round_up(size, 1 << below(10)) + below(3) - 1);
}

static int any_threads(void) { return below(2) ? 1 + below(4) : size_up_to(255); }

static char case_text[200];
#define CHECK(condition) \
  ((condition) ? (void)0 : (printf("%s fails for %s\n", #condition, case_text), exit(1)))

static bool covers(cut pieces, int64_t total) {
  return pieces.size * (pieces.count - 1) < total && total <= pieces.size * pieces.count;
}

static bool is_usual_scratch(const int64_t *bytes, int count) {
  int64_t total = 0;
  for (int part = 0; part < count; part++) total += bytes[part] + 2 * 64;
  return total <= KINA_USUAL_SCRATCH_BYTES;
}
