// What the parts of a built library share. Users see only the generated header.
#ifndef KINA_SUPPORT_H
#define KINA_SUPPORT_H

#include <setjmp.h>
#include <stddef.h>
#include <stdint.h>

// One call of an exported function.
typedef struct {
  int threads;           // how many threads may work for this call, the caller's included
  char *scratch;         // `threads` blocks of `scratch_bytes`, each aligned to 64 bytes
  int64_t scratch_bytes;
  jmp_buf failure;       // where a step that fails goes
} kina_call;

static inline char *kina_scratch(const kina_call *call, int thread) {
  return call->scratch + thread * call->scratch_bytes;
}

// The compiled body of an export. `slots` holds the address of the data of each parameter leaf,
// then of each result leaf, then of the arena. The slots after those are the body's own.
typedef void kina_body(kina_call *call, char **slots);

// pool.c: runs `task` for each index in [0, count), and returns when all are done. `thread` is
// below `call->threads`, and no two tasks have the same one at once. Each thread starts on its own
// contiguous share of the indices, so that rows tend to stay in one core's cache.
typedef void kina_task(void *context, int64_t index, int thread);
void kina_parallel(const kina_call *call, kina_task *task, void *context, int64_t count);

// pool.c: `KINA_NUM_THREADS`, or else the cores that the process may use. It never changes.
int kina_thread_count(void);

#endif
