// The memory of calls. It is kept between them, since fresh pages cost more than most kernels.
#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "entry.h"
#include "tables.h"

enum { HUGE_PAGE = 2 << 20, MOST_IDLE = 256 };

// No lock guards these, so a child of `fork` cannot inherit one that is held.
static _Atomic(kina_workspace *) idle[MOST_IDLE];
static atomic_int idle_used;

static void release(kina_block *block) {
  if (block->data) munmap(block->data, block->bytes);
  *block = (kina_block){0};
}

static void destroy(kina_workspace *workspace) {
  release(&workspace->work);
  release(&workspace->scratch);
  release(&workspace->copies);
  free(workspace);
}

static char *map(size_t bytes) {
  void *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return data == MAP_FAILED ? NULL : data;
}

// `bytes` is a multiple of HUGE_PAGE. Only an aligned range can be backed by huge pages.
static char *map_huge(size_t bytes) {
  char *wider = map(bytes + HUGE_PAGE);
  if (!wider) return NULL;
  size_t before = -(uintptr_t)wider % HUGE_PAGE;
  if (before) munmap(wider, before);
  munmap(wider + before + bytes, HUGE_PAGE - before);
  madvise(wider + before, bytes, MADV_HUGEPAGE);
  return wider + before;
}

int kina_reserve(kina_block *block, size_t bytes) {
  if (bytes <= block->bytes) return 1;
  release(block);
  const size_t rounded = bytes >= HUGE_PAGE ? bytes + -bytes % HUGE_PAGE : bytes;
  char *data = bytes > SIZE_MAX / 2 ? NULL : bytes >= HUGE_PAGE ? map_huge(rounded) : map(bytes);
  if (data)
    *block = (kina_block){data, rounded};
  else
    kina_explain("the call needs %zu MB for its intermediate values", (bytes + 999999) / 1000000);
  return data != NULL;
}

// An odd count of cache lines, so that parts of round sizes do not start in the same cache sets.
static int64_t room_for(int64_t bytes) {
  return ((bytes + SIZE_OF_CACHE_LINE - 1) / SIZE_OF_CACHE_LINE | 1) * SIZE_OF_CACHE_LINE;
}

void kina_divide_block(kina_call *call, int count, const int64_t *bytes, kina_part *parts) {
  int64_t stride = 0;
  for (int index = 0; index < count; index++) stride += room_for(bytes[index]);
  // Processors fetch lines in pairs, which threads must not share.
  stride += stride % (2 * SIZE_OF_CACHE_LINE);
  if (!kina_reserve(call->scratch_block, call->threads * stride)) {
    kina_explain("a step needs %lld MB of scratch; the results may be partly written",
                 (long long)(call->threads * stride + 999999) / 1000000);
    longjmp(call->failure, KINA_OUT_OF_MEMORY);
  }
  char *next = call->scratch_block->data;
  for (int index = 0; index < count; next += room_for(bytes[index++]))
    parts[index] = (kina_part){next, stride};
}

kina_workspace *kina_take_workspace(void) {
  int used = atomic_load_explicit(&idle_used, memory_order_relaxed);
  for (int i = 0; i < used; i++) {
    if (!atomic_load_explicit(&idle[i], memory_order_relaxed)) continue;
    kina_workspace *workspace = atomic_exchange(&idle[i], NULL);
    if (workspace) return workspace;
  }
  return calloc(1, sizeof(kina_workspace));
}

void kina_return_workspace(kina_workspace *workspace) {
  for (int i = 0; i < MOST_IDLE; i++) {
    kina_workspace *none = NULL;
    if (!atomic_compare_exchange_strong(&idle[i], &none, workspace)) continue;
    int used = atomic_load_explicit(&idle_used, memory_order_relaxed);
    while (used <= i && !atomic_compare_exchange_weak(&idle_used, &used, i + 1)) continue;
    return;
  }
  destroy(workspace);
}

__attribute__((destructor)) static void destroy_idle(void) {
  for (int i = 0; i < MOST_IDLE; i++) {
    kina_workspace *workspace = atomic_exchange(&idle[i], NULL);
    if (workspace) destroy(workspace);
  }
}
