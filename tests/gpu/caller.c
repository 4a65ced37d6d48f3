// Calls `axpy` of small_library.py as a C program would, with memory that it gets from the driver.
#include <assert.h>
#include <sys/wait.h>
#include <unistd.h>

#include "device_driver.h"
#include "libtest.h"

#define AS_PROTOTYPE(name, ...) unsigned name(__VA_ARGS__);
DRIVER_FUNCTIONS(AS_PROTOTYPE)

int main(void) {
  float values[6] = {1, 2, 3, 4, 5, 6}, factor = 2;
  struct CUctx_st *context;
  device_address memory;
  assert(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxPushCurrent_v2(context));
  assert(!cuMemAlloc_v2(&memory, 64) && !cuMemcpyHtoD_v2(memory, values, sizeof values));
  assert(!cuMemcpyHtoD_v2(memory + 32, &factor, sizeof factor));

  struct kina_memref_f32_2 x = kina_view_f32_2((float *)memory, 2, 3);
  struct kina_memref_f32_2 on_host = kina_view_f32_2(values, 2, 3);
  struct kina_memref_f32_0 a = kina_view_f32_0((float *)(memory + 32));
  assert(test_axpy(&a, &x, &x, &on_host) == KINA_BAD_DESCRIPTOR);
  assert(test_axpy(&a, &x, &x, &x) == KINA_OK);
  assert(!cuMemcpyDtoH_v2(values, memory, sizeof values) && values[0] == 3 && values[5] == 18);

  int status;
  if (!fork()) _exit(test_axpy(&a, &x, &x, &x));
  assert(wait(&status) > 0 && WEXITSTATUS(status) == KINA_NO_DEVICE);
}
