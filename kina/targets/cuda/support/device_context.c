// What a library holds on the GPU: a share of its primary context, the kernels, and the arena.
// After a failure in here, the next call goes on from where that one stopped.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "device_state.h"

struct kina_driver kina_driver;
struct kina_gpu kina_gpu;

// The driver is opened on first use, so the library loads without it. It is never closed: its
// threads outlive any library.
static int open_driver(void) {
  static int is_open;
  if (is_open) return 1;
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library)
    return kina_device_fail(KINA_NO_DEVICE, "the NVIDIA driver is not installed (%s)", dlerror());
#define FIND(name, ...)                            \
  if (!(kina_driver.name = dlsym(library, #name))) \
    return kina_device_fail(KINA_NO_DEVICE, "the NVIDIA driver is too old: it lacks " #name);
  DRIVER_FUNCTIONS(FIND)
  return is_open = 1;
}

static int choose_gpu(void) {
  int count;
  if (!TRY_OR(KINA_NO_DEVICE, cuInit, 0) || !TRY(cuDeviceGetCount, &count)) return 0;
  const char *choice = getenv("KINA_GPU");
  if (!choice || !*choice) choice = "0";
  char *end;
  const unsigned long ordinal = strtoul(choice, &end, 10);
  if (*choice < '0' || *choice > '9' || *end || ordinal >= (unsigned long)count)
    return kina_device_fail(KINA_NO_DEVICE, "KINA_GPU is `%s`, and must be a number below %d",
                            choice, count);
  kina_gpu.ordinal = ordinal;
  return TRY_OR(KINA_NO_DEVICE, cuDeviceGet, &kina_gpu.device, ordinal);
}

static int can_run_kernels(void) {
  int major, minor;
  const int device = kina_gpu.device, built = kina_device_architecture;
  if (!TRY(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device) ||
      !TRY(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device))
    return 0;
  if (kina_device_is_specific ? 10 * major + minor == built : 10 * major + minor >= built) return 1;
  return kina_device_fail(KINA_NO_DEVICE,
                          "the GPU is sm_%d%d, and this library was built with --gpu-arch sm_%d%s",
                          major, minor, built, kina_device_is_specific ? "a" : "");
}

// `cudaDeviceReset` frees all that a context holds. The driver never gives a buffer's id again.
static int was_reset(void) {
  if (!kina_gpu.control_id) return 0;
  unsigned long long id = 0;
  const unsigned result =
      kina_driver.cuPointerGetAttribute(&id, CU_POINTER_ATTRIBUTE_BUFFER_ID, kina_gpu.control);
  if (result == CUDA_ERROR_INVALID_VALUE || result == CUDA_ERROR_INVALID_CONTEXT ||
      result == CUDA_ERROR_CONTEXT_IS_DESTROYED)
    return 1;
  return kina_device_succeeded(result, "cuPointerGetAttribute", KINA_DEVICE_FAILED) &&
         id != kina_gpu.control_id;
}

static void forget_context(void) {
  kina_device_forget_graphs(0);
  free(kina_gpu.modules), free(kina_gpu.kernels), free(kina_gpu.checked_leaves);
  kina_gpu = (struct kina_gpu){.status = kina_gpu.status};
}

static int join_context(void) {
  struct CUctx_st *context;
  if (!open_driver() || !choose_gpu() || !can_run_kernels() ||
      !TRY(cuDevicePrimaryCtxRetain, &context, kina_gpu.device))
    return 0;
  kina_gpu.context = context;
  return 1;
}

int kina_device_push_context(void) {
  if (kina_gpu.context) {
    struct CUctx_st *popped;
    const unsigned result = kina_driver.cuCtxPushCurrent_v2(kina_gpu.context);
    if (result != CUDA_ERROR_CONTEXT_IS_DESTROYED) {
      if (!kina_device_succeeded(result, "cuCtxPushCurrent_v2", KINA_DEVICE_FAILED)) return 0;
      if (!was_reset()) return 1;
      TRY(cuCtxPopCurrent_v2, &popped);
    }
    TRY(cuDevicePrimaryCtxRelease_v2, kina_gpu.device);  // a reset keeps the count of users
    forget_context();
  }
  return join_context() && TRY(cuCtxPushCurrent_v2, kina_gpu.context);
}

static int allocate(device_address *memory, size_t bytes) {
  device_address fresh;
  if (*memory || !bytes) return 1;
  const unsigned result = kina_driver.cuMemAlloc_v2(&fresh, bytes);
  if (result == CUDA_ERROR_OUT_OF_MEMORY)
    return kina_device_fail(KINA_OUT_OF_MEMORY, "cuMemAlloc_v2 found no room for %zu bytes", bytes);
  if (!kina_device_succeeded(result, "cuMemAlloc_v2", KINA_DEVICE_FAILED)) return 0;
  *memory = fresh;
  return 1;
}

// A driver has many codes for what it cannot load, and may put the loading off until a later step.
static int was_accepted(unsigned result, const char *function) {
  if (!result || result == CUDA_ERROR_OUT_OF_MEMORY)
    return kina_device_succeeded(result, function, KINA_OUT_OF_MEMORY);
  char other_build[32] = "KINA_GPU_TILES=0";
  if (kina_device_is_specific)
    snprintf(other_build, sizeof other_build, "--gpu-arch sm_%d", kina_device_architecture);
  return kina_device_fail(KINA_NO_DEVICE,
                          "the NVIDIA driver refused this library's kernels (%s gave %s): update "
                          "the driver, or build with %s",
                          function, kina_device_error_name(result), other_build);
}

#define TRY_TO_LOAD(function, ...) was_accepted(kina_driver.function(__VA_ARGS__), #function)

static int load_kernel(int64_t number) {
  const kina_kernel *kernel = &kina_device_kernels[number];
  const char *code = kernel->tile_module ? kernel->tile_module : kina_device_ptx;
  struct CUmod_st **module =
      &kina_gpu.modules[kernel->tile_module ? number : kina_device_kernel_count];
  if (!*module) {
    struct CUmod_st *loaded;
    if (!TRY_TO_LOAD(cuModuleLoadData, &loaded, code)) return 0;
    *module = loaded;
  }
  char name[32] = "kernel";
  if (!kernel->tile_module) snprintf(name, sizeof name, "kernel_%lld", (long long)number);
  return TRY_TO_LOAD(cuModuleGetFunction, &kina_gpu.kernels[number], *module, name) &&
         (!kernel->tile_module ||
          TRY_TO_LOAD(cuFuncSetAttribute, kina_gpu.kernels[number],
                      CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel->shared_bytes));
}

static int make_mailbox(size_t bytes) {
  if (!allocate(&kina_gpu.control, bytes) ||
      !TRY(cuPointerGetAttribute, &kina_gpu.control_id, CU_POINTER_ATTRIBUTE_BUFFER_ID,
           kina_gpu.control))
    return 0;
  if (!kina_gpu.mailbox) {
    void *pinned;
    if (!TRY(cuMemHostAlloc, &pinned, bytes, CU_MEMHOSTALLOC_DEVICEMAP)) return 0;
    kina_gpu.mailbox = pinned;
  }
  return TRY(cuMemHostGetDevicePointer_v2, &kina_gpu.mailbox_on_device, kina_gpu.mailbox, 0);
}

int kina_device_load_program(void) {
  if (kina_gpu.is_loaded) return 1;
  size_t leaves = 1;
  for (const kina_export *function = kina_exports; function->body; function++)
    if (leaves < (size_t)function->parameter_count + function->result_count)
      leaves = function->parameter_count + function->result_count;
  const size_t kernels = kina_device_kernel_count + 1;
  if (!kina_gpu.modules) kina_gpu.modules = calloc(kernels, sizeof *kina_gpu.modules);
  if (!kina_gpu.kernels) kina_gpu.kernels = calloc(kernels, sizeof *kina_gpu.kernels);
  if (!kina_gpu.checked_leaves) kina_gpu.checked_leaves = calloc(leaves, sizeof(char *));
  if (!kina_gpu.modules || !kina_gpu.kernels || !kina_gpu.checked_leaves)
    return kina_device_fail(KINA_OUT_OF_MEMORY, "the host has no memory left");
  if (!make_mailbox(sizeof(kina_mailbox) + leaves * KERNEL_ALIGNMENT)) return 0;
  for (int64_t number = 0; number < kina_device_kernel_count; number++)
    if (!load_kernel(number)) return 0;
  if (!kina_gpu.capture_stream) {
    struct CUstream_st *stream;
    if (!TRY(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING)) return 0;
    kina_gpu.capture_stream = stream;
  }
  const size_t bytes = kina_device_constant_bytes;
  if (!allocate(&kina_gpu.scratch, kina_device_scratch_bytes) ||
      !allocate(&kina_gpu.constants, bytes) ||
      (bytes && !TRY(cuMemcpyHtoD_v2, kina_gpu.constants, kina_device_constants, bytes)))
    return 0;
  return kina_gpu.is_loaded = 1;
}

int kina_device_reserve_arena(size_t bytes) {
  if (bytes <= kina_gpu.arena_bytes) return 1;
  const device_address old = kina_gpu.arena;
  kina_gpu.arena = kina_gpu.arena_bytes = 0;
  kina_device_forget_graphs(1);
  if ((old && !TRY(cuMemFree_v2, old)) || !allocate(&kina_gpu.arena, bytes)) return 0;
  kina_gpu.arena_bytes = bytes;
  return 1;
}

static void free_resources(void) {
  kina_device_forget_graphs(1);
  const device_address buffers[] = {kina_gpu.arena, kina_gpu.constants, kina_gpu.scratch,
                                    kina_gpu.control};
  for (size_t i = 0; i < sizeof buffers / sizeof *buffers; i++)
    if (buffers[i]) TRY(cuMemFree_v2, buffers[i]);
  for (int64_t i = 0; kina_gpu.modules && i <= kina_device_kernel_count; i++)
    if (kina_gpu.modules[i]) TRY(cuModuleUnload, kina_gpu.modules[i]);
  if (kina_gpu.mailbox) TRY(cuMemFreeHost, kina_gpu.mailbox);
  if (kina_gpu.capture_stream) TRY(cuStreamDestroy_v2, kina_gpu.capture_stream);
}

// Nobody is left to tell of a failure, and at exit the driver may have gone first.
void kina_device_unload(void) {
  if (kina_gpu.context && TRY(cuCtxPushCurrent_v2, kina_gpu.context)) {
    if (!was_reset()) free_resources();
    TRY(cuCtxPopCurrent_v2, &kina_gpu.context);
    TRY(cuDevicePrimaryCtxRelease_v2, kina_gpu.device);
  }
  forget_context();
}
