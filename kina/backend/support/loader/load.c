// Fills a tree from a safetensors file.
#define _GNU_SOURCE
#include <strings.h>

#include "tensor_names.h"

typedef enum {
  FLAT,     // as `kina.save_tree` writes: each leaf under its own path
  STACKED,  // as `kina.load_weights` reads: numbered tensors are the rows of a leaf
} naming;

// The leaves of a tree, and one pass over them.
typedef struct {
  const kina_tensor_file* file;
  const kina_leaf_info* leaves;
  const kina_descriptor* const* descriptors;
  int32_t count, root_length;
  int is_writing;
} loading;

// A leaf, or a row of one.
typedef struct {
  const kina_leaf_info* leaf;
  const int64_t* shape;
  int32_t rank;
  char* data;
  int64_t bytes;
} destination;

static int64_t itemsize_of(const char* dtype) {
  return strcmp(dtype, "Bool") ? atoi(dtype + strcspn(dtype, "123456789")) / 8 : 1;
}

static int locate(const kina_leaf_info* info, const kina_descriptor* descriptor, destination* to) {
  const int64_t* sizes = descriptor->sizes_then_strides;
  kina_leaf leaf = {.itemsize = (int32_t)itemsize_of(info->dtype), .rank = info->rank};
  leaf.sizes = sizes;
  leaf.bytes = leaf.itemsize;
  for (int axis = 0; axis < leaf.rank; axis++)
    if (sizes[axis] < 0 || (info->sizes[axis] >= 0 && sizes[axis] != info->sizes[axis]) ||
        __builtin_mul_overflow(leaf.bytes, sizes[axis], &leaf.bytes))
      return 0;
  *to = (destination){info, sizes, leaf.rank, NULL, leaf.bytes};
  return kina_locate_descriptor(descriptor, &leaf, &to->data);
}

static void explain_type(const char* dtype, const int64_t* shape, int64_t rank) {
  kina_explain_more("%s [", dtype);
  for (int64_t axis = 0; axis < rank && axis < 16; axis++)
    kina_explain_more(axis ? ", %lld" : "%lld", (long long)shape[axis]);
  kina_explain_more(rank > 16 ? ", ...]" : "]");
}

// The tensor is called `parent`, then `index` unless that is negative, then `path`.
static int32_t missing(const loading* job, kina_text parent, int64_t index, const char* path,
                       destination to) {
  kina_explain("%s has no tensor `%.*s", job->file->path, KINA_SHOWN(parent));
  if (index >= 0) kina_explain_more("%s%lld", parent.length ? "." : "", (long long)index);
  kina_explain_more("%s%s`, for `%s`", *path && (parent.length || index >= 0) ? "." : "", path,
                    to.leaf->name);
  return KINA_BAD_FILE;
}

static int32_t take(const loading* job, const kina_stored* tensor, destination to) {
  if (strcasecmp(tensor->dtype->name, to.leaf->dtype) || tensor->rank != to.rank ||
      memcmp(tensor->shape, to.shape, (size_t)to.rank * sizeof *to.shape)) {
    kina_explain("`%.*s` in %s is ", KINA_SHOWN(tensor->name), job->file->path);
    explain_type(tensor->dtype->name, tensor->shape, tensor->rank);
    kina_explain_more(", but `%s` needs ", to.leaf->name);
    explain_type(to.leaf->dtype, to.shape, to.rank);
    return KINA_BAD_FILE;
  }
  if (!job->is_writing) return KINA_OK;
  const int32_t code = kina_read_data(job->file, tensor->start, to.bytes, to.data);
  if (!strcmp(to.leaf->dtype, "Bool"))  // Compiled code relies on 0 or 1.
    for (int64_t i = 0; i < to.bytes; i++) to.data[i] = to.data[i] != 0;
  return code;
}

static int32_t fill(const loading* job, node from, const char* path, destination to);

static int32_t fill_rows(const loading* job, node from, const char* path, destination to) {
  const int64_t rows = to.shape[0], stored = count_children(from, 1);
  for (int64_t index = 0; index < rows; index++) {
    const node next = row(from, index);
    if (!exists(next)) return missing(job, from.name, index, path, to);
    const int64_t bytes = to.bytes / rows;
    char* data = bytes ? to.data + index * bytes : NULL;
    const int32_t code =
        fill(job, next, path, (destination){to.leaf, to.shape + 1, to.rank - 1, data, bytes});
    if (code) return code;
  }
  if (stored == rows) return KINA_OK;
  kina_explain("`%.*s` in %s has %lld numbered parts, but `%s` needs %lld", KINA_SHOWN(from.name),
               job->file->path, (long long)stored, to.leaf->name, (long long)rows);
  return KINA_BAD_FILE;
}

// `path` is what is left of the leaf's. It has a part for a field or a tuple, and none for a stack.
static int32_t fill(const loading* job, node from, const char* path, destination to) {
  if (!*path && from.tensor) return take(job, from.tensor, to);
  if (*path) {
    const kina_text field = before_dot(kina_text_of(path));
    const int64_t length = sequence_length(from);
    node next = child(from, field);
    if (!length && !exists(next) && find_respelled(from, field, &next)) return KINA_OUT_OF_MEMORY;
    int64_t alike = 0;
    while (exists(next) && alike < length && are_alike(row(from, 0), row(from, alike))) alike++;
    if (exists(next) && (!length || alike < length))
      return fill(job, next, path + field.length + (path[field.length] == '.'), to);
  }
  if (to.rank && count_children(from, 1)) return fill_rows(job, from, path, to);
  return missing(job, from.name, -1, path, to);
}

static int32_t fill_flat(const loading* job, node root, const char* path, destination to) {
  const int takes_any = !*path && job->file->tensor_count == 1;
  const char* name = *path ? path : KINA_LONE_LEAF;
  const kina_stored* tensor = takes_any ? root.first : child(root, kina_text_of(name)).tensor;
  return tensor ? take(job, tensor, to) : missing(job, root.name, -1, name, to);
}

static int32_t fill_leaves(const loading* job, naming names) {
  const kina_stored* tensors = job->file->tensors;
  const node root = {{"", 0}, NULL, tensors, tensors + job->file->tensor_count, 0};
  for (int32_t index = 0; index < job->count; index++) {
    const kina_leaf_info* leaf = &job->leaves[index];
    destination to;
    if (!locate(leaf, job->descriptors[index], &to)) {
      kina_explain("`%s` needs memory of its type to be loaded into", leaf->name);
      return KINA_BAD_DESCRIPTOR;
    }
    const char* path = leaf->name + job->root_length + (leaf->name[job->root_length] == '.');
    const int32_t code = (names == FLAT ? fill_flat : fill)(job, root, path, to);
    if (code) return code;
  }
  return KINA_OK;
}

// Nothing is written until every leaf is known to fit.
static int32_t load(loading* job) {
  const int is_lone = !job->leaves->name[job->root_length];
  const naming likely = is_lone || kina_find_metadata(job->file, "kina.tree") ? FLAT : STACKED;
  naming names = likely;
  if (fill_leaves(job, names)) {
    names = likely == FLAT ? STACKED : FLAT;
    if (fill_leaves(job, names)) return fill_leaves(job, likely) ?: KINA_OUT_OF_MEMORY;
  }
  job->is_writing = 1;
  return fill_leaves(job, names);
}

int32_t kina_load_tree(const kina_leaf_info* leaves, int32_t count, int32_t root_length,
                       const void* const* descriptors, const char* path) {
  if (!path) {
    kina_explain("the path is null");
    return KINA_BAD_FILE;
  }
  kina_tensor_file file;
  loading job = {&file, leaves, (const kina_descriptor* const*)descriptors, count, root_length, 0};
  int32_t code = kina_open_tensors(&file, path);
  if (!code) code = kina_verify_tree(&file);
  if (!code) code = load(&job);
  kina_close_tensors(&file);
  if (!code) kina_explain("%s", "");
  if (code == KINA_OUT_OF_MEMORY) kina_explain("there is no memory to read %s", path);
  return code;
}
