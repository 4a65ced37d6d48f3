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

// A ranked memref.
typedef struct {
  void *allocated;
  char *aligned;
  int64_t offset;
  int64_t sizes_then_strides[];
} kina_descriptor;

// Finds its data, or gives 0 if it is not as `leaf` says.
static inline int kina_locate_descriptor(const kina_descriptor *descriptor, const kina_leaf *leaf,
                                         char **data) {
  const int64_t *sizes = descriptor->sizes_then_strides, *strides = sizes + leaf->rank;
  uint64_t dense = 1;
  for (int axis = leaf->rank - 1; axis >= 0; axis--) {
    if (sizes[axis] != leaf->sizes[axis]) return 0;
    if (leaf->bytes && sizes[axis] > 1 && (uint64_t)strides[axis] != dense) return 0;
    dense *= (uint64_t)sizes[axis];
  }
  uintptr_t address = (uintptr_t)descriptor->aligned + (uintptr_t)descriptor->offset * leaf->itemsize;
  *data = (char *)address;
  return !leaf->bytes || (descriptor->aligned && !(address & (leaf->itemsize - 1)));
}

// A run-time size, and where it is read.
typedef struct {
  const char *name;
  int32_t leaf, axis;
} kina_variable;

// The three numbers are places among the words, but a requirement's `target` is its number.
typedef struct {
  int32_t operation, target, left, right;
} kina_size_step;

// Its error has the value of each of the variables, which end with -1, and then the text.
typedef struct {
  const int32_t *variables;
  const char *text;
} kina_requirement;

// How the words of an export follow from its run-time sizes: see `kina/codegen/size_program.py`.
typedef struct {
  int32_t variable_count, word_count, step_count;
  const kina_variable *variables;
  const int64_t *words;  // the variables' come first
  const kina_size_step *steps;
  const kina_requirement *requirements;
  int32_t slot;  // where the body finds the words
  // Where the words have the bytes of the arena and the scratch, then each leaf's bytes and sizes.
  int32_t layout;
} kina_sizing;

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
  const kina_sizing *sizing;  // NULL if its sizes are fixed
};

extern const kina_export kina_exports[];

// Finds the data of leaf `index` among a caller's arguments, or gives 0 if it is not as `leaf` says.
typedef int kina_locate(const void *arguments, int32_t index, const kina_leaf *leaf, char **data);

// The sizes of leaf `index` among a caller's arguments, or NULL if it is no tensor of that rank.
typedef const int64_t *kina_shape_of(const void *arguments, int32_t index, const kina_leaf *leaf);

// How one kind of caller passes its arguments.
typedef struct {
  kina_locate *locate;
  kina_shape_of *shape_of;  // needed only for an export with run-time sizes
  void (*located)(void *);  // unless NULL, it is called once the arguments are accepted
} kina_caller;

// Runs an export.
int32_t kina_enter(const kina_export *function, const kina_caller *caller, void *arguments);

// Runs an export on a memref descriptor for each leaf.
int32_t kina_enter_memrefs(const kina_export *function, const void **descriptors);

// Runs an export on the address of each leaf's dense data. `shapes` has the sizes of each leaf in
// turn, and may be NULL if they are all fixed.
int32_t kina_enter_pointers(const kina_export *function, const int64_t *shapes, void *const *data);

// Reads the run-time sizes from `shapes`, and fills in all the others.
int32_t kina_complete_shapes(const kina_export *function, int64_t *shapes);

// Notes why this thread's call is about to fail, for `kina_explanation` to give until its next one.
__attribute__((format(printf, 1, 2))) void kina_explain(const char *format, ...);
__attribute__((format(printf, 1, 2))) void kina_explain_more(const char *format, ...);
void kina_explain_index(int64_t index, int64_t limit, const char *where);
const char *kina_explanation(void);

// Ends the call with "index out of range". Only the caller's thread may call it.
_Noreturn void kina_fail_on_index(kina_call *call, int64_t index, int64_t limit, const char *where);

// Long loops call this often. If `kina_is_interrupted` is set and says so, it ends the call.
void kina_poll(kina_call *call);
extern int (*kina_is_interrupted)(void);

// workspace.c: memory that one caller at a time uses, and that later calls use again.
typedef struct kina_instance kina_instance;
typedef struct {
  kina_block work, scratch, copies;
  kina_instance *instances;
} kina_workspace;

kina_workspace *kina_take_workspace(void);  // NULL if there is no memory
void kina_return_workspace(kina_workspace *workspace, int has_run_time_sizes);
void kina_release_workspaces(void);  // all but those that calls are using

// Makes `block` hold at least `bytes`, aligned to a page. Its contents are lost. If it cannot, it
// explains that and gives 0.
int kina_reserve(kina_block *block, size_t bytes);

// The `divide_scratch` of an ordinary build.
void kina_divide_block(kina_call *call, int count, const int64_t *bytes, kina_part *parts);

// sizes.c: checks the run-time sizes of a call, and replaces `*function` by an instance whose sizes
// are all fixed at those. The instance and its words last until the workspace's next call.
int32_t kina_apply_sizes(kina_workspace *workspace, const kina_export **function,
                         kina_shape_of *shape_of, const void *arguments, int64_t **words);
void kina_explain_sizes(const kina_export *instance);  // adds them to the explanation
void kina_free_instances(kina_instance *first);

// load.c: fills the `count` leaves of a tree from a safetensors file. The first `root_length` bytes
// of each one's name are those of the tree.
int32_t kina_load_tree(const kina_leaf_info *leaves, int32_t count, int32_t root_length,
                       const void *const *descriptors, const char *path);

// memory_limit.c: whether the process could hold what a call writes, or else it explains why not.
// The results count only if `slots` is not NULL.
int kina_fits_in_memory(const kina_export *function, char *const *slots);
