// Reading a safetensors file, of which nothing is trusted.
#pragma once

#include <string.h>

#include "entry.h"

// Any bytes, NUL included.
typedef struct {
  const char* data;
  size_t length;
} kina_text;

typedef struct {
  const char *name, *numpy_name;
  int64_t itemsize;
} kina_stored_dtype;

typedef struct {
  kina_text name;
  const kina_stored_dtype* dtype;
  const int64_t* shape;
  int64_t rank;
  int64_t start, end;  // in the data, which follows the header
} kina_stored;

typedef struct {
  kina_text key, value;
} kina_metadatum;

// Tensors are sorted by name, and metadata by key.
typedef struct {
  const char* path;
  int descriptor;
  int64_t data_start;
  kina_stored* tensors;
  kina_metadatum* metadata;
  size_t tensor_count, metadata_count;
  char* header;  // which holds every text
  int64_t* sizes;
} kina_tensor_file;

static inline kina_text kina_text_of(const char* string) {
  return (kina_text){string, strlen(string)};
}

static inline int kina_compare_texts(kina_text a, kina_text b) {
  const int order = memcmp(a.data, b.data, a.length < b.length ? a.length : b.length);
  return order ? order : (a.length > b.length) - (a.length < b.length);
}

static inline int kina_text_is(kina_text text, const char* string) {
  return !kina_compare_texts(text, kina_text_of(string));
}

// For qsort and bsearch, on texts or on structs that start with one.
static inline int kina_order_by_text(const void* a, const void* b) {
  return kina_compare_texts(*(const kina_text*)a, *(const kina_text*)b);
}

// The arguments of "%.*s".
#define KINA_SHOWN(text) (int)((text).length < 200 ? (text).length : 200), (text).data

// Each of these gives a code, and explains one that is not KINA_OK.

// Reads and checks the header. The file must be closed whatever the code.
int32_t kina_open_tensors(kina_tensor_file* file, const char* path);
void kina_close_tensors(kina_tensor_file* file);
int32_t kina_read_data(const kina_tensor_file* file, int64_t start, int64_t bytes, void* into);
const kina_text* kina_find_metadata(const kina_tensor_file* file, const char* key);  // or NULL

// tree_checksum.c: checks the format and the checksum of a file, if `kina.save_tree` wrote it.
int32_t kina_verify_tree(const kina_tensor_file* file);
