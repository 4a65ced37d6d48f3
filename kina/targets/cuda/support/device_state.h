// What device.c, device_context.c and device_queue.c share. One call at a time has all of it.
#ifndef KINA_DEVICE_STATE_H
#define KINA_DEVICE_STATE_H

#include "device.h"
#include "device_driver.h"

#define AS_ENUMERATOR(name, value) name = value,
enum { DRIVER_CONSTANTS(AS_ENUMERATOR) };

enum { KERNEL_ALIGNMENT = 16 };  // of every leaf, as kernels see it

#define AS_FIELD(name, ...) unsigned (*name)(__VA_ARGS__);
extern struct kina_driver {
  DRIVER_FUNCTIONS(AS_FIELD)
} kina_driver;

// Pinned memory of the host, which the GPU can reach too.
typedef struct {
  // An index check that fails writes these, so a call that succeeds has nothing to read back.
  int64_t failed_check, index;
  char numbers[][KERNEL_ALIGNMENT];  // Python's numbers, by parameter, on their way to the GPU
} kina_mailbox;

extern struct kina_gpu {
  int ordinal, device;
  struct CUctx_st *context;
  struct CUstream_st *capture_stream;
  struct CUmod_st **modules;  // by kernel, and last that of `kina_device_ptx`
  struct CUfunc_st **kernels;
  kina_mailbox *mailbox;
  device_address mailbox_on_device;
  // Laid out as the mailbox is. Its first word is the flag that stops kernels after a failed check.
  device_address control;
  unsigned long long control_id;  // the driver's, by which a reset of the context is noticed
  device_address constants, scratch, arena;
  size_t arena_bytes;
  char **checked_leaves;  // by leaf, the last address that was found to be on this GPU
  int is_loaded, is_flag_clear;
  int32_t status;  // of the first failure in this call
} kina_gpu;

// device.c: these keep the first failure of a call, and give 0 for one.
__attribute__((format(printf, 2, 3))) int kina_device_fail(int32_t status, const char *format, ...);
int kina_device_succeeded(unsigned result, const char *function, int32_t status);
const char *kina_device_error_name(unsigned result);

#define TRY_OR(status, function, ...) \
  kina_device_succeeded(kina_driver.function(__VA_ARGS__), #function, status)
#define TRY(...) TRY_OR(KINA_DEVICE_FAILED, __VA_ARGS__)

// device_context.c
int kina_device_push_context(void);
int kina_device_load_program(void);
int kina_device_reserve_arena(size_t bytes);
void kina_device_unload(void);

// device_queue.c
int kina_device_queue_copy(device_address target, device_address source, size_t bytes);
int kina_device_queue_upload(device_address target, const void *pinned, size_t bytes);
int kina_device_submit(void);
void kina_device_discard_queue(void);
void kina_device_forget_graphs(int are_alive);

#endif
