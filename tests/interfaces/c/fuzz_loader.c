// Loads mutations of some good files into a tree. Built with sanitizers, and with the loader's
// source in place of the library's copy.
// Usage: fuzz_loader SEED COUNT SCRATCH_FILE FILE...
#include <fcntl.h>
#include <stdarg.h>
#include <string.h>
#include <unistd.h>

#include "check.h"
#include "libmodel.h"

enum { ROOM = 1 << 14, MOST_FILES = 8 };

int32_t kina_load_tree(const kina_leaf_info*, int32_t, int32_t, const void* const*, const char*);

int32_t m_load(const kina_leaf_info* leaves, int32_t count, int32_t root_length,
               const void* const* descriptors, const char* path) {
  return kina_load_tree(leaves, count, root_length, descriptors, path);
}

static char explanation[1024];

void kina_explain(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(explanation, sizeof explanation, format, arguments);
  va_end(arguments);
}

void kina_explain_more(const char* format, ...) {
  char more[1024];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(more, sizeof more, format, arguments);
  va_end(arguments);
}

typedef struct {
  char bytes[ROOM];
  size_t header, size;  // where each ends
} file;

static const char* const WORDS[] = {
    "{",
    "}",
    "[",
    "]",
    ",",
    ":",
    "\"",
    "\\",
    ".",
    "..",
    "-",
    "_",
    " ",
    "0",
    "1",
    "2",
    "00",
    ".0",
    "-1",
    "1e3",
    "null",
    "F32",
    "BOOL",
    "F4",
    "type",
    "\\u0000",
    "\\u002e",
    "\\ud83d\\ude00",
    "\\ud800",
    "\\udc00",
    "\\u12",
    "\xf0\x9f",
    "\xff",
    "4294967296",
    "4611686018427387904",
    "9223372036854775807",
    "18446744073709551616",
    "\"shape\":[],",
    "\"x\":[{\"y\":[1,true]}],",
    "\"__metadata__\":{\"kina.format\":\"1\"},",
    "\"layers.0\":{\"dtype\":\"U8\",\"shape\":[0],\"data_offsets\":[0,0]},",
    "[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[",
};

static size_t below(size_t limit) { return limit ? (size_t)random() % limit : 0; }

// Replaces bytes of the header, and keeps its stated length right.
static void splice(file* f, size_t at, size_t removed, const char* text, size_t added) {
  if (removed > f->header - at) removed = f->header - at;
  if (f->size + added > ROOM) return;
  memmove(f->bytes + at + added, f->bytes + at + removed, f->size - at - removed);
  memcpy(f->bytes + at, text, added);
  f->header += added - removed;
  f->size += added - removed;
  memcpy(f->bytes, &(uint64_t){f->header - 8}, 8);
}

static void mutate(file* f, const file* other) {
  const size_t at = 8 + below(f->header - 8), from = 8 + below(other->header - 8);
  const char* word = WORDS[below(sizeof WORDS / sizeof *WORDS)];
  const size_t choice = below(12);
  if (choice < 6) splice(f, at, below(3), word, strlen(word));
  if (choice == 6) splice(f, at, below(80), "", 0);
  if (choice == 7) splice(f, at, below(4), other->bytes + from, below(other->header - from) % 90);
  if (choice == 8) splice(f, at, ROOM, "", 0);
  if (choice == 9) f->size = f->header + below(f->size - f->header + 1);
  if (choice > 9) f->bytes[below(f->size)] ^= (char)(1 << below(8));
}

int main(int argc, char** argv) {
  static file good[MOST_FILES], bad;
  static _Alignas(64) char memory[m_f_p_BYTES], before[m_f_p_BYTES];
  const size_t file_count = (size_t)argc - 4;
  m_f_p tree;
  m_f_p_bind(&tree, memory);
  for (size_t i = 0; i < file_count; i++) {
    CHECK(m_f_p_load(&tree, argv[4 + i]) == KINA_OK);
    good[i].size = (size_t)read(open(argv[4 + i], O_RDONLY), good[i].bytes, ROOM);
    memcpy(&good[i].header, good[i].bytes, 8);
    good[i].header += 8;
  }
  srandom((unsigned)atoi(argv[1]));
  const int scratch = open(argv[3], O_WRONLY | O_CREAT, 0600);
  long loaded = 0, unfit = 0, damaged = 0;
  memset(before, 0xA5, sizeof before);
  for (long left = atol(argv[2]); left > 0; left--) {
    bad = good[below(file_count)];
    do mutate(&bad, &good[below(file_count)]);
    while (!below(3));
    if (!below(50)) bad.size = below(bad.size);
    CHECK(pwrite(scratch, bad.bytes, bad.size, 0) == (ssize_t)bad.size);
    CHECK(!ftruncate(scratch, (off_t)bad.size));
    memcpy(memory, before, sizeof memory);
    const int32_t code = m_f_p_load(&tree, argv[3]);
    CHECK(code == KINA_OK || (code == KINA_BAD_FILE && strstr(explanation, argv[3])));
    CHECK(code == KINA_OK || !memcmp(memory, before, sizeof memory));
    ++*(code == KINA_OK ? &loaded : strstr(explanation, "damaged") ? &damaged : &unfit);
  }
  printf("%ld loaded, %ld did not fit, %ld were damaged\n", loaded, unfit, damaged);
  return 0;
}
