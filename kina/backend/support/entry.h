// The way into a library. The compiler writes a table of exports, which entry.c acts on.
// The codes, KINA_OK and the rest, come from the command line.
#pragma once

#include "support.h"
// After the standard headers, which it needs.
#include "export_info.h"

typedef struct {
  int32_t dtype;  // its place among the dtypes that Python hands over
  int32_t itemsize, rank;
  int64_t bytes;
  const int64_t *sizes;
  // Of a parameter: the results that may be the very same buffer, then -1.
  const int32_t *shareable;
  int32_t on_device;
  // When a parameter is last read, or a result first written. Earlier may share with later.
  int32_t time;
} kina_leaf;

typedef struct kina_export kina_export;
typedef int32_t kina_runner(kina_body *body, kina_call *call, char **slots);

// Has `run` run the body: device.c after readying the GPU, and checked.c among guard pages. The
// parameters in `copied` need a copy first, which those on the host have had.
typedef int32_t kina_wrapper(const kina_export *function, kina_call *call, char **slots,
                             const int32_t *copied, int32_t copy_count, kina_runner *run);

struct kina_export {
  kina_body *body;
  int32_t parameter_count, result_count;
  const kina_leaf *leaves;
  int64_t slot_count, arena_bytes, scratch_bytes;
  int32_t is_parallel;
  kina_wrapper *wrapper;  // may be NULL
  int64_t device_arena_bytes;
};

extern const kina_export kina_exports[];

// Finds the data of leaf `index` among a caller's arguments, or gives 0 if it is not as `leaf` says.
typedef int kina_locate(const void *arguments, int32_t index, const kina_leaf *leaf, char **data);

// Runs an export. `located`, unless NULL, is called once the arguments are accepted.
int32_t kina_enter(const kina_export *function, kina_locate *locate, void (*located)(void *),
                   void *arguments);

// Runs an export on a memref descriptor for each leaf.
int32_t kina_enter_memrefs(const kina_export *function, const void **descriptors);

// Runs an export on the address of each leaf's dense data.
int32_t kina_enter_pointers(const kina_export *function, void *const *data);

// Notes why this thread's call is about to fail, for `kina_explanation` to give until its next one.
__attribute__((format(printf, 1, 2))) void kina_explain(const char *format, ...);
void kina_explain_index(int64_t index, int64_t limit, const char *where);
const char *kina_explanation(void);

// Ends the call with "index out of range". Only the caller's thread may call it.
_Noreturn void kina_fail_on_index(kina_call *call, int64_t index, int64_t limit, const char *where);

// Long loops call this often. If `kina_is_interrupted` is set and says so, it ends the call.
void kina_poll(kina_call *call);
extern int (*kina_is_interrupted)(void);

// workspace.c: memory that one caller at a time uses, and that later calls use again.
typedef struct {
  kina_block work, scratch, copies;
} kina_workspace;

kina_workspace *kina_take_workspace(void);  // NULL if there is no memory
void kina_return_workspace(kina_workspace *workspace);

// Makes `block` hold at least `bytes`, aligned to a page. Its contents are lost. If it cannot, it
// explains that and gives 0.
int kina_reserve(kina_block *block, size_t bytes);

// The `divide_scratch` of an ordinary build.
void kina_divide_block(kina_call *call, int count, const int64_t *bytes, kina_part *parts);
