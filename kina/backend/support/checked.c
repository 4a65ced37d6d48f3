// The checked build, for tests: a call gives each buffer pages of its own, between unmapped ones.
//
// That holds for each leaf, each buffer of the arena and each part of a thread's scratch. The
// kernels are those of an ordinary build, so the check covers every instruction that they use. Only
// one end of a buffer can touch a page's edge, so the body runs twice. What is not yet written
// holds NaN.
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "entry.h"

enum { GUARD_BYTES = 1 << 20, NAN_BYTE = 0xFF };

// `copies` buffers, `stride` bytes apart, with a guard before and after each.
typedef struct {
  const char *kind;
  int64_t number;
  char *mapping, *data;
  int64_t bytes, copies, stride;
  int64_t arena_offset;  // where an ordinary build has it
  bool is_in_use;        // since it was last filled with NaN
} guarded;

typedef struct {
  guarded *items;
  int64_t count;
} guarded_list;

// The signal handler needs these, so one call runs at a time.
static pthread_mutex_t one_call = PTHREAD_MUTEX_INITIALIZER;
static struct {
  bool guards_the_start;
  guarded_list slots, scratch;
  struct sigaction host_action;
  atomic_bool has_strayed;
  guarded strayed_from;
  int64_t strayed_to;  // in bytes from the buffer's start
} state;

static bool map_guarded(guarded *buffer) {
  const int64_t room = buffer->bytes + (-buffer->bytes & (getpagesize() - 1));
  buffer->stride = GUARD_BYTES + room + GUARD_BYTES;
  char *mapping =
      mmap(NULL, buffer->copies * buffer->stride, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return false;
  buffer->mapping = mapping;
  buffer->data = mapping + GUARD_BYTES + (state.guards_the_start ? 0 : room - buffer->bytes);
  if (room == 0) return true;  // QEMU refuses to protect no pages
  for (int64_t copy = 0; copy < buffer->copies; copy++) {
    char *pages = mapping + copy * buffer->stride + GUARD_BYTES;
    if (mprotect(pages, room, PROT_READ | PROT_WRITE)) return false;
    memset(pages, NAN_BYTE, room);
  }
  return true;
}

// Unmaps what the list holds, and gives it `count` blank items.
static bool reset(guarded_list *list, int64_t count) {
  for (guarded *each = list->items; each < list->items + list->count; each++)
    if (each->mapping) munmap(each->mapping, each->copies * each->stride);
  free(list->items);
  list->items = count ? calloc(count, sizeof(guarded)) : NULL;
  list->count = list->items ? count : 0;
  return list->count == count;
}

static const guarded *buffer_around(const guarded_list *list, const char *address) {
  for (const guarded *each = list->items; each < list->items + list->count; each++)
    if (each->mapping <= address && address < each->mapping + each->copies * each->stride)
      return each;
  return NULL;
}

// Notes the first stray access, and lets it through, so that every thread can finish its step.
static void on_fault(int signal, siginfo_t *fault, void *context) {
  (void)context;
  char *address = fault->si_addr;
  const guarded *buffer = buffer_around(&state.slots, address);
  if (!buffer) buffer = buffer_around(&state.scratch, address);
  if (!buffer) {
    sigaction(signal, &state.host_action, NULL);
    return;
  }
  if (!atomic_exchange(&state.has_strayed, true)) {
    state.strayed_from = *buffer;
    state.strayed_to =
        (address - buffer->mapping) % buffer->stride - (buffer->data - buffer->mapping);
  }
  mprotect(address - (uintptr_t)address % getpagesize(), 1, PROT_READ | PROT_WRITE);
}

static void divide_guarded_scratch(kina_call *call, int count, const int64_t *bytes,
                                   kina_part *parts) {
  if (!reset(&state.scratch, count)) longjmp(call->failure, KINA_OUT_OF_MEMORY);
  for (int index = 0; index < count; index++) {
    guarded *part = &state.scratch.items[index];
    *part = (guarded){"part of the scratch", index, .bytes = bytes[index], .copies = call->threads};
    if (!map_guarded(part)) longjmp(call->failure, KINA_OUT_OF_MEMORY);
    parts[index] = (kina_part){part->data, part->stride};
  }
}

static void spoil(guarded *buffer) {
  if (buffer->is_in_use) memset(buffer->data, NAN_BYTE, buffer->bytes);
  buffer->is_in_use = false;
}

// Starts the life of a buffer of the arena, and puts its address in a slot.
void kina_checked_allocate(kina_call *call, char **slots, int64_t slot, int64_t offset,
                           int64_t bytes) {
  guarded *buffer = &state.slots.items[slot];
  if (buffer->mapping) return spoil(buffer);
  *buffer = (guarded){"buffer at the arena's offset", offset, .bytes = bytes, .copies = 1,
                      .arena_offset = offset};
  if (!map_guarded(buffer)) longjmp(call->failure, KINA_OUT_OF_MEMORY);
  slots[slot] = buffer->data;
}

// A step is about to use the buffer in this slot. In the arena, that would overwrite any others.
void kina_checked_use(int64_t slot) {
  guarded *buffer = &state.slots.items[slot];
  if (buffer->is_in_use) return;
  for (guarded *other = state.slots.items; other < state.slots.items + state.slots.count; other++)
    if (other->arena_offset < buffer->arena_offset + buffer->bytes &&
        buffer->arena_offset < other->arena_offset + other->bytes)
      spoil(other);
  buffer->is_in_use = true;
}

// A parameter that is also a result stays so. Any other can only be read.
static bool guard_leaves(const kina_export *function, char *const *given, char **slots) {
  const int32_t first_result = function->parameter_count;
  const int32_t count = first_result + function->result_count;
  for (int32_t index = count - 1; index >= 0; index--) {
    const int64_t bytes = function->leaves[index].bytes;
    int32_t result = first_result;
    while (result < count && (given[result] != given[index] || !function->leaves[result].bytes))
      result++;
    if (index < first_result && result < count && bytes) {
      slots[index] = memcpy(slots[result], given[index], bytes);
      continue;
    }
    guarded *leaf = &state.slots.items[index];
    *leaf = (guarded){"leaf", index, .bytes = bytes, .copies = 1};
    if (!map_guarded(leaf)) return false;
    slots[index] = leaf->data;
    if (index >= first_result || !bytes) continue;
    memcpy(leaf->data, given[index], bytes);
    mprotect(leaf->mapping + GUARD_BYTES, leaf->stride - 2 * GUARD_BYTES, PROT_READ);
  }
  return true;
}

static int32_t run_guarded(const kina_export *function, kina_call *call, char *const *given,
                           char **slots, kina_runner *run) {
  if (!reset(&state.slots, function->slot_count) || !guard_leaves(function, given, slots))
    return KINA_OUT_OF_MEMORY;
  const int32_t status = run(function->body, call, slots);
  if (!state.has_strayed) return status;
  const guarded *buffer = &state.strayed_from;
  kina_explain("byte %lld of the %s %lld, which has %lld bytes", (long long)state.strayed_to,
               buffer->kind, (long long)buffer->number, (long long)buffer->bytes);
  return KINA_STRAY_ACCESS;
}

int32_t kina_run_checked(const kina_export *function, kina_call *call, char **slots,
                         const int32_t *copied, int32_t copy_count, kina_runner *run) {
  (void)copied, (void)copy_count;
  const int32_t leaf_count = function->parameter_count + function->result_count;
  char *given[leaf_count + 1];
  memcpy(given, slots, leaf_count * sizeof *slots);
  call->divide_scratch = divide_guarded_scratch;

  pthread_mutex_lock(&one_call);
  state.has_strayed = false;
  const struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO};
  sigaction(SIGSEGV, &action, &state.host_action);
  int32_t status = KINA_OK;
  for (int end = 0; end < 2 && !status; end++) {
    state.guards_the_start = end == 0;
    status = run_guarded(function, call, given, slots, run);
  }
  for (int32_t index = function->parameter_count; index < leaf_count && !status; index++)
    memcpy(given[index], slots[index], function->leaves[index].bytes);
  sigaction(SIGSEGV, &state.host_action, NULL);
  reset(&state.slots, 0);
  reset(&state.scratch, 0);
  pthread_mutex_unlock(&one_call);
  return status;
}
