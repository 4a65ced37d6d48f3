// Calls `sized.kina` at many sizes. Each argument names a case.
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#include "check.h"
#include "libsized.h"

static void descriptors(void) {
  float x[12] = {8}, y[15] = {0};
  for (int n = 1; n <= 4; n++) {
    kina_memref_f32_2 a = kina_view_f32_2(x, n, 3), b = kina_view_f32_2(y, n, 3);
    kina_memref_f32_2 longer = kina_view_f32_2(y, n + 1, 3);
    CHECK(sized_scale(&a, &b) == KINA_OK && y[0] == 8.0f / (float)n);
    CHECK(sized_scale(&a, &longer) == KINA_BAD_DESCRIPTOR);
    CHECK(strstr(sized_last_error(), "leaf 1") && strstr(sized_last_error(), "`n` is"));
    CHECK(sized_scale(NULL, &b) == KINA_BAD_DESCRIPTOR);
  }
  const int64_t refused[] = {0, -1, INT64_MIN, INT64_C(1) << 50, INT64_MAX};
  for (int i = 0; i < 5; i++) {
    kina_memref_f32_2 a = kina_view_f32_2(x, refused[i], 3), b = kina_view_f32_2(y, refused[i], 3);
    CHECK(sized_scale(&a, &b) == KINA_BAD_SIZE && y[0] == 2);
    CHECK(strstr(sized_last_error(), "`n` is "));
  }
}

static void trees(void) {
  sized_grow_sizes sizes = {2, 3};
  sized_grow_p p;
  CHECK(sized_grow_p_alloc(&p, sizes) == KINA_OK);
  p.b.aligned[4] = 7;
  for (int step = 1; step <= 3; step++) {
    sized_grow_result next;
    CHECK(sized_grow_result_alloc(&next, sized_grow_sizes_of(&p)) == KINA_OK);
    CHECK(next.a.sizes[0] == 2 + step && next.a.sizes[1] == 3);
    CHECK((uintptr_t)next.b.aligned % 64 == 0);
    CHECK(sized_grow_trees(&p, &next) == KINA_OK);
    sized_grow_p_free(&p);
    p = next;
  }
  CHECK(p.a.aligned[14] == 3 && p.b.aligned[4] == 7);
  sized_grow_p_free(&p);

  size_t bytes;
  sizes.rows = 11;
  CHECK(sized_grow_result_bytes(sizes, &bytes) == KINA_OK && bytes == 192 + 64);
  CHECK(sized_grow_result_bind(&p, NULL, sizes) == KINA_OK && p.a.sizes[0] == 12);
  sizes.int_ = 4;
  CHECK(sized_grow_p_alloc(&p, sizes) == KINA_BAD_SIZE && !p.a.allocated);
  CHECK(strstr(sized_last_error(), "`int` is 4") && strstr(sized_last_error(), "sized.kina:3"));
}

static void listed(void) {
  const kina_export_info *scale = sized_exports(), *fixed = scale + 3;
  float x[6] = {8, 4}, y[6];
  void *data[] = {x, y};
  int64_t shapes[] = {2, 3, -1, -1};
  CHECK(scale->leaves[1].sizes[0] == -1 && scale->leaves[1].sizes[1] == 3);
  CHECK(scale->call(data) == KINA_BAD_DESCRIPTOR);
  CHECK(sized_call(scale, shapes, data) == KINA_BAD_DESCRIPTOR);
  CHECK(sized_shapes(scale, shapes) == KINA_OK && shapes[2] == 2 && shapes[3] == 3);
  CHECK(sized_call(scale, shapes, data) == KINA_OK && y[1] == 2);
  CHECK(sized_shapes(fixed, shapes) == KINA_OK && shapes[1] == 2);
  CHECK(sized_call(fixed, shapes, data) == KINA_OK && y[1] == -4);
}

// The result is the sum of all of `x`.
static float spread(float *x, int64_t n) {
  float y;
  kina_memref_f32_1 a = kina_view_f32_1(x, n);
  kina_memref_f32_0 b = kina_view_f32_0(&y);
  CHECK(sized_spread(&a, &b) == KINA_OK);
  return y;
}

static void *call_at_many_sizes(void *seed) {
  float ones[4000];
  for (int i = 0; i < 4000; i++) ones[i] = 1;
  for (int64_t call = 0; call < 300; call++) {
    const int64_t n = 1 + (call / 2 * 997 + (intptr_t)seed * 131) % 4000;
    CHECK(spread(ones, n) == (float)n);
    if (call % 50 == (intptr_t)seed) sized_release(), sized_set_threads((int32_t)(call % 3));
  }
  return NULL;
}

static void threads(void) {
  pthread_t callers[4];
  for (intptr_t i = 0; i < 4; i++) pthread_create(&callers[i], NULL, call_at_many_sizes, (void *)i);
  for (int i = 0; i < 4; i++) pthread_join(callers[i], NULL);
}

static long status_of(const char *format) {
  FILE *status = fopen("/proc/self/status", "r");
  long value = -1;
  for (char line[256]; value < 0 && fgets(line, sizeof line, status);) sscanf(line, format, &value);
  fclose(status);
  return value;
}

static long mapped_megabytes(void) { return status_of("VmSize: %ld") >> 10; }

static void memory(void) {
  enum { LONG = 8 << 20 };
  float *x = (float *)calloc(LONG, sizeof(float));
  sized_set_threads(1);
  spread(x, 10);
  const long small = mapped_megabytes();
  spread(x, LONG);
  for (int call = 0; call < 100; call++) spread(x, call % 10 ? 10 : 1);
  CHECK(mapped_megabytes() < small + 8);
  spread(x, LONG);
  for (int call = 0; call < 10; call++) spread(x, 10);
  CHECK(mapped_megabytes() > small + 30);
  sized_release();
  CHECK(mapped_megabytes() <= small);

  float y = 7;
  kina_memref_f32_1 vast = kina_view_f32_1(x, INT64_C(1) << 38);
  kina_memref_f32_0 out = kina_view_f32_0(&y);
  CHECK(sized_spread(&vast, &out) == KINA_OUT_OF_MEMORY && y == 7);
  CHECK(strstr(sized_last_error(), "MB") && strstr(sized_last_error(), "`n` is 274877906944"));
  free(x);
}

static void thread_count(void) {
  enum { ROWS = 1 << 20 };
  float *x = (float *)calloc(3 * ROWS, sizeof(float));
  kina_memref_f32_2 a = kina_view_f32_2(x, ROWS, 3);
  for (int count = 1; count <= 3; count++) {
    sized_set_threads(count);
    CHECK(sized_scale(&a, &a) == KINA_OK && status_of("Threads: %ld") == count);
  }
  sized_set_threads(0);
  CHECK(sized_scale(&a, &a) == KINA_OK && status_of("Threads: %ld") == 5);
  free(x);
}

int main(int count, char **names) {
  const char *known[] = {"descriptors", "trees", "listed", "threads", "memory", "thread_count"};
  void (*cases[])(void) = {descriptors, trees, listed, threads, memory, thread_count};
  for (int i = 1; i < count; i++) {
    int number = 0;
    while (number < 6 && strcmp(names[i], known[number])) number++;
    CHECK(number < 6);
    cases[number]();
  }
}
