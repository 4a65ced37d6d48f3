// The checksum of a saved tree, as `kina/runtime/saving.py` defines it: a CRC-32 of the metadata
// and the tensors' types, in the spelling of Python's `json.dumps`, and then of their data.
#include <stdio.h>
#include <stdlib.h>

#include "safetensors.h"

#define OWN_PREFIX "kina."
#define CHECKSUM_KEY OWN_PREFIX "crc32"

enum { SLICES = 16, CHUNK_BYTES = 1 << 18 };

typedef struct {
  uint32_t state, tables[SLICES][256];
  unsigned char chunk[CHUNK_BYTES];
} checksum;

static void start(checksum* sum) {
  sum->state = ~0u;
  for (int slice = 0; slice < SLICES; slice++)
    for (uint32_t byte = 0; byte < 256; byte++) {
      uint32_t value = slice ? sum->tables[slice - 1][byte] : byte;
      for (int bit = 0; bit < 8; bit++) value = value >> 1 ^ (value & 1 ? 0xEDB88320u : 0);
      sum->tables[slice][byte] = value;
    }
}

static void add_bytes(checksum* sum, const unsigned char* at, size_t count) {
  uint32_t state = sum->state;
  for (; count >= SLICES; count -= SLICES, at += SLICES) {
    uint32_t next = 0;
#pragma GCC unroll 16
    for (int i = SLICES - 1; i >= 0; i--)
      next ^= sum->tables[SLICES - 1 - i][at[i] ^ (i < 4 ? state >> 8 * i & 0xFF : 0)];
    state = next;
  }
  while (count--) state = state >> 8 ^ sum->tables[0][(state ^ *at++) & 0xFF];
  sum->state = state;
}

static void add(checksum* sum, const char* string) {
  add_bytes(sum, (const unsigned char*)string, strlen(string));
}

static void add_formatted(checksum* sum, const char* format, long long number) {
  char text[32];
  snprintf(text, sizeof text, format, number);
  add(sum, text);
}

static void add_character(checksum* sum, uint32_t point) {
  static const char meanings[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
  const char* meaning = point && point < 0x7F ? strchr(meanings, (int)point) : NULL;
  if (meaning) {
    add(sum, (char[]){'\\', letters[meaning - meanings], 0});
  } else if (point >= ' ' && point < 0x7F) {
    add(sum, (char[]){(char)point, 0});
  } else if (point < 0x10000) {
    add_formatted(sum, "\\u%04llx", point);
  } else {
    add_character(sum, 0xD800 | ((point - 0x10000) >> 10 & 0x3FF));
    add_character(sum, 0xDC00 | (point & 0x3FF));
  }
}

static void add_quoted(checksum* sum, kina_text text) {
  add(sum, "\"");
  for (size_t at = 0; at < text.length;) {
    uint32_t point = (unsigned char)text.data[at++];
    int more = (point >= 0xC0) + (point >= 0xE0) + (point >= 0xF0);
    if (more) point &= 0x3Fu >> more;
    for (; more && at < text.length; more--) point = point << 6 | (text.data[at++] & 0x3F);
    add_character(sum, point);
  }
  add(sum, "\"");
}

static void add_header(checksum* sum, const kina_tensor_file* file) {
  add(sum, "[[");
  for (size_t i = 0, added = 0; i < file->metadata_count; i++) {
    if (kina_text_is(file->metadata[i].key, CHECKSUM_KEY)) continue;
    add(sum, added++ ? ", [" : "[");
    add_quoted(sum, file->metadata[i].key);
    add(sum, ", ");
    add_quoted(sum, file->metadata[i].value);
    add(sum, "]");
  }
  add(sum, "], [");
  for (size_t i = 0; i < file->tensor_count; i++) {
    const kina_stored* tensor = &file->tensors[i];
    add(sum, i ? ", [" : "[");
    add_quoted(sum, tensor->name);
    add(sum, ", ");
    add_quoted(sum, kina_text_of(tensor->dtype->numpy_name));
    add(sum, ", [");
    for (int64_t axis = 0; axis < tensor->rank; axis++)
      add_formatted(sum, axis ? ", %lld" : "%lld", tensor->shape[axis]);
    add(sum, "]]");
  }
  add(sum, "]]");
}

static int32_t add_data(checksum* sum, const kina_tensor_file* file) {
  for (const kina_stored* x = file->tensors; x < file->tensors + file->tensor_count; x++)
    for (int64_t at = x->start; at < x->end; at += CHUNK_BYTES) {
      const int64_t bytes = x->end - at < CHUNK_BYTES ? x->end - at : CHUNK_BYTES;
      const int32_t code = kina_read_data(file, at, bytes, sum->chunk);
      if (code) return code;
      add_bytes(sum, sum->chunk, (size_t)bytes);
    }
  return KINA_OK;
}

static int is_of_kina(const kina_tensor_file* file) {
  const size_t length = strlen(OWN_PREFIX);
  for (size_t i = 0; i < file->metadata_count; i++) {
    const kina_text key = file->metadata[i].key;
    if (key.length >= length && !memcmp(key.data, OWN_PREFIX, length)) return 1;
  }
  return 0;
}

static int is_newer(const kina_text* version) {
  char digits[10] = {0};
  if (version) memcpy(digits, version->data, version->length < 9 ? version->length : 9);
  return atoi(digits) > KINA_TREE_FORMAT;
}

int32_t kina_verify_tree(const kina_tensor_file* file) {
  if (!is_of_kina(file)) return KINA_OK;
  const kina_text* version = kina_find_metadata(file, OWN_PREFIX "format");
  if (is_newer(version)) {
    kina_explain(
        "%s is of tree format %.*s, and this library reads up to format %d: upgrade Kina, and "
        "build it again",
        file->path, KINA_SHOWN(*version), KINA_TREE_FORMAT);
    return KINA_BAD_FILE;
  }
  checksum* sum = malloc(sizeof *sum);
  if (!sum) return KINA_OUT_OF_MEMORY;
  start(sum);
  add_header(sum, file);
  const int32_t code = add_data(sum, file);
  char found[9];
  snprintf(found, sizeof found, "%08x", ~sum->state);
  free(sum);
  const kina_text* stated = kina_find_metadata(file, CHECKSUM_KEY);
  if (code || (stated && kina_text_is(*stated, found))) return code;
  kina_explain("%s is damaged: its contents do not match its checksum", file->path);
  return KINA_BAD_FILE;
}
