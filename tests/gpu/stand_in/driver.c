// The driver's functions, strict about contexts, ranges and launch limits.
//
// Device addresses lie in a range that the host cannot touch, and their bytes are kept elsewhere.
// As on a GPU, a kernel's fault is reported by the next call that waits.
#include <dlfcn.h>
#include <elf.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "device_driver.h"
#include "stand_in.h"

#define AS_PROTOTYPE(name, ...) unsigned name(__VA_ARGS__);
DRIVER_FUNCTIONS(AS_PROTOTYPE)

#define OTHER_ERRORS(C) \
  C(CUDA_ERROR_NOT_INITIALIZED, 3) C(CUDA_ERROR_NO_DEVICE, 100)                                    \
  C(CUDA_ERROR_INVALID_IMAGE, 200) C(CUDA_ERROR_UNSUPPORTED_PTX_VERSION, 222)                      \
  C(CUDA_ERROR_INVALID_PTX, 218) C(CUDA_ERROR_INVALID_HANDLE, 400) C(CUDA_ERROR_NOT_FOUND, 500)    \
  C(CUDA_ERROR_ILLEGAL_ADDRESS, 700) C(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, 900)                 \
  C(CUDA_ERROR_UNKNOWN, 999)
#define AS_ENUMERATOR(name, value) name = value,
enum { DRIVER_CONSTANTS(AS_ENUMERATOR) OTHER_ERRORS(AS_ENUMERATOR) };
enum { GPUS = 2, MOST_ALLOCATIONS = 8192, PINNED = -1 };

// What tests set and read.
int stand_in_architecture = 90;  // 0 is a driver with no GPU
int stand_in_calls_until_failure = -1;
int stand_in_error_of_loads;
int stand_in_runs_graphs = 1;
int stand_in_runs_kernels = 1;  // 0 leaves only the host's share of a call's time
int stand_in_launches, stand_in_allocations, stand_in_modules, stand_in_retains, stand_in_pushes;
int stand_in_graphs, stand_in_submissions, stand_in_waits;
char stand_in_fault[256];
// Runs a tile kernel's PTX, and gives 0 after writing `stand_in_fault` if it goes wrong.
int (*stand_in_emulate)(const char *module, char **parameters, int shared_bytes);

static struct CUctx_st {
  int is_destroyed;
  unsigned pending;
} primaries[GPUS];
static int is_initialised, resets;

// Every handle starts with the count of resets at its birth, after which it is worth nothing.
struct CUmod_st {
  int born;
  void *kernels;
  const char *ptx;
  kernel *tile;
};

typedef struct {
  const kernel *code;  // NULL for a copy, whose words are a target, a source and a size
  int is_upload;
  device_address *words;
  int dynamic_bytes;
} command;

struct CUgraph_st {
  int born, count;
  command *commands;
};

struct CUstream_st {
  int born;
  struct CUgraph_st *capture;
};

typedef struct {
  char *start;
  size_t bytes;
  int gpu;
  unsigned long long id;
} allocation;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local struct CUctx_st *contexts[8];
static _Thread_local int depth, is_capturing;
static char *addresses, *memory;
static allocation allocations[MOST_ALLOCATIONS];  // in order, within `addresses`

static void unlock(int *unused) { (void)unused, pthread_mutex_unlock(&lock); }

#define REQUIRE(condition, error) if (!(condition)) return error
#define LOCKED()                                                                           \
  __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&lock);                   \
  REQUIRE(stand_in_calls_until_failure < 0 || stand_in_calls_until_failure--, CUDA_ERROR_UNKNOWN)
#define INITIALISED() LOCKED(); REQUIRE(is_initialised, CUDA_ERROR_NOT_INITIALIZED)
#define CURRENT contexts[depth - 1]
#define IN_CONTEXT()                                               \
  INITIALISED();                                                   \
  REQUIRE(depth && stand_in_retains, CUDA_ERROR_INVALID_CONTEXT); \
  REQUIRE(!CURRENT->is_destroyed, CUDA_ERROR_CONTEXT_IS_DESTROYED)
#define OUTSIDE_CAPTURE() IN_CONTEXT(); REQUIRE(!is_capturing, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
#define ALIVE(handle) REQUIRE((handle) && *(int *)(handle) == resets, CUDA_ERROR_INVALID_HANDLE)

static allocation *allocation_of(device_address address, size_t bytes) {
  int low = 0, high = stand_in_allocations;
  while (low < high) {
    const int middle = (low + high) / 2;
    if (allocations[middle].start <= (char *)address) low = middle + 1;
    else high = middle;
  }
  allocation *last = allocations + low - 1;
  return low && (char *)address + bytes <= last->start + last->bytes ? last : NULL;
}

// Where the bytes at a device address are kept, or NULL unless one allocation has them all.
static char *bytes_at(device_address address, size_t bytes) {
  return allocation_of(address, bytes) ? memory + ((char *)address - addresses) : NULL;
}

static unsigned wait(void) {
  const unsigned error = CURRENT->pending;
  CURRENT->pending = 0, stand_in_waits++;
  return error;
}

unsigned cuGetErrorName(unsigned error, const char **name) {
  *name = NULL;
#define NAME(each, value) if (error == value && !strncmp(#each, "CUDA_", 5)) *name = #each;
  DRIVER_CONSTANTS(NAME) OTHER_ERRORS(NAME)
  return *name ? 0 : CUDA_ERROR_INVALID_VALUE;
}

unsigned cuInit(unsigned flags) {
  LOCKED();
  REQUIRE(!flags, CUDA_ERROR_INVALID_VALUE);
  REQUIRE(stand_in_architecture, CUDA_ERROR_NO_DEVICE);
  if (is_initialised++) return 0;
  const int private = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  addresses = mmap(NULL, MEMORY_BYTES, PROT_NONE, private, -1, 0);
  memory = mmap(NULL, MEMORY_BYTES, PROT_READ | PROT_WRITE, private, -1, 0);
  return 0;
}

// 1000 times the major version, plus 10 times the minor. Other processes ask, so it is inherited.
unsigned cuDriverGetVersion(int *version) {
  LOCKED();
  *version = atoi(getenv("STAND_IN_VERSION") ?: "13000");
  return 0;
}

unsigned cuDeviceGetCount(int *count) {
  INITIALISED();
  *count = GPUS;
  return 0;
}

unsigned cuDeviceGet(int *device, int ordinal) {
  INITIALISED();
  *device = ordinal;
  return (unsigned)ordinal < GPUS ? 0 : CUDA_ERROR_INVALID_VALUE;
}

unsigned cuDeviceGetAttribute(int *value, unsigned attribute, int device) {
  INITIALISED();
  const int is_major = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
  REQUIRE(is_major || attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
          CUDA_ERROR_INVALID_VALUE);
  *value = is_major ? stand_in_architecture / 10 : stand_in_architecture % 10;
  return (unsigned)device < GPUS ? 0 : CUDA_ERROR_INVALID_VALUE;
}

unsigned cuDevicePrimaryCtxRetain(struct CUctx_st **context, int device) {
  INITIALISED();
  REQUIRE((unsigned)device < GPUS, CUDA_ERROR_INVALID_VALUE);
  *context = &primaries[device], primaries[device].is_destroyed = 0, stand_in_retains++;
  return 0;
}

unsigned cuDevicePrimaryCtxRelease_v2(int device) {
  INITIALISED();
  REQUIRE((unsigned)device < GPUS && stand_in_retains, CUDA_ERROR_INVALID_CONTEXT);
  stand_in_retains--;
  return 0;
}

// What `cudaDeviceReset` calls. Here it resets every GPU.
unsigned cuDevicePrimaryCtxReset_v2(int device) {
  INITIALISED();
  primaries[device].is_destroyed = 1, stand_in_allocations = 0, resets++;
  return 0;
}

unsigned cuCtxPushCurrent_v2(struct CUctx_st *context) {
  INITIALISED();
  REQUIRE(context >= primaries && context < primaries + GPUS && stand_in_retains,
          CUDA_ERROR_INVALID_CONTEXT);
  contexts[depth++] = context, __atomic_fetch_add(&stand_in_pushes, 1, __ATOMIC_RELAXED);
  return 0;
}

unsigned cuCtxPopCurrent_v2(struct CUctx_st **context) {
  REQUIRE(depth, CUDA_ERROR_INVALID_CONTEXT);
  *context = contexts[--depth], __atomic_fetch_sub(&stand_in_pushes, 1, __ATOMIC_RELAXED);
  LOCKED();
  return 0;
}

unsigned cuStreamSynchronize(struct CUstream_st *stream) {
  OUTSIDE_CAPTURE();
  return stream ? CUDA_ERROR_INVALID_VALUE : wait();
}

unsigned cuCtxSynchronize(void) { return cuStreamSynchronize(NULL); }

static unsigned allocate(device_address *address, size_t bytes, int gpu) {
  static unsigned long long ids;
  REQUIRE(bytes, CUDA_ERROR_INVALID_VALUE);
  char *start = addresses;
  int i = 0;
  for (; i < stand_in_allocations && start + bytes > allocations[i].start; i++)
    start = allocations[i].start + (allocations[i].bytes + 255) / 256 * 256;
  REQUIRE(bytes <= (size_t)(addresses + MEMORY_BYTES - start), CUDA_ERROR_OUT_OF_MEMORY);
  REQUIRE(stand_in_allocations < MOST_ALLOCATIONS, CUDA_ERROR_OUT_OF_MEMORY);
  memmove(allocations + i + 1, allocations + i, (stand_in_allocations++ - i) * sizeof(allocation));
  allocations[i] = (allocation){start, bytes, gpu, ++ids};
  memset(memory + (start - addresses), 0xFF, bytes);  // NaNs, for whatever reads it unwritten
  *address = (device_address)start;
  return 0;
}

static unsigned release(device_address address, int is_pinned) {
  allocation *found = allocation_of(address, 1);
  REQUIRE(found && found->start == (char *)address && (found->gpu == PINNED) == is_pinned,
          CUDA_ERROR_INVALID_VALUE);
  memmove(found, found + 1, (allocations + --stand_in_allocations - found) * sizeof(allocation));
  return 0;
}

static device_address mapped(const void *pinned) {
  return (device_address)(addresses + ((const char *)pinned - memory));
}

unsigned cuMemAlloc_v2(device_address *address, size_t bytes) {
  OUTSIDE_CAPTURE();
  return allocate(address, bytes, CURRENT - primaries);
}

unsigned cuMemFree_v2(device_address address) {
  OUTSIDE_CAPTURE();
  return release(address, 0);
}

unsigned cuMemHostAlloc(void **pinned, size_t bytes, unsigned flags) {
  OUTSIDE_CAPTURE();
  REQUIRE(flags == CU_MEMHOSTALLOC_DEVICEMAP, CUDA_ERROR_INVALID_VALUE);
  device_address address;
  return allocate(&address, bytes, PINNED) ?: (*pinned = bytes_at(address, bytes), 0);
}

unsigned cuMemHostGetDevicePointer_v2(device_address *address, void *pinned, unsigned flags) {
  IN_CONTEXT();
  return flags || !allocation_of(*address = mapped(pinned), 1) ? CUDA_ERROR_INVALID_VALUE : 0;
}

unsigned cuMemFreeHost(void *pinned) {
  OUTSIDE_CAPTURE();
  return release(mapped(pinned), 1);
}

unsigned cuPointerGetAttribute(void *value, unsigned attribute, device_address address) {
  INITIALISED();
  const allocation *found = allocation_of(address, 1);
  REQUIRE(found && found->gpu != PINNED, CUDA_ERROR_INVALID_VALUE);
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: return *(unsigned *)value = CU_MEMORYTYPE_DEVICE, 0;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: return *(int *)value = found->gpu, 0;
    case CU_POINTER_ATTRIBUTE_BUFFER_ID: return *(unsigned long long *)value = found->id, 0;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}

static unsigned copy(char *target, const char *source, size_t bytes) {
  REQUIRE(target && source && (target + bytes <= source || source + bytes <= target),
          CUDA_ERROR_INVALID_VALUE);
  memcpy(target, source, bytes);
  return 0;
}

unsigned cuMemcpyHtoD_v2(device_address target, const void *source, size_t bytes) {
  OUTSIDE_CAPTURE();
  return copy(bytes_at(target, bytes), source, bytes);
}

unsigned cuMemcpyDtoH_v2(void *target, device_address source, size_t bytes) {
  OUTSIDE_CAPTURE();
  return wait() ?: copy(target, bytes_at(source, bytes), bytes);
}

unsigned cuMemcpyDtoD_v2(device_address target, device_address source, size_t bytes) {
  OUTSIDE_CAPTURE();
  return copy(bytes_at(target, bytes), bytes_at(source, bytes), bytes);
}

// The tables of sections and of segments are the last that a cubin has.
static const char *after_cubin(const Elf64_Ehdr *header) {
  const size_t sections = header->e_shoff + header->e_shnum * header->e_shentsize,
               segments = header->e_phoff + header->e_phnum * header->e_phentsize;
  return (const char *)header + (sections > segments ? sections : segments);
}

// A comment stands before PTX, or after a cubin. It names the same kernels, built for the CPU, or
// else gives the fields of a tile kernel's `kernel`, whose PTX follows.
unsigned cuModuleLoadData(struct CUmod_st **module, const void *code) {
  OUTSIDE_CAPTURE();
  REQUIRE(!stand_in_error_of_loads, stand_in_error_of_loads);
  if (!memcmp(code, ELFMAG, SELFMAG)) code = after_cubin(code);
  struct CUmod_st loaded = {resets, .ptx = code};
  char name[256], path[4096], *rest;
  long threads, blocks, count;
  int used;
  if (sscanf(code, "// tile: %ld %ld %ld%n", &threads, &blocks, &count, &used) == 3) {
    loaded.tile = calloc(1, sizeof(kernel) + (count + 1) * sizeof(region));
    *loaded.tile = (kernel){NULL, {.tile_module = code}, threads, blocks, count, count};
    rest = (char *)code + used;
    for (long i = 0; i < count; i++) loaded.tile->regions[i].bytes = strtol(rest, &rest, 10);
  } else {
    REQUIRE(sscanf(code, "// stand-in: %255[^\n]", name) == 1, CUDA_ERROR_INVALID_PTX);
    snprintf(path, sizeof path, "%s/%s", getenv("STAND_IN_KERNELS"), name);
    REQUIRE((loaded.kernels = dlopen(path, RTLD_NOW)), CUDA_ERROR_INVALID_PTX);
  }
  *module = memcpy(malloc(sizeof loaded), &loaded, sizeof loaded), stand_in_modules++;
  return 0;
}

unsigned cuModuleUnload(struct CUmod_st *module) {
  OUTSIDE_CAPTURE();
  ALIVE(module);
  free(module->tile), free(module), stand_in_modules--;
  return 0;
}

struct CUfunc_st {
  int born, most_dynamic_bytes;
  const kernel *code;
};

unsigned cuModuleGetFunction(struct CUfunc_st **function, struct CUmod_st *module,
                             const char *name) {
  IN_CONTEXT();
  ALIVE(module);
  const kernel *code = module->tile;
  if (code) {
    REQUIRE(!strcmp(name, "kernel"), CUDA_ERROR_NOT_FOUND);
  } else {
    char text[80];
    snprintf(text, sizeof text, ".visible .entry %s(", name);
    REQUIRE(strstr(module->ptx, text), CUDA_ERROR_NOT_FOUND);
    snprintf(text, sizeof text, "about_%s", name);
    REQUIRE((code = dlsym(module->kernels, text)), CUDA_ERROR_NOT_FOUND);
  }
  *function = malloc(sizeof **function);
  **function = (struct CUfunc_st){resets, MOST_SHARED_BYTES, code};
  return 0;
}

unsigned cuFuncSetAttribute(struct CUfunc_st *function, unsigned attribute, int value) {
  IN_CONTEXT();
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= 227 << 10,
          CUDA_ERROR_INVALID_VALUE);
  function->most_dynamic_bytes = value;
  return 0;
}

static unsigned run(command what) {
  const kernel *code = what.code;
  const device_address *words = what.words;
  if (!code) {
    const device_address source = what.is_upload ? mapped((void *)words[1]) : words[1];
    return copy(bytes_at(words[0], words[2]), bytes_at(source, words[2]), words[2]);
  }
  stand_in_launches++;
  char *pointers[code->parameter_count + 1];
  const char *fault = NULL;
  for (int64_t i = 0; i < code->parameter_count; i++)
    if (!(pointers[i] = bytes_at(words[i], code->regions[i].bytes)) && code->regions[i].bytes)
      fault = "an operand out of bounds";
  if (CURRENT->pending) return 0;
  if (!fault && code->enter) fault = run_kernel(code, pointers, memory);
  if (fault) snprintf(stand_in_fault, sizeof stand_in_fault, "%s", fault);
  if (fault || (!code->enter && !stand_in_emulate(code->tile_module, pointers, what.dynamic_bytes)))
    CURRENT->pending = CUDA_ERROR_ILLEGAL_ADDRESS;
  return 0;
}

// Work runs at once on the default stream. Kina uses another only to capture it.
static unsigned submit(struct CUstream_st *stream, command what, size_t words) {
  if (!stream) {
    REQUIRE(!is_capturing, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    return stand_in_submissions++, stand_in_runs_kernels ? run(what) : 0;
  }
  struct CUgraph_st *graph = stream->capture;
  REQUIRE(graph, CUDA_ERROR_INVALID_VALUE);
  what.words = memcpy(malloc(words * 8 + 1), what.words, words * 8);
  graph->commands = realloc(graph->commands, ++graph->count * sizeof what);
  graph->commands[graph->count - 1] = what;
  return 0;
}

unsigned cuMemcpyDtoDAsync_v2(device_address target, device_address source, size_t bytes,
                              struct CUstream_st *stream) {
  IN_CONTEXT();
  return submit(stream, (command){NULL, 0, (device_address[]){target, source, bytes}}, 3);
}

unsigned cuMemcpyHtoDAsync_v2(device_address target, const void *pinned, size_t bytes,
                              struct CUstream_st *stream) {
  IN_CONTEXT();
  device_address words[] = {target, (device_address)pinned, bytes};
  return submit(stream, (command){NULL, 1, words}, 3);
}

unsigned cuLaunchKernel(struct CUfunc_st *function, unsigned blocks, unsigned blocks_y,
                        unsigned blocks_z, unsigned threads, unsigned threads_y, unsigned threads_z,
                        unsigned dynamic_bytes, struct CUstream_st *stream, void **parameters,
                        void **extra) {
  IN_CONTEXT();
  ALIVE(function);
  const kernel *code = function->code;
  int64_t static_bytes = 0;
  for (int64_t i = code->parameter_count; i < code->region_count; i++)
    static_bytes += code->regions[i].bytes;
  REQUIRE(blocks >= 1 && blocks <= INT32_MAX && threads >= 1 && threads <= MOST_THREADS &&
          static_bytes <= MOST_SHARED_BYTES && (int)dynamic_bytes <= function->most_dynamic_bytes &&
          !extra, CUDA_ERROR_INVALID_VALUE);
  // Kernels are compiled for one size of grid and block.
  REQUIRE(blocks == code->blocks && threads == code->threads &&
          blocks_y * blocks_z * threads_y * threads_z == 1, CUDA_ERROR_INVALID_VALUE);
  const int64_t count = code->parameter_count;
  device_address words[count + 1];
  for (int64_t i = 0; i < count; i++) words[i] = *(device_address *)parameters[i];
  return submit(stream, (command){code, 0, words, dynamic_bytes}, count);
}

unsigned cuStreamCreate(struct CUstream_st **stream, unsigned flags) {
  IN_CONTEXT();
  REQUIRE(flags == CU_STREAM_NON_BLOCKING, CUDA_ERROR_INVALID_VALUE);
  (*stream = calloc(1, sizeof **stream))->born = resets;
  return 0;
}

unsigned cuStreamDestroy_v2(struct CUstream_st *stream) {
  IN_CONTEXT();
  ALIVE(stream);
  return free(stream), 0;
}

unsigned cuStreamBeginCapture_v2(struct CUstream_st *stream, unsigned mode) {
  OUTSIDE_CAPTURE();
  ALIVE(stream);
  REQUIRE(mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, CUDA_ERROR_INVALID_VALUE);
  (stream->capture = calloc(1, sizeof *stream->capture))->born = resets, is_capturing = 1;
  return 0;
}

unsigned cuStreamEndCapture(struct CUstream_st *stream, struct CUgraph_st **graph) {
  struct CUgraph_st *captured = stream->capture;
  stream->capture = NULL, is_capturing = 0;  // even if it fails
  IN_CONTEXT();
  return (*graph = captured) ? 0 : CUDA_ERROR_INVALID_VALUE;
}

static void free_graph(struct CUgraph_st *graph) {
  for (int i = 0; i < graph->count; i++) free(graph->commands[i].words);
  free(graph->commands), free(graph);
}

// The runnable graph takes the commands, since Kina makes just one of each graph.
unsigned cuGraphInstantiateWithFlags(struct CUgraphExec_st **runnable, struct CUgraph_st *graph,
                                     unsigned long long flags) {
  OUTSIDE_CAPTURE();
  REQUIRE(!flags, CUDA_ERROR_INVALID_VALUE);
  *runnable = memcpy(malloc(sizeof *graph), graph, sizeof *graph), stand_in_graphs++;
  *graph = (struct CUgraph_st){resets};
  return 0;
}

unsigned cuGraphDestroy(struct CUgraph_st *graph) {
  IN_CONTEXT();
  ALIVE(graph);
  return free_graph(graph), 0;
}

unsigned cuGraphExecDestroy(struct CUgraphExec_st *runnable) {
  IN_CONTEXT();
  ALIVE(runnable);
  return free_graph((struct CUgraph_st *)runnable), stand_in_graphs--, 0;
}

unsigned cuGraphLaunch(struct CUgraphExec_st *runnable, struct CUstream_st *stream) {
  OUTSIDE_CAPTURE();
  ALIVE(runnable);
  REQUIRE(!stream, CUDA_ERROR_INVALID_VALUE);
  const struct CUgraph_st *graph = (struct CUgraph_st *)runnable;
  unsigned error = 0;
  for (int i = 0; i < graph->count && !error && stand_in_runs_kernels && stand_in_runs_graphs; i++)
    error = run(graph->commands[i]);
  return stand_in_submissions++, error;
}
