// A file is the length of its header in 8 bytes, the header in JSON, and then the tensors' data.
#define _FILE_OFFSET_BITS 64
#include "safetensors.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum { LENGTH_BYTES = 8, MOST_HEADER_BYTES = 100000000, MOST_DEPTH = 32 };

static const kina_stored_dtype DTYPES[] = {
    {"BOOL", "bool", 1},
    {"I8", "int8", 1},
    {"I16", "int16", 2},
    {"I32", "int32", 4},
    {"I64", "int64", 8},
    {"U8", "uint8", 1},
    {"U16", "uint16", 2},
    {"U32", "uint32", 4},
    {"U64", "uint64", 8},
    {"F16", "float16", 2},
    {"F32", "float32", 4},
    {"F64", "float64", 8},
    {"C64", "complex64", 8},
    {"BF16", "bfloat16", 2},
    {"F8_E4M3", "float8_e4m3fn", 1},
    {"F8_E5M2", "float8_e5m2", 1},
    {"F8_E4M3FNUZ", "float8_e4m3fnuz", 1},
    {"F8_E5M2FNUZ", "float8_e5m2fnuz", 1},
    {"F8_E8M0", "float8_e8m0fnu", 1},
    {"of an unknown dtype", "", 0},
};

// The header ends with a NUL, which nothing accepts. Each function that parses gives 0 on a fault.
typedef struct {
  char* at;
  int64_t* free_sizes;
} parser;

static char peek(parser* p) {
  p->at += strspn(p->at, " \t\r\n");
  return *p->at;
}

static int accept(parser* p, char wanted) { return peek(p) == wanted && p->at++; }

static int parse_hex(parser* p, uint32_t* unit) {
  char digits[5] = {0};
  for (int i = 0; i < 4; i++) {
    if (!*p->at || !strchr("0123456789abcdefABCDEF", *p->at)) return 0;
    digits[i] = *p->at++;
  }
  *unit = (uint32_t)strtoul(digits, NULL, 16);
  return 1;
}

// What follows a backslash.
static int parse_escape(parser* p, uint32_t* point) {
  static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
  const char* letter = *p->at ? strchr(letters, *p->at) : NULL;
  if (!letter && *p->at != 'u') return 0;
  p->at++;
  if (letter) return *point = (uint32_t)meanings[letter - letters], 1;
  if (!parse_hex(p, point)) return 0;
  if (*point < 0xD800 || *point > 0xDFFF) return 1;
  if (*point >= 0xDC00 || strncmp(p->at, "\\u", 2)) return 0;
  p->at += 2;
  uint32_t low;
  if (!parse_hex(p, &low) || low < 0xDC00 || low > 0xDFFF) return 0;
  *point = 0x10000 + ((*point - 0xD800) << 10) + (low - 0xDC00);
  return 1;
}

static char* put_utf8(char* out, uint32_t point) {
  const int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
  *out++ = (char)((more ? 0xFF80u >> more : 0) | point >> 6 * more);
  for (int i = more - 1; i >= 0; i--) *out++ = (char)(0x80 | (point >> 6 * i & 0x3F));
  return out;
}

// In place, since no escape is shorter than what it stands for.
static int parse_string(parser* p, kina_text* text) {
  if (!accept(p, '"')) return 0;
  char *const start = p->at, *out = start;
  while (*p->at != '"') {
    if ((unsigned char)*p->at < ' ') return 0;
    const char byte = *p->at++;
    uint32_t point;
    if (byte != '\\') {
      *out++ = byte;
    } else {
      if (!parse_escape(p, &point)) return 0;
      out = put_utf8(out, point);
    }
  }
  p->at++;
  *text = (kina_text){start, (size_t)(out - start)};
  return 1;
}

static int parse_size(parser* p, int64_t* size) {
  if (peek(p) < '0' || *p->at > '9') return 0;
  for (*size = 0; *p->at >= '0' && *p->at <= '9'; p->at++)
    if (__builtin_mul_overflow(*size, 10, size) ||
        __builtin_add_overflow(*size, *p->at - '0', size))
      return 0;
  return 1;
}

static int parse_sizes(parser* p, const int64_t** sizes, int64_t* count) {
  if (!accept(p, '[')) return 0;
  *sizes = p->free_sizes;
  *count = 0;
  if (accept(p, ']')) return 1;
  do {
    if (!parse_size(p, p->free_sizes++)) return 0;
    ++*count;
  } while (accept(p, ','));
  return accept(p, ']');
}

typedef int member_parser(parser* p, kina_text key, void* context);

static int parse_object(parser* p, member_parser* parse_member, void* context) {
  if (!accept(p, '{')) return 0;
  if (accept(p, '}')) return 1;
  do {
    kina_text key;
    if (!parse_string(p, &key) || !accept(p, ':') || !parse_member(p, key, context)) return 0;
  } while (accept(p, ','));
  return accept(p, '}');
}

static int skip_value(parser* p, kina_text key, void* outer_depth) {
  int depth = outer_depth ? *(int*)outer_depth + 1 : 0;
  if (depth > MOST_DEPTH) return 0;
  if (peek(p) == '"') return parse_string(p, &key);
  if (peek(p) == '{') return parse_object(p, skip_value, &depth);
  if (!accept(p, '[')) {
    const size_t length = strspn(p->at, "+-.0123456789Eaeflnrstu");  // numbers, true, false, null
    p->at += length;
    return length > 0;
  }
  if (accept(p, ']')) return 1;
  do {
    if (!skip_value(p, key, &depth)) return 0;
  } while (accept(p, ','));
  return accept(p, ']');
}

static int parse_tensor_member(parser* p, kina_text key, void* context) {
  kina_stored* tensor = context;
  if (kina_text_is(key, "shape"))
    return !tensor->shape && parse_sizes(p, &tensor->shape, &tensor->rank);
  if (kina_text_is(key, "dtype")) {
    kina_text name;
    if (tensor->dtype || !parse_string(p, &name)) return 0;
    tensor->dtype = DTYPES;
    while (tensor->dtype->itemsize && !kina_text_is(name, tensor->dtype->name)) tensor->dtype++;
    return 1;
  }
  if (!kina_text_is(key, "data_offsets")) return skip_value(p, key, NULL);
  const int64_t* offsets;
  int64_t count;
  if (tensor->end >= 0 || !parse_sizes(p, &offsets, &count) || count != 2) return 0;
  tensor->start = offsets[0];
  tensor->end = offsets[1];
  return 1;
}

static int parse_metadatum(parser* p, kina_text key, void* context) {
  kina_tensor_file* file = context;
  kina_metadatum* entry = &file->metadata[file->metadata_count++];
  entry->key = key;
  return parse_string(p, &entry->value);
}

static int parse_entry(parser* p, kina_text key, void* context) {
  kina_tensor_file* file = context;
  if (kina_text_is(key, "__metadata__"))
    return peek(p) == 'n' ? skip_value(p, key, NULL) : parse_object(p, parse_metadatum, file);
  kina_stored tensor = {.name = key, .end = -1};
  if (!parse_object(p, parse_tensor_member, &tensor)) return 0;
  file->tensors[file->tensor_count++] = tensor;
  return tensor.dtype && tensor.shape && tensor.end >= 0;
}

static int32_t damaged(const kina_tensor_file* file, const char* fault) {
  kina_explain("%s is damaged, or is not a safetensors file: %s", file->path, fault);
  return KINA_BAD_FILE;
}

static int32_t damaged_at(const kina_tensor_file* file, kina_text name, const char* fault) {
  kina_explain("%s is damaged: `%.*s` %s", file->path, KINA_SHOWN(name), fault);
  return KINA_BAD_FILE;
}

static int32_t unreadable(const kina_tensor_file* file, const char* reason) {
  kina_explain("cannot read %s: %s", file->path, reason);
  return KINA_BAD_FILE;
}

static int order_by_place(const void* left, const void* right) {
  const kina_stored *a = left, *b = right;
  return a->start != b->start ? (a->start > b->start) - (a->start < b->start)
                              : (a->end > b->end) - (a->end < b->end);
}

static int has_its_size(const kina_stored* tensor) {
  int64_t bytes = tensor->dtype->itemsize;
  if (!bytes) return tensor->start <= tensor->end;  // No leaf is filled from it.
  for (int64_t axis = 0; axis < tensor->rank; axis++)
    if (__builtin_mul_overflow(bytes, tensor->shape[axis], &bytes)) return 0;
  return bytes == tensor->end - tensor->start;
}

// The tensors must cover the data exactly, and no name may come twice.
static int32_t check_and_sort(kina_tensor_file* file, int64_t data_bytes) {
  kina_stored *const first = file->tensors, *const end = first + file->tensor_count;
  qsort(first, file->tensor_count, sizeof *first, order_by_place);
  int64_t covered = 0;
  for (const kina_stored* tensor = first; tensor < end; covered = tensor++->end) {
    if (!has_its_size(tensor)) return damaged_at(file, tensor->name, "has the wrong length");
    if (tensor->start != covered) return damaged_at(file, tensor->name, "has the wrong offset");
    if (tensor->end > data_bytes) return damaged_at(file, tensor->name, "is cut short");
  }
  if (covered != data_bytes) return damaged(file, "there are bytes after its last tensor");
  qsort(first, file->tensor_count, sizeof *first, kina_order_by_text);
  for (const kina_stored* tensor = first + 1; tensor < end; tensor++)
    if (!kina_order_by_text(tensor - 1, tensor))
      return damaged_at(file, tensor->name, "is there twice");
  qsort(file->metadata, file->metadata_count, sizeof *file->metadata, kina_order_by_text);
  return KINA_OK;
}

// Room for something of `size` bytes at each of those characters in the header.
static void* one_for_each(const char* header, const char* characters, size_t size) {
  size_t count = 1;
  for (const char* at = header; (at = strpbrk(at, characters)); at++) count++;
  return calloc(count, size);
}

static int32_t parse_header(kina_tensor_file* file, int64_t length) {
  file->tensors = one_for_each(file->header, "{", sizeof *file->tensors);
  file->metadata = one_for_each(file->header, ":", sizeof *file->metadata);
  file->sizes = one_for_each(file->header, "[,", sizeof *file->sizes);
  if (!file->tensors || !file->metadata || !file->sizes) return KINA_OUT_OF_MEMORY;
  parser p = {file->header, file->sizes};
  if (parse_object(&p, parse_entry, file) && !peek(&p) && p.at == file->header + length)
    return KINA_OK;
  damaged(file, "its header is not valid");
  kina_explain_more(" at byte %td", LENGTH_BYTES + (p.at - file->header));
  return KINA_BAD_FILE;
}

int32_t kina_open_tensors(kina_tensor_file* file, const char* path) {
  // Opening a pipe would otherwise wait for a writer.
  *file = (kina_tensor_file){path, .descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
  struct stat status;
  if (file->descriptor < 0 || fstat(file->descriptor, &status))
    return unreadable(file, strerror(errno));
  if (!S_ISREG(status.st_mode)) return unreadable(file, "it is not a regular file");
  if (status.st_size < LENGTH_BYTES) return damaged(file, "it is too short");
  int64_t length;  // little-endian, as every supported processor is
  int32_t code = kina_read_data(file, 0, LENGTH_BYTES, &length);
  if (code) return code;
  if (length < 0 || length > MOST_HEADER_BYTES || length > status.st_size - LENGTH_BYTES)
    return damaged(file, "its header's length is wrong");
  if (!(file->header = calloc((size_t)length + 1, 1))) return KINA_OUT_OF_MEMORY;
  if ((code = kina_read_data(file, LENGTH_BYTES, length, file->header))) return code;
  if ((code = parse_header(file, length))) return code;
  file->data_start = LENGTH_BYTES + length;
  return check_and_sort(file, status.st_size - file->data_start);
}

void kina_close_tensors(kina_tensor_file* file) {
  if (file->descriptor >= 0) close(file->descriptor);
  free(file->tensors);
  free(file->metadata);
  free(file->header);
  free(file->sizes);
}

int32_t kina_read_data(const kina_tensor_file* file, int64_t start, int64_t bytes, void* into) {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count = pread(file->descriptor, (char*)into + done, (size_t)(bytes - done),
                                file->data_start + start + done);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return unreadable(file, count ? strerror(errno) : "it has become shorter");
    done += count;
  }
  return KINA_OK;
}

const kina_text* kina_find_metadata(const kina_tensor_file* file, const char* key) {
  const kina_text wanted = kina_text_of(key);
  const kina_metadatum* found =
      bsearch(&wanted, file->metadata, file->metadata_count, sizeof *found, kina_order_by_text);
  return found ? &found->value : NULL;
}
