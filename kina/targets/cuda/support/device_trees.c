// Finds the addresses of a Python call's `DeviceArray`s. Python itself would take longer over a
// large tree than a GPU takes over a small model. `kina/runtime/cuda/leaves.py` fills in these
// structures, and calls with the interpreter's lock held.
#include <stddef.h>
#include <stdint.h>

typedef const char object;

// The nodes of a tree come in the order of its text.
typedef struct {
  object *type;
  object *name;  // in its parent, unless that is a tuple
  object *key;   // what a leaf's array must have as `_key`; NULL for a tuple or a dict
  ptrdiff_t size;  // of a tuple or a dict; for a leaf, whether it may be a number
} node;

typedef struct {
  const node *nodes;
  size_t type_offset, key_offset, address_offset;
  ptrdiff_t (*size_of)(object *);
  object *(*dict_item)(object *, object *);
  object *(*tuple_item)(object *, ptrdiff_t);
  void *(*as_pointer)(object *);
  int (*append)(object *, object *);
} tree_reader;

typedef struct {
  const tree_reader *reader;
  const node *next;
  void **address;
  object *numbers;
} walk;

static object *field(object *value, size_t offset) { return *(object *const *)(value + offset); }

static int visit(walk *state, object *value) {
  const tree_reader *python = state->reader;
  const node *expected = state->next++;
  const int has_type = field(value, python->type_offset) == expected->type;
  if (expected->key && !has_type) {
    *state->address++ = NULL;
    return expected->size && !python->append(state->numbers, value);
  }
  if (expected->key) {
    if (field(value, python->key_offset) != expected->key) return 0;
    *state->address++ = python->as_pointer(field(value, python->address_offset));
    return 1;
  }
  if (!has_type || python->size_of(value) != expected->size) return 0;
  for (ptrdiff_t i = 0; i < expected->size; i++) {
    object *name = state->next->name;
    object *child = name ? python->dict_item(value, name) : python->tuple_item(value, i);
    if (!child || !visit(state, child)) return 0;
  }
  return 1;
}

// Gives 0 unless `tree` is just as the nodes say. What stands where a number may is appended to the
// list `numbers`, and gets a null address.
int kina_device_read_tree(const tree_reader *reader, object *tree, void **addresses,
                          object *numbers) {
  return visit(&(walk){reader, reader->nodes, addresses, numbers}, tree);
}
