// A user of guest.kina's header, as C or C++. Each argument names a case to run.
#include <fenv.h>
#include <pthread.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"
#include "libguest.h"

static void descriptors(void) {
  float data[8] = {9, 1, 2, 3, 4, 5, 6, 9}, sums[6];
  kina_memref_f32_2 a = kina_view_f32_2(data, 2, 3), out = kina_view_f32_2(sums, 2, 3), bad;
  a.offset = 1;
  CHECK(guest_add(&a, &a, &out) == KINA_OK && sums[0] == 2 && sums[5] == 12 && data[1] == 1);
  CHECK(guest_add(&a, NULL, &out) == KINA_BAD_DESCRIPTOR);
  bad = a, bad.aligned = NULL;
  CHECK(guest_add(&bad, &a, &out) == KINA_BAD_DESCRIPTOR);
  bad = a, bad.sizes[0] = 1;
  CHECK(guest_add(&a, &bad, &out) == KINA_BAD_DESCRIPTOR);
  bad = out, bad.strides[0] = 1, bad.strides[1] = 2;
  CHECK(guest_add(&a, &a, &bad) == KINA_BAD_DESCRIPTOR);
  bad = a, bad.aligned = (float *)((uintptr_t)data + 1);
  CHECK(guest_add(&bad, &a, &out) == KINA_BAD_DESCRIPTOR);

  kina_memref_f32_2 x = kina_view_f32_2(data + 1, 3, 1), y = kina_view_f32_2(sums, 3, 1);
  x.strides[1] = 77;
  CHECK(guest_column(&x, &y) == KINA_OK && sums[2] == 4);

  int32_t index = 2;
  kina_memref_i32_0 i = kina_view_i32_0(&index);
  kina_memref_f32_1 row = kina_view_f32_1(sums, 3);
  CHECK(guest_pick(&a, &i, &row) == KINA_INDEX_OUT_OF_RANGE);
  CHECK(!strcmp(kina_status_text(KINA_INDEX_OUT_OF_RANGE), "index out of range"));
  index = 1;
  CHECK(guest_pick(&a, &i, &row) == KINA_OK && sums[0] == 4);
}

static void overlaps(void) {
  for (int first = 0; first <= 12; first++) {
    for (int second = 0; second <= 12; second++) {
      float data[18];
      for (int i = 0; i < 18; i++) data[i] = (float)i;
      kina_memref_f32_2 a = kina_view_f32_2(data + 6, 2, 3);
      kina_memref_f32_2 x = kina_view_f32_2(data + first, 2, 3);
      kina_memref_f32_2 y = kina_view_f32_2(data + second, 2, 3);
      int is_apart = abs(first - second) >= 6;
      CHECK(guest_both(&a, &x, &y) == (is_apart ? KINA_OK : KINA_OVERLAPPING_RESULTS));
      for (int i = 0; is_apart && i < 6; i++)
        CHECK(data[first + i] == (float)(i + 7) && data[second + i] == (float)(2 * i + 12));
    }
  }
}

static void trees(void) {
  guest_step_p p;
  float total;
  kina_memref_f32_0 sum = kina_view_f32_0(&total);
  CHECK(guest_step_p_alloc(&p) == KINA_OK && p.w.aligned[5] == 0);
  CHECK(guest_init_trees(&p) == KINA_OK);
  for (int i = 0; i < 3; i++) CHECK(guest_step_trees(&p, &p, &sum) == KINA_OK);
  CHECK(total == 24 && p.layers._0.aligned[5] == 8 && *p.layers._1.gain.aligned == 8);
  guest_step_p_free(&p);

  static double memory[guest_step_p_BYTES / sizeof(double)];
  guest_step_p_bind(&p, memory);
  CHECK(guest_init_trees(&p) == KINA_OK && p.w.aligned[5] == 1);
}

static void *multiply(void *value) {
  float v = (float)(intptr_t)value;
  guest_square_x x, y;
  CHECK(guest_square_x_alloc(&x) == KINA_OK && guest_square_x_alloc(&y) == KINA_OK);
  for (int i = 0; i < 192 * 192; i++) x.aligned[i] = v;
  for (int round = 0; round < 3; round++) {
    CHECK(guest_square(&x, &y) == KINA_OK);
    for (int i = 0; i < 192 * 192; i++) CHECK(y.aligned[i] == 192 * v * v);
  }
  guest_square_x_free(&x);
  guest_square_x_free(&y);
  return NULL;
}

static void threads(void) {
  pthread_t callers[6];
  for (intptr_t i = 0; i < 6; i++) CHECK(!pthread_create(&callers[i], NULL, multiply, (void *)i));
  for (int i = 0; i < 6; i++) pthread_join(callers[i], NULL);
}

// Each child is made while another thread is likely to be in a call.
static void forks(void) {
  for (int round = 0; round < 20; round++) {
    pthread_t other;
    CHECK(!pthread_create(&other, NULL, multiply, (void *)2));
    usleep(100 * (unsigned)round);
    pid_t child = fork();
    alarm(120);
    multiply((void *)3);
    if (child == 0) exit(0);
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    pthread_join(other, NULL);
  }
}

static void rounding(void) {
  // Half of 5 times the least subnormal is a tie: to even gives 2, and upward gives 3.
  uint32_t bits[4] = {5, 5, 5, 5};
  kina_memref_f32_1 x = kina_view_f32_1((float *)(void *)bits, 4);
  fesetround(FE_UPWARD);
  CHECK(guest_halve(&x, &x) == KINA_OK && bits[0] == 2);
  volatile float one = 1, tiny = 1e-20f;
  CHECK(one + tiny > one);
  fesetround(FE_TONEAREST);
}

static void bad_index(void) {
  static float table[6], row[3];
  int32_t index = -7;
  kina_memref_f32_2 t = kina_view_f32_2(table, 2, 3);
  kina_memref_i32_0 i = kina_view_i32_0(&index);
  kina_memref_f32_1 out = kina_view_f32_1(row, 3);
  CHECK(guest_pick(&t, &i, &out) == KINA_INDEX_OUT_OF_RANGE);
  CHECK(strstr(guest_last_error(), "-7 is not in [0, 2), at "));
  CHECK(strstr(guest_last_error(), "guest.kina:8:"));
  index = 1;
  CHECK(guest_pick(&t, &i, &out) == KINA_OK && !*guest_last_error());
}

static void no_memory(void) {
  static float data[32768 * 2], total;
  kina_memref_f32_2 x = kina_view_f32_2(data, 32768, 2);
  kina_memref_f32_0 sum = kina_view_f32_0(&total);
  struct rlimit limit = {1 << 30, 1 << 30};
  CHECK(!setrlimit(RLIMIT_AS, &limit));
  CHECK(guest_huge(&x, &sum) == KINA_OUT_OF_MEMORY);
  CHECK(strstr(guest_last_error(), " MB "));
  multiply((void *)1);
}

static void old_cpu(void) {
  static float data[4];
  kina_memref_f32_1 x = kina_view_f32_1(data, 4);
  CHECK(guest_halve(&x, &x) == KINA_UNSUPPORTED_CPU);
}

int main(int count, char **words) {
#define CASE(name) if (!strcmp(words[i], #name)) { name(); continue; }
  for (int i = 1; i < count; i++) {
    CASE(descriptors) CASE(overlaps) CASE(trees) CASE(threads)
    CASE(forks) CASE(rounding) CASE(no_memory) CASE(old_cpu) CASE(bad_index)
    CHECK(!"a known case");
  }
  return 0;
}
