// The memory of calls. It is kept between them, since fresh pages cost more than most kernels.
#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "entry.h"
#include "tables.h"

enum { HUGE_PAGE = 2 << 20, MOST_IDLE = 256 };

// A block is given back once this many calls for each workspace have all needed under a quarter of
// it. Only calls with run-time sizes count, and what fixed sizes need is kept for good.
enum { PATIENCE = 16, LEAST_GIVEN_BACK = 8 << 20 };
static _Atomic uint64_t calls_with_sizes;

// No lock guards these, so a child of `fork` cannot inherit one that is held.
static _Atomic(kina_workspace *) idle[MOST_IDLE];
static atomic_int idle_used;

static void release(kina_block *block) {
  if (block->data) munmap(block->data, block->bytes);
  *block = (kina_block){.asked = block->asked, .always_kept = block->always_kept};
}

static void destroy(kina_workspace *workspace) {
  release(&workspace->work);
  release(&workspace->scratch);
  release(&workspace->copies);
  kina_free_instances(workspace->instances);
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

static int map_block(kina_block *block, size_t bytes) {
  if (bytes > SIZE_MAX / 2) return 0;
  const size_t rounded = bytes >= HUGE_PAGE ? bytes + -bytes % HUGE_PAGE : bytes;
  block->data = bytes >= HUGE_PAGE ? map_huge(rounded) : map(bytes);
  block->bytes = block->data ? rounded : 0;
  return block->data != NULL;
}

int kina_reserve(kina_block *block, size_t bytes) {
  if (bytes > block->bytes) {
    // It doubles, or sizes that creep up would fault every page in again on every call.
    const size_t doubled = 2 * block->bytes;
    release(block);
    if (!(doubled > bytes && map_block(block, doubled)) && !map_block(block, bytes)) {
      kina_explain("the call needs %zu MB for its intermediate values", (bytes + 999999) / 1000000);
      return 0;
    }
  }
  if (bytes > block->asked) block->asked = bytes;
  return 1;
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

static void put_back(kina_workspace *workspace) {
  for (int i = 0; i < MOST_IDLE; i++) {
    kina_workspace *none = NULL;
    if (!atomic_compare_exchange_strong(&idle[i], &none, workspace)) continue;
    int used = atomic_load_explicit(&idle_used, memory_order_relaxed);
    while (used <= i && !atomic_compare_exchange_weak(&idle_used, &used, i + 1)) continue;
    return;
  }
  destroy(workspace);
}

static void keep_for_good(kina_block *block) {
  if (block->asked > block->always_kept) block->always_kept = block->asked;
  block->asked = 0;
}

static void release_if_unneeded(kina_block *block, uint64_t now) {
  if (block->asked > block->most_asked) block->most_asked = block->asked;
  const size_t needed = block->asked > block->always_kept ? block->asked : block->always_kept;
  block->asked = 0;
  if (block->most_asked < LEAST_GIVEN_BACK || needed >= block->most_asked / 4)
    block->needed_at = now;
  else if (now >= block->needed_at + PATIENCE * (uint64_t)idle_used)
    release(block);
}

static void shrink(kina_workspace *workspace, uint64_t now) {
  release_if_unneeded(&workspace->work, now);
  release_if_unneeded(&workspace->scratch, now);
  release_if_unneeded(&workspace->copies, now);
}

// Those that a burst of concurrent callers left may never be taken again.
static void shrink_idle(uint64_t now) {
  for (int i = 0; i < idle_used; i++) {
    kina_workspace *workspace = atomic_exchange(&idle[i], NULL), *none = NULL;
    if (!workspace) continue;
    shrink(workspace, now);
    if (!atomic_compare_exchange_strong(&idle[i], &none, workspace)) put_back(workspace);
  }
}

void kina_return_workspace(kina_workspace *workspace, int has_run_time_sizes) {
  if (has_run_time_sizes) {
    const uint64_t now = ++calls_with_sizes;
    shrink(workspace, now);
    if (now % PATIENCE == 0) shrink_idle(now);
  } else {
    keep_for_good(&workspace->work);
    keep_for_good(&workspace->scratch);
    keep_for_good(&workspace->copies);
  }
  put_back(workspace);
}

__attribute__((destructor)) void kina_release_workspaces(void) {
  for (int i = 0; i < MOST_IDLE; i++) {
    kina_workspace *workspace = atomic_exchange(&idle[i], NULL);
    if (workspace) destroy(workspace);
  }
}
