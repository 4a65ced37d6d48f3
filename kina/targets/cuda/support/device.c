// Runs bodies that use the GPU. All work goes to the legacy default stream of one GPU's primary
// context, and a call returns when it is done.
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "device_state.h"

enum { ARENA_ALIGNMENT = 256 };
// The slots that follow the host's arena.
enum { ARENA_SLOT = 1, CONSTANTS_SLOT, FLAG_SLOT, MAILBOX_SLOT };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;  // since there is one arena
static atomic_int owner;                                  // the process that opened the driver
static _Thread_local char failure[256];
static _Thread_local const int64_t *numbers;  // see `kina_device_call_with_numbers`

int kina_device_fail(int32_t status, const char *format, ...) {
  if (kina_gpu.status) return 0;
  kina_gpu.status = status;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(failure, sizeof failure, format, arguments);
  va_end(arguments);
  kina_explain("%s", failure);
  return 0;
}

const char *kina_device_error_name(unsigned result) {
  const char *name;
  return kina_driver.cuGetErrorName(result, &name) ? "an unknown error" : name;
}

int kina_device_succeeded(unsigned result, const char *function, int32_t status) {
  if (!result) return 1;
  if (result == CUDA_ERROR_OUT_OF_MEMORY) status = KINA_OUT_OF_MEMORY;
  return kina_device_fail(status, "%s gave %s", function, kina_device_error_name(result));
}

static int32_t leaf_count(const kina_export *function) {
  return function->parameter_count + function->result_count;
}

static int is_number(char **slots, int32_t index) {
  return numbers && slots[index] == (const char *)&numbers[index];
}

static int is_in_device_memory(const kina_export *function, char **slots, int32_t index) {
  const kina_leaf *leaf = &function->leaves[index];
  return leaf->on_device && leaf->bytes && !is_number(slots, index);
}

// A kernel that touched other memory would ruin the context for the whole process.
static int check_leaf(int32_t index, char *address) {
  if (address == kina_gpu.checked_leaves[index]) return 1;
  unsigned type = 0;
  int ordinal;
  const unsigned result = kina_driver.cuPointerGetAttribute(
      &type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (device_address)address);
  if (result && result != CUDA_ERROR_INVALID_VALUE)
    return kina_device_succeeded(result, "cuPointerGetAttribute", KINA_DEVICE_FAILED);
  if (type != CU_MEMORYTYPE_DEVICE)
    return kina_device_fail(KINA_BAD_DESCRIPTOR, "leaf %d is not in the GPU's memory", index);
  if (!TRY(cuPointerGetAttribute, &ordinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
           (device_address)address))
    return 0;
  if (ordinal != kina_gpu.ordinal)
    return kina_device_fail(KINA_BAD_DESCRIPTOR,
                            "leaf %d is on GPU %d, and this process uses GPU %d; see KINA_GPU",
                            index, ordinal, kina_gpu.ordinal);
  kina_gpu.checked_leaves[index] = address;
  return 1;
}

// All of a call's numbers go up in one copy, which is part of its graph.
static int send_numbers(const kina_export *function, char **slots) {
  int32_t first = -1, last = -1;
  const device_address landing = kina_gpu.control + offsetof(kina_mailbox, numbers);
  for (int32_t index = 0; numbers && index < function->parameter_count; index++) {
    if (!is_number(slots, index)) continue;
    memcpy(kina_gpu.mailbox->numbers[index], &numbers[index], sizeof *numbers);
    slots[index] = (char *)(landing + index * KERNEL_ALIGNMENT);
    first = first < 0 ? index : first, last = index;
  }
  return first < 0 ||
         kina_device_queue_upload(landing + first * KERNEL_ALIGNMENT,
                                  kina_gpu.mailbox->numbers[first],
                                  (last + 1 - first) * KERNEL_ALIGNMENT);
}

static size_t aligned(size_t bytes) { return bytes + -bytes % ARENA_ALIGNMENT; }

// Some leaves are moved to the end of the arena: a parameter that a result would overwrite
// too early, and any leaf that is too little aligned for wide loads. `moved` gets their addresses.
static int move_leaves(const kina_export *function, char **slots, const int32_t *copied,
                       int32_t copy_count, char **moved) {
  size_t used = aligned(function->device_arena_bytes), needed = used;
  for (int32_t index = 0; index < leaf_count(function); index++) {
    const int is_copied = copy_count && *copied == index;  // they are listed in order
    copied += is_copied, copy_count -= is_copied;
    moved[index] = NULL;
    if (!is_in_device_memory(function, slots, index)) continue;
    if (!check_leaf(index, slots[index])) return 0;
    if (!is_copied && (uintptr_t)slots[index] % KERNEL_ALIGNMENT == 0) continue;
    moved[index] = slots[index];
    needed += aligned(function->leaves[index].bytes);
  }
  if (!kina_device_reserve_arena(needed)) return 0;
  for (int32_t index = 0; used < needed; index++) {
    if (!moved[index]) continue;
    const size_t bytes = function->leaves[index].bytes;
    slots[index] = (char *)(kina_gpu.arena + used);
    if (index < function->parameter_count &&
        !kina_device_queue_copy(kina_gpu.arena + used, (device_address)moved[index], bytes))
      return 0;
    used += aligned(bytes);
  }
  return 1;
}

static int finish(void) {
  return kina_device_submit() && TRY(cuStreamSynchronize, NULL) && !kina_gpu.mailbox->failed_check;
}

// A copy cannot see the flag, so these wait until the checks are known to have passed.
static int return_results(const kina_export *function, char **slots, char **moved) {
  int is_finished = 1;
  for (int32_t index = function->parameter_count; index < leaf_count(function); index++) {
    if (!moved[index]) continue;
    if (!kina_device_queue_copy((device_address)moved[index], (device_address)slots[index],
                                function->leaves[index].bytes))
      return 0;
    is_finished = 0;
  }
  return is_finished || finish();
}

static int clear_flag(void) {
  if (kina_gpu.is_flag_clear) return 1;
  kina_gpu.mailbox->failed_check = 0;
  return kina_gpu.is_flag_clear = TRY(cuMemcpyHtoD_v2, kina_gpu.control, kina_gpu.mailbox,
                                      sizeof kina_gpu.mailbox->failed_check);
}

static int32_t explain_failed_check(void) {
  const struct {
    int64_t limit;
    char line[];
  } *check = (const void *)(kina_device_constants + kina_gpu.mailbox->failed_check - 1);
  kina_explain_index(kina_gpu.mailbox->index, check->limit, check->line);
  return KINA_INDEX_OUT_OF_RANGE;
}

static int32_t run_in_context(const kina_export *function, kina_call *call, char **slots,
                              const int32_t *copied, int32_t copy_count, kina_runner *run) {
  char *moved[leaf_count(function) + 1];
  if (!kina_device_load_program() || !clear_flag() ||
      !move_leaves(function, slots, copied, copy_count, moved) || !send_numbers(function, slots))
    return kina_device_discard_queue(), kina_gpu.status;
  char **after_leaves = slots + leaf_count(function);
  after_leaves[ARENA_SLOT] = (char *)kina_gpu.arena;
  after_leaves[CONSTANTS_SLOT] = (char *)kina_gpu.constants;
  after_leaves[FLAG_SLOT] = (char *)kina_gpu.control;
  after_leaves[MAILBOX_SLOT] = (char *)kina_gpu.mailbox_on_device;
  const int32_t status = run(function->body, call, slots);
  if (!status && finish() && return_results(function, slots, moved)) return KINA_OK;
  kina_device_discard_queue();
  TRY(cuStreamSynchronize, NULL);  // since the caller may free its buffers
  kina_gpu.is_flag_clear = 0;
  return kina_gpu.mailbox->failed_check ? explain_failed_check() : status;
}

int32_t kina_run_on_device(const kina_export *function, kina_call *call, char **slots,
                           const int32_t *copied, int32_t copy_count, kina_runner *run) {
  const int self = getpid();
  int first = 0;
  if (!atomic_compare_exchange_strong(&owner, &first, self) && first != self) {
    snprintf(failure, sizeof failure,
             "a child of fork cannot use the GPU that its parent has used");
    kina_explain("%s", failure);
    return KINA_NO_DEVICE;  // and the lock may be held for ever
  }
  pthread_mutex_lock(&lock);
  int32_t status = kina_gpu.status = KINA_OK;
  failure[0] = 0;
  if (kina_device_push_context()) {
    struct CUctx_st *popped;
    if (!kina_gpu.status) status = run_in_context(function, call, slots, copied, copy_count, run);
    TRY(cuCtxPopCurrent_v2, &popped);
  }
  if (kina_gpu.status) status = kina_gpu.status;
  pthread_mutex_unlock(&lock);
  return status;
}

// For `kina/runtime/cuda/function.py`, which has checked the types of the leaves.

static int locate_address(const void *addresses, int32_t index, const kina_leaf *leaf,
                          char **data) {
  *data = ((char *const *)addresses)[index];
  if (!*data && numbers && leaf->on_device && !leaf->rank) *data = (char *)&numbers[index];
  return !leaf->bytes || (*data && !((uintptr_t)*data & (leaf->itemsize - 1)));
}

// A parameter of rank 0 whose address is null has its bytes at its place in `values`.
int32_t kina_device_call_with_numbers(int64_t export_index, void *addresses,
                                      const int64_t *values) {
  failure[0] = 0;
  numbers = values;
  static const kina_caller caller = {.locate = locate_address};
  const int32_t status = kina_enter(&kina_exports[export_index], &caller, addresses);
  numbers = NULL;
  return status;
}

int32_t kina_device_call(int64_t export_index, void *addresses) {
  return kina_device_call_with_numbers(export_index, addresses, NULL);
}

// Why this thread's last call failed, if the device had to do with it.
const char *kina_device_failure(void) { return failure; }

__attribute__((destructor)) static void leave_context(void) {
  if (atomic_load(&owner) != getpid() || pthread_mutex_trylock(&lock)) return;
  kina_device_unload();
  pthread_mutex_unlock(&lock);
}
