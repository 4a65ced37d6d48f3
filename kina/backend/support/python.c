// Makes each export a built-in function of Python that takes NumPy arrays as they are. It needs no
// link to Python or NumPy, since `kina/runtime/native.py` passes in the few things that it uses.
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "entry.h"

// These are there only in a process that runs Python, and are used only after `kina.load`.
__attribute__((weak)) int PyGILState_Ensure(void), PyErr_CheckSignals(void);
__attribute__((weak)) void PyGILState_Release(int), PyErr_Fetch(void **, void **, void **),
    PyErr_Restore(void *, void *, void *);

// What follows the header in an ndarray. It is part of NumPy's binary interface.
typedef struct {
  char *data;
  int rank;
  const int64_t *sizes, *strides;
  const void *base, *dtype;
  int flags;
} array;

enum { MILLISECONDS_BETWEEN_SIGNAL_CHECKS = 50, RAISE_INTERRUPTION = -1 };

typedef struct {
  const kina_export *function;
  const char *const *objects;
  void *thread;
} arguments;

static void *call_export(const char *self, const char *const *objects, ptrdiff_t count);

struct {
  void *(*call)(const char *, const char *const *, ptrdiff_t);
  // Python fills in the rest.
  size_t header_bytes;  // of every object; the header ends with the object's type
  const void *array_type;
  void *(*new_int)(long);
  void *(*release_gil)(void);
  void (*acquire_gil)(void *thread);
  const void *dtypes[KINA_DTYPE_COUNT];
} kina_python = {.call = call_export};

static const array *array_at(const arguments *given, int32_t index, const kina_leaf *leaf) {
  const array *fields = (const array *)(given->objects[index] + kina_python.header_bytes);
  const int is_array = ((const void *const *)fields)[-1] == kina_python.array_type;
  return is_array && fields->rank == leaf->rank ? fields : NULL;
}

static const int64_t *shape_of_array(const void *context, int32_t index, const kina_leaf *leaf) {
  const array *fields = array_at(context, index, leaf);
  return fields ? fields->sizes : NULL;
}

// `is_ready` of `kina/runtime/arguments.py`. The compiler wrote `leaf` from the parameter's type.
static int locate_array(const void *context, int32_t index, const kina_leaf *leaf, char **data) {
  const arguments *given = context;
  const array *fields = array_at(given, index, leaf);
  int wanted = index < given->function->parameter_count ? KINA_ARGUMENT_FLAGS : KINA_RESULT_FLAGS;
  if (!fields || fields->dtype != kina_python.dtypes[leaf->dtype] ||
      (fields->flags & wanted) != wanted)
    return 0;
  for (int axis = 0; axis < leaf->rank; axis++)
    if (fields->sizes[axis] != leaf->sizes[axis]) return 0;
  *data = fields->data;
  return 1;
}

static void release_gil(void *context) {
  ((arguments *)context)->thread = kina_python.release_gil();
}

// The exception of the signal handler that stopped a call. Only the main thread runs handlers.
static void *interruption[3];

static int is_interrupted(void) {
  static _Thread_local int64_t next_check;
  struct timespec time;
  if (!kina_python.header_bytes || clock_gettime(CLOCK_MONOTONIC_COARSE, &time)) return 0;
  const int64_t now = time.tv_sec * 1000 + time.tv_nsec / 1000000;
  if (now < next_check) return 0;
  next_check = now + MILLISECONDS_BETWEEN_SIGNAL_CHECKS;
  if (syscall(SYS_gettid) != getpid()) return 0;
  const int state = PyGILState_Ensure(), has_raised = PyErr_CheckSignals() != 0;
  if (has_raised) PyErr_Fetch(&interruption[0], &interruption[1], &interruption[2]);
  PyGILState_Release(state);
  return has_raised;
}

__attribute__((constructor)) static void watch_for_signals(void) {
  kina_is_interrupted = PyErr_CheckSignals ? is_interrupted : NULL;
}

// `self` is an array that starts with the export's index. Unless there is a plain, dense array of
// the right type for each leaf, nothing runs and the code is KINA_BAD_DESCRIPTOR.
static void *call_export(const char *self, const char *const *objects, ptrdiff_t count) {
  const array *row = (const array *)(self + kina_python.header_bytes);
  const int64_t index = *(const int64_t *)row->data;
  if (index == RAISE_INTERRUPTION) {
    PyErr_Restore(interruption[0], interruption[1], interruption[2]);
    return NULL;
  }
  static const kina_caller python = {locate_array, shape_of_array, release_gil};
  arguments given = {&kina_exports[index], objects, NULL};
  int32_t status = KINA_BAD_DESCRIPTOR;
  if (count == given.function->parameter_count + given.function->result_count)
    status = kina_enter(given.function, &python, &given);
  if (given.thread) kina_python.acquire_gil(given.thread);
  return kina_python.new_int(status);
}
