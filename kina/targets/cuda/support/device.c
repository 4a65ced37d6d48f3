// Runs bodies that use the GPU. The driver is opened on first use, so the library loads without it.
// All work goes to the legacy default stream of the first GPU's primary context, and a call returns
// when it is done. The tables come from `kina/targets/cuda/calls.py`.
#include "device.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "device_driver.h"

#define AS_ENUMERATOR(name, value) name = value,
enum { DRIVER_CONSTANTS(AS_ENUMERATOR) ALIGNMENT = 256 };

#define AS_FIELD(name, ...) unsigned (*name)(__VA_ARGS__);
static struct {
  DRIVER_FUNCTIONS(AS_FIELD)
} driver;

// One call at a time has all of this, since there is one arena.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
  int has_driver, device;
  struct CUctx_st *context;
  struct CUmod_st *module;
  struct CUfunc_st **kernels;
  device_address constants, arena;
  size_t arena_bytes;
  int is_ready;
  int32_t status;  // of the first failure in this call
} gpu;

static atomic_int owner;  // the process that opened the driver
static _Thread_local char failure[256];

// Keeps the first failure of a call, and gives 0.
__attribute__((format(printf, 2, 3))) static int fail(int32_t status, const char *format, ...) {
  if (gpu.status) return 0;
  gpu.status = status;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(failure, sizeof failure, format, arguments);
  va_end(arguments);
  return 0;
}

static int succeeded(unsigned result, const char *function, int32_t status) {
  if (!result) return 1;
  const char *name;
  if (driver.cuGetErrorName(result, &name)) name = "an unknown error";
  if (result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION)
    return fail(KINA_NO_DEVICE, "the NVIDIA driver is too old for these kernels (%s)", name);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) status = KINA_OUT_OF_MEMORY;
  return fail(status, "%s gave %s", function, name);
}

#define TRY_OR(status, function, ...) succeeded(driver.function(__VA_ARGS__), #function, status)
#define TRY(...) TRY_OR(KINA_DEVICE_FAILED, __VA_ARGS__)

// The driver is never closed: its threads outlive any library.
static int open_driver(void) {
  if (gpu.has_driver) return 1;
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) return fail(KINA_NO_DEVICE, "the NVIDIA driver is not installed (%s)", dlerror());
#define FIND(name, ...)                       \
  if (!(driver.name = dlsym(library, #name))) \
    return fail(KINA_NO_DEVICE, "the NVIDIA driver is too old: it lacks " #name);
  DRIVER_FUNCTIONS(FIND)
  return gpu.has_driver = 1;
}

static int join_context(void) {
  if (gpu.context) return 1;
  int major, minor;
  if (!open_driver() || !TRY_OR(KINA_NO_DEVICE, cuInit, 0) ||
      !TRY_OR(KINA_NO_DEVICE, cuDeviceGet, &gpu.device, 0) ||
      !TRY(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
           gpu.device) ||
      !TRY(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, gpu.device))
    return 0;
  if (10 * major + minor < kina_device_architecture)
    return fail(KINA_NO_DEVICE,
                "the GPU is sm_%d%d, and this library was built with --gpu-arch sm_%d", major,
                minor, kina_device_architecture);
  struct CUctx_st *context;
  if (!TRY(cuDevicePrimaryCtxRetain, &context, gpu.device)) return 0;
  gpu.context = context;
  return 1;
}

static int allocate(device_address *memory, size_t bytes) {
  device_address fresh;
  if (!TRY(cuMemAlloc_v2, &fresh, bytes)) return 0;
  *memory = fresh;
  return 1;
}

// After a failure, the next call goes on from where this one stopped.
static int load_program(void) {
  if (gpu.is_ready) return 1;
  if (!gpu.module) {
    struct CUmod_st *module;
    if (!TRY(cuModuleLoadData, &module, kina_device_ptx)) return 0;
    gpu.module = module;
  }
  if (!gpu.kernels && !(gpu.kernels = calloc(kina_device_kernel_count + 1, sizeof *gpu.kernels)))
    return fail(KINA_OUT_OF_MEMORY, "the host has no memory left");
  for (int64_t number = 0; number < kina_device_kernel_count; number++) {
    char name[32];
    snprintf(name, sizeof name, "kernel_%lld", (long long)number);
    if (!TRY(cuModuleGetFunction, &gpu.kernels[number], gpu.module, name)) return 0;
  }
  const size_t bytes = kina_device_constant_bytes;
  if (bytes && !gpu.constants && !allocate(&gpu.constants, bytes)) return 0;
  if (bytes && !TRY(cuMemcpyHtoD_v2, gpu.constants, kina_device_constants, bytes)) return 0;
  return gpu.is_ready = 1;
}

static int reserve_arena(size_t bytes) {
  if (bytes <= gpu.arena_bytes) return 1;
  const device_address old = gpu.arena;
  gpu.arena = gpu.arena_bytes = 0;
  if ((old && !TRY(cuMemFree_v2, old)) || !allocate(&gpu.arena, bytes)) return 0;
  gpu.arena_bytes = bytes;
  return 1;
}

// A kernel that touched host memory would ruin the context for the whole process.
static int leaves_are_on_device(const kina_export *function, char **slots) {
  for (int32_t index = 0; index < function->parameter_count + function->result_count; index++) {
    if (!function->leaves[index].on_device || !function->leaves[index].bytes) continue;
    unsigned type = 0;
    const unsigned result = driver.cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                                         (device_address)slots[index]);
    if (result && result != CUDA_ERROR_INVALID_VALUE)
      return succeeded(result, "cuPointerGetAttribute", KINA_DEVICE_FAILED);
    if (type != CU_MEMORYTYPE_DEVICE)
      return fail(KINA_BAD_DESCRIPTOR, "leaf %d is not in the GPU's memory", index);
  }
  return 1;
}

static size_t aligned(size_t bytes) { return bytes + -bytes % ALIGNMENT; }

// Parameters that results would overwrite too early are copied to the end of the arena.
static int prepare(const kina_export *function, char **slots, const int32_t *copied,
                   int32_t count) {
  size_t used = aligned(function->device_arena_bytes), needed = used;
  for (int32_t i = 0; i < count; i++)
    if (function->leaves[copied[i]].on_device) needed += aligned(function->leaves[copied[i]].bytes);
  if (!leaves_are_on_device(function, slots) || !load_program() || !reserve_arena(needed)) return 0;
  for (int32_t i = 0; i < count; i++) {
    const kina_leaf *leaf = &function->leaves[copied[i]];
    if (!leaf->on_device) continue;
    if (!TRY(cuMemcpyDtoD_v2, gpu.arena + used, (device_address)slots[copied[i]], leaf->bytes))
      return 0;
    slots[copied[i]] = (char *)(gpu.arena + used);
    used += aligned(leaf->bytes);
  }
  char **after_leaves = slots + function->parameter_count + function->result_count;
  after_leaves[1] = (char *)gpu.arena;
  after_leaves[2] = (char *)gpu.constants;
  return 1;
}

int32_t kina_run_on_device(const kina_export *function, kina_call *call, char **slots,
                           const int32_t *copied, int32_t copy_count, kina_runner *run) {
  int first = 0;
  if (!atomic_compare_exchange_strong(&owner, &first, getpid()) && first != getpid()) {
    snprintf(failure, sizeof failure,
             "a child of fork cannot use the GPU that its parent has used");
    return KINA_NO_DEVICE;  // and the lock may be held for ever
  }
  pthread_mutex_lock(&lock);
  int32_t status = gpu.status = KINA_OK;
  failure[0] = 0;
  if (join_context() && TRY(cuCtxPushCurrent_v2, gpu.context)) {
    if (prepare(function, slots, copied, copy_count)) status = run(function->body, call, slots);
    struct CUctx_st *popped;
    TRY(cuStreamSynchronize, NULL);  // after an error too, since the caller may free its buffers
    TRY(cuCtxPopCurrent_v2, &popped);
  }
  if (gpu.status) status = gpu.status;
  pthread_mutex_unlock(&lock);
  return status;
}

// The steps of a body. One that fails leaves by the way of an index error, with `gpu.status` set.

typedef struct {
  int64_t slot, offset;
} place;

typedef struct {
  int64_t bytes;
  place source, target;
} copy_table;

typedef struct {
  int64_t kernel, blocks, threads, operands;
  place places[];
} launch_table;

static char *on_host(char **slots, place at) { return slots[at.slot] + at.offset; }

static device_address on_device(char **slots, place at) {
  return (device_address)slots[at.slot] + at.offset;
}

void kina_device_launch(kina_call *call, char **slots, const launch_table *table) {
  device_address addresses[table->operands];
  void *parameters[table->operands];
  for (int64_t i = 0; i < table->operands; i++) {
    addresses[i] = on_device(slots, table->places[i]);
    parameters[i] = &addresses[i];
  }
  if (!TRY(cuLaunchKernel, gpu.kernels[table->kernel], table->blocks, 1, 1, table->threads, 1, 1, 0,
           NULL, parameters, NULL))
    kina_index_error(call);
}

void kina_device_upload(kina_call *call, char **slots, const copy_table *table) {
  if (!TRY(cuMemcpyHtoD_v2, on_device(slots, table->target), on_host(slots, table->source),
           table->bytes))
    kina_index_error(call);
}

void kina_device_download(kina_call *call, char **slots, const copy_table *table) {
  if (!TRY(cuMemcpyDtoH_v2, on_host(slots, table->target), on_device(slots, table->source),
           table->bytes))
    kina_index_error(call);
}

void kina_device_copy(kina_call *call, char **slots, const copy_table *table) {
  const device_address source = on_device(slots, table->source),
                       target = on_device(slots, table->target);
  if (source == target) return;  // the caller passed a parameter as its own result
  if (!TRY(cuMemcpyDtoD_v2, target, source, table->bytes)) kina_index_error(call);
}

void kina_device_wait(kina_call *call, char **slots) {
  (void)slots;
  if (!TRY(cuStreamSynchronize, NULL)) kina_index_error(call);
}

// For `kina/runtime/cuda/function.py`, which has checked the types of the leaves.

static int locate_address(const void *addresses, int32_t index, const kina_leaf *leaf,
                          char **data) {
  *data = ((char *const *)addresses)[index];
  return !leaf->bytes || (*data && !((uintptr_t)*data & (leaf->itemsize - 1)));
}

int32_t kina_device_call(int64_t export_index, void *addresses) {
  failure[0] = 0;
  return kina_enter(&kina_exports[export_index], locate_address, NULL, addresses);
}

// Why this thread's last call failed, if the device had to do with it.
const char *kina_device_failure(void) { return failure; }

// Nobody is left to tell of a failure, and at exit the driver may have gone first.
__attribute__((destructor)) static void leave_context(void) {
  if (atomic_load(&owner) != getpid() || pthread_mutex_trylock(&lock)) return;
  if (gpu.context && TRY(cuCtxPushCurrent_v2, gpu.context)) {
    if (gpu.arena) TRY(cuMemFree_v2, gpu.arena);
    if (gpu.constants) TRY(cuMemFree_v2, gpu.constants);
    if (gpu.module) TRY(cuModuleUnload, gpu.module);
    TRY(cuCtxPopCurrent_v2, &gpu.context);
    TRY(cuDevicePrimaryCtxRelease_v2, gpu.device);
  }
  free(gpu.kernels);
  gpu = (__typeof__(gpu)){0};
  pthread_mutex_unlock(&lock);
}
