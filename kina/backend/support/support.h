// What the parts of a built library share. Users see only the generated header.
#pragma once

#include <setjmp.h>
#include <stddef.h>
#include <stdint.h>

// Memory that later calls use again.
typedef struct {
  char *data;
  size_t bytes;
  size_t asked;        // the most that the current call has asked for
  size_t most_asked;   // of any call since it was mapped: no more of it has been touched
  size_t always_kept;  // the most that a call with fixed sizes has asked for
  uint64_t needed_at;  // when a call last needed a good part of it
} kina_block;

// A part of the scratch, of which each thread has its own.
typedef struct {
  char *first;
  int64_t thread_stride;
} kina_part;

static inline void *kina_part_of(kina_part part, int thread) {
  return part.first + thread * part.thread_stride;
}

// One call of an exported function.
typedef struct kina_call {
  int threads;      // how many threads may work for this call, the caller's included
  jmp_buf failure;  // where a step that fails goes
  kina_block *scratch_block;
  void (*divide_scratch)(struct kina_call *call, int count, const int64_t *bytes, kina_part *parts);
} kina_call;

// A step calls this as it starts, on the caller's thread, for parts of these sizes. They last until
// the next step does so. A part is aligned to 64 bytes if its size is, and otherwise as its size
// allows. Nothing may touch the bytes around it. If there is no memory, this ends the call.
static inline void kina_divide_scratch(kina_call *call, int count, const int64_t *bytes,
                                       kina_part *parts) {
  call->divide_scratch(call, count, bytes, parts);
}

// A call reserves this much for each thread before it writes anything. Few steps ask for more.
enum { KINA_USUAL_SCRATCH_BYTES = 2 << 20 };

// The compiled body of an export. `slots` holds the address of the data of each parameter leaf,
// then of each result leaf, then of the arena. The slots after those are the body's own.
typedef void kina_body(kina_call *call, char **slots);

// pool.c: runs `task` for each index in [0, count), and returns when all are done. `thread` is
// below `call->threads`, and no two tasks have the same one at once. Each thread starts on its own
// contiguous share of the indices, so that rows tend to stay in one core's cache.
typedef void kina_task(void *context, int64_t index, int thread);
void kina_parallel(const kina_call *call, kina_task *task, void *context, int64_t count);

// pool.c: the last count that was set if it is positive, or else `KINA_NUM_THREADS`, or else the
// cores that the process may use. A call reads it once, as it starts.
int kina_thread_count(void);
void kina_set_threads(int32_t count);
