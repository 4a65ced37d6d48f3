// Finds the addresses of a Python call's `DeviceArray`s. Python itself would take longer over a
// large tree than a GPU takes over a small model. The caller holds the interpreter's lock.
#include <stddef.h>

typedef struct object object;

// These are there only in a process that runs Python.
__attribute__((weak)) extern object PyTuple_Type, PyDict_Type;
__attribute__((weak)) object *PyObject_Type(object *), *PyObject_GetAttr(object *, object *),
    *PyTuple_GetItem(object *, ptrdiff_t), *PyDict_GetItem(object *, object *);
__attribute__((weak)) ptrdiff_t PyObject_Size(object *);
__attribute__((weak)) void Py_DecRef(object *), *PyLong_AsVoidPtr(object *);
__attribute__((weak)) int PyDict_Next(object *, ptrdiff_t *, object **, object **),
    PyList_Append(object *, object *);

typedef struct {
  object *array_type, *handle_name, *others;
  void **address;
} search;

static object *type_of(object *value) {
  object *type = PyObject_Type(value);
  Py_DecRef(type);  // `value` keeps it alive
  return type;
}

static int read_array(search *state, object *key, object *array) {
  object *handle = PyObject_GetAttr(array, state->handle_name);
  if (!handle) return 0;
  const int has_key = PyTuple_GetItem(handle, 0) == key;
  if (has_key) *state->address++ = PyLong_AsVoidPtr(PyTuple_GetItem(handle, 1));
  Py_DecRef(handle);
  return has_key;
}

static int find_arrays(search *state, object *keys, object *tree) {
  object *type = type_of(tree);
  if (type == state->array_type) return read_array(state, keys, tree);
  object *wanted = type_of(keys);
  if (wanted != &PyTuple_Type && wanted != &PyDict_Type) {
    state->address++;
    return !PyList_Append(state->others, tree);
  }
  const ptrdiff_t size = PyObject_Size(keys);
  if (type != wanted || PyObject_Size(tree) != size) return 0;
  for (ptrdiff_t i = 0, position = 0; i < size; i++) {
    object *name, *key, *child;
    if (type == &PyDict_Type && PyDict_Next(keys, &position, &name, &key)) {
      child = PyDict_GetItem(tree, name);
    } else {
      key = PyTuple_GetItem(keys, i);
      child = PyTuple_GetItem(tree, i);
    }
    if (!child || !find_arrays(state, key, child)) return 0;
  }
  return 1;
}

// `pattern` has the arrays' class, the name of their handle, and a tree of the key that each must
// have. Any other leaf is appended to the list `others`. Gives 0 on a mismatch.
int kina_device_find_arrays(object *pattern, object *tree, void **addresses, object *others) {
  search state = {PyTuple_GetItem(pattern, 0), PyTuple_GetItem(pattern, 1), others, addresses};
  return find_arrays(&state, PyTuple_GetItem(pattern, 2), tree);
}
