// Checks a call's arguments, gives it memory, and runs its body.
#include "entry.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cpu.h"
#include "tables.h"

enum { FEW_RESULTS = 16 };

// The arguments of `kina_enter_pointers`.
typedef struct {
  const kina_leaf *leaves;
  const int64_t *shapes;
  void *const *data;
  int64_t sizes_checked;  // leaves are located in order
} pointers;

// The memory of a result that is not empty.
typedef struct {
  uintptr_t start, end;
  int32_t result;
  int32_t is_shared;
} span;

// The parts of a workspace's `work` block.
typedef struct {
  char **slots;
  span *spans;
  int32_t *copied;
  char *arena;
  int32_t copy_count;
} frame;

static _Thread_local char explanation[1024];

void kina_explain(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(explanation, sizeof explanation, format, arguments);
  va_end(arguments);
}

void kina_explain_more(const char *format, ...) {
  const size_t length = strlen(explanation);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(explanation + length, sizeof explanation - length, format, arguments);
  va_end(arguments);
}

void kina_explain_index(int64_t index, int64_t limit, const char *where) {
  kina_explain("%lld is not in [0, %lld), at %s", (long long)index, (long long)limit, where);
}

const char *kina_explanation(void) { return explanation; }

static size_t whole_lines(size_t bytes) { return bytes + -bytes % SIZE_OF_CACHE_LINE; }

static const int64_t *shape_of_memref(const void *arguments, int32_t index, const kina_leaf *leaf) {
  (void)leaf;
  const kina_descriptor *descriptor = ((const kina_descriptor *const *)arguments)[index];
  return descriptor ? descriptor->sizes_then_strides : NULL;
}

static int locate_memref(const void *arguments, int32_t index, const kina_leaf *leaf, char **data) {
  const kina_descriptor *descriptor = ((const kina_descriptor *const *)arguments)[index];
  return descriptor && kina_locate_descriptor(descriptor, leaf, data);
}

static const int64_t *shape_in_list(const void *arguments, int32_t index, const kina_leaf *leaf) {
  (void)leaf;
  const pointers *given = arguments;
  const int64_t *shape = given->shapes;
  for (int32_t before = 0; shape && before < index; before++) shape += given->leaves[before].rank;
  return shape;
}

static int locate_pointer(const void *arguments, int32_t index, const kina_leaf *leaf, char **data) {
  pointers *given = (pointers *)arguments;
  for (int axis = 0; given->shapes && axis < leaf->rank; axis++)
    if (given->shapes[given->sizes_checked++] != leaf->sizes[axis]) return 0;
  *data = given->data ? given->data[index] : NULL;
  return !leaf->bytes || (*data && !((uintptr_t)*data & (leaf->itemsize - 1)));
}

static int compare_spans(const void *a, const void *b) {
  uintptr_t first = ((const span *)a)->start, second = ((const span *)b)->start;
  return (first > second) - (first < second);
}

static void sort_spans(span *spans, int32_t count) {
  if (count > FEW_RESULTS) {
    qsort(spans, count, sizeof *spans, compare_spans);
    return;
  }
  for (int32_t i = 1; i < count; i++) {
    span next = spans[i];
    int32_t j = i;
    for (; j > 0 && spans[j - 1].start > next.start; j--) spans[j] = spans[j - 1];
    spans[j] = next;
  }
}

// Lists the results by address, and gives their count, or -1 if two overlap.
static int32_t list_results(const kina_export *function, char **slots, span *spans) {
  int32_t count = 0;
  for (int32_t result = 0; result < function->result_count; result++) {
    int32_t index = function->parameter_count + result;
    uintptr_t start = (uintptr_t)slots[index], bytes = function->leaves[index].bytes;
    if (bytes) spans[count++] = (span){start, start + bytes, result, 0};
  }
  sort_spans(spans, count);
  for (int32_t i = 1; i < count; i++)
    if (spans[i].start < spans[i - 1].end) return -1;
  return count;
}

// Whether the body would write over the parameter at `start` while it still needs it.
static int needs_copy(const kina_leaf *leaf, const kina_leaf *results, uintptr_t start, span *spans,
                      int32_t count) {
  int32_t low = 0, high = count;
  while (low < high) {
    int32_t middle = low + (high - low) / 2;
    if (spans[middle].end <= start) low = middle + 1;
    else high = middle;
  }
  uintptr_t end = start + leaf->bytes;
  if (!leaf->bytes || low == count || spans[low].start >= end) return 0;
  span *met = &spans[low];
  // Each pair is known to be safe alone, so only one parameter may share with a result.
  if (met->start != start || met->end != end || met->is_shared) return 1;
  met->is_shared = leaf->time < results[met->result].time;
  for (const int32_t *result = leaf->shareable; *result >= 0; result++)
    if (*result == met->result) met->is_shared = 1;
  return !met->is_shared;
}

static int32_t separate(const kina_export *function, frame *parts, kina_block *copies) {
  int32_t count = list_results(function, parts->slots, parts->spans);
  if (count < 0) return KINA_OVERLAPPING_RESULTS;
  size_t bytes = 0;
  for (int32_t index = 0; index < function->parameter_count; index++) {
    const kina_leaf *leaf = &function->leaves[index];
    const kina_leaf *results = function->leaves + function->parameter_count;
    if (!needs_copy(leaf, results, (uintptr_t)parts->slots[index], parts->spans, count)) continue;
    parts->copied[parts->copy_count++] = index;
    if (!leaf->on_device) bytes += whole_lines(leaf->bytes);
  }
  if (!bytes) return KINA_OK;
  if (!kina_reserve(copies, bytes)) return KINA_OUT_OF_MEMORY;
  char *copy = copies->data;
  for (int32_t i = 0; i < parts->copy_count; i++) {
    int32_t index = parts->copied[i];
    if (function->leaves[index].on_device) continue;
    parts->slots[index] = memcpy(copy, parts->slots[index], function->leaves[index].bytes);
    copy += whole_lines(function->leaves[index].bytes);
  }
  return KINA_OK;
}

static int lay_out(const kina_export *function, kina_block *work, frame *parts) {
  size_t slots = whole_lines(function->arena_bytes);
  size_t spans = slots + function->slot_count * sizeof(char *);
  size_t copied = spans + function->result_count * sizeof(span);
  size_t end = copied + function->parameter_count * sizeof(int32_t);
  if (!kina_reserve(work, end)) return 0;
  char *data = work->data;
  *parts = (frame){(char **)(data + slots), (span *)(data + spans), (int32_t *)(data + copied),
                   data, 0};
  return 1;
}

_Noreturn void kina_fail_on_index(kina_call *call, int64_t index, int64_t limit, const char *where) {
  kina_explain_index(index, limit, where);
  longjmp(call->failure, KINA_INDEX_OUT_OF_RANGE);
}

int (*kina_is_interrupted)(void);

void kina_poll(kina_call *call) {
  if (kina_is_interrupted && kina_is_interrupted()) longjmp(call->failure, KINA_INTERRUPTED);
}

static int32_t run_body(kina_body *body, kina_call *call, char **slots) {
  switch (setjmp(call->failure)) {
    case 0: body(call, slots); return KINA_OK;
    case KINA_INTERRUPTED: return KINA_INTERRUPTED;
    case KINA_OUT_OF_MEMORY: return KINA_OUT_OF_MEMORY;
    default: return KINA_INDEX_OUT_OF_RANGE;
  }
}

// The host may round otherwise, or flush subnormals. Workers inherit the mode that starts them.
static int32_t run_in_default_float_mode(kina_body *body, kina_call *call, char **slots) {
  uint64_t mode = float_mode();
  int is_default = (mode & ~(uint64_t)FLOAT_MODE_FLAGS) == DEFAULT_FLOAT_MODE;
  if (!is_default) set_float_mode(DEFAULT_FLOAT_MODE);
  int32_t status = run_body(body, call, slots);
  if (!is_default) set_float_mode(mode);
  return status;
}

// For an instance of an export with run-time sizes, `words` are those that follow from them.
static int32_t enter_with(kina_workspace *workspace, const kina_export *function, int64_t *words,
                          const kina_caller *caller, void *arguments) {
  kina_call call;
  call.threads = function->is_parallel ? kina_thread_count() : 1;
  frame parts;
  if (words && !kina_fits_in_memory(function, NULL)) return KINA_OUT_OF_MEMORY;
  if (!lay_out(function, &workspace->work, &parts)) return KINA_OUT_OF_MEMORY;
  call.scratch_block = &workspace->scratch;
  call.divide_scratch = kina_divide_block;
  const size_t scratch = function->is_parallel * KINA_USUAL_SCRATCH_BYTES + function->scratch_bytes;
  if (!kina_reserve(call.scratch_block, call.threads * scratch)) return KINA_OUT_OF_MEMORY;

  int32_t leaf_count = function->parameter_count + function->result_count;
  for (int32_t index = 0; index < leaf_count; index++) {
    if (caller->locate(arguments, index, &function->leaves[index], &parts.slots[index])) continue;
    if (words) kina_explain("leaf %d, counted from 0, does not fit", index);
    return KINA_BAD_DESCRIPTOR;
  }
  parts.slots[leaf_count] = parts.arena;
  if (words) {
    if (!kina_fits_in_memory(function, parts.slots)) return KINA_OUT_OF_MEMORY;
    parts.slots[function->sizing->slot] = (char *)words;
  }
  if (caller->located) caller->located(arguments);

  int32_t status = separate(function, &parts, &workspace->copies);
  if (!status && function->wrapper)
    return function->wrapper(function, &call, parts.slots, parts.copied, parts.copy_count,
                             run_in_default_float_mode);
  return status ? status : run_in_default_float_mode(function->body, &call, parts.slots);
}

int32_t kina_enter(const kina_export *function, const kina_caller *caller, void *arguments) {
  static atomic_int is_cpu_checked;
  explanation[0] = 0;
  if (!atomic_load_explicit(&is_cpu_checked, memory_order_relaxed)) {
    if (!cpu_is_supported()) return KINA_UNSUPPORTED_CPU;
    atomic_store_explicit(&is_cpu_checked, 1, memory_order_relaxed);
  }
  kina_workspace *workspace = kina_take_workspace();
  if (!workspace) return KINA_OUT_OF_MEMORY;
  int64_t *words = NULL;
  int32_t status = KINA_OK;
  if (function->sizing)
    status = kina_apply_sizes(workspace, &function, caller->shape_of, arguments, &words);
  if (!status) status = enter_with(workspace, function, words, caller, arguments);
  if (status && words && explanation[0] && status != KINA_INDEX_OUT_OF_RANGE)
    kina_explain_sizes(function);
  kina_return_workspace(workspace, function->sizing != NULL);
  return status;
}

int32_t kina_enter_pointers(const kina_export *function, const int64_t *shapes, void *const *data) {
  if (function->sizing && !shapes) {
    kina_explain("the export has run-time sizes, so a call must give the shapes of its leaves");
    return KINA_BAD_DESCRIPTOR;
  }
  static const kina_caller caller = {locate_pointer, shape_in_list, NULL};
  return kina_enter(function, &caller, &(pointers){function->leaves, shapes, data, 0});
}

// Flattened, so that finding a leaf is no call.
__attribute__((flatten)) int32_t kina_enter_memrefs(const kina_export *function,
                                                    const void **descriptors) {
  static const kina_caller caller = {locate_memref, shape_of_memref, NULL};
  return kina_enter(function, &caller, descriptors);
}

int32_t kina_complete_shapes(const kina_export *function, int64_t *shapes) {
  explanation[0] = 0;
  if (!shapes) return KINA_BAD_DESCRIPTOR;
  kina_workspace *workspace = kina_take_workspace();
  if (!workspace) return KINA_OUT_OF_MEMORY;
  const pointers given = {function->leaves, shapes, NULL, 0};
  int64_t *words;
  const int32_t status = function->sizing
                             ? kina_apply_sizes(workspace, &function, shape_in_list, &given, &words)
                             : KINA_OK;
  const kina_leaf *end = function->leaves + function->parameter_count + function->result_count;
  for (const kina_leaf *leaf = function->leaves; leaf < end && !status; leaf++)
    for (int axis = 0; axis < leaf->rank; axis++) *shapes++ = leaf->sizes[axis];
  kina_return_workspace(workspace, 0);
  return status;
}
