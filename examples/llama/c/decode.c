// Continues a prompt with the likeliest tokens, from a file that export.py wrote. No Python runs.
// Usage: decode WEIGHTS COUNT TOKEN...
#define _POSIX_C_SOURCE 200809L
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "libllama.h"

static void fail(const char *subject, const char *reason) {
  fprintf(stderr, "error: %s: %s\n", subject, reason);
  exit(1);
}

static void check(int32_t code) {
  if (code != KINA_OK) fail("the model", kina_status_text(code));
}

static int32_t number_below(const char *word, int64_t limit, const char *reason) {
  char *rest;
  long long number = strtoll(word, &rest, 10);
  if (rest == word || *rest || number < 0 || number >= limit) fail(word, reason);
  return (int32_t)number;
}

// The file is the tree's leaves, end to end. They are read in place, as the model first needs them.
static void map(llama_next_file *file, const char *path) {
  const char *other = "not the file that this program was built for; run make after export.py";
  int descriptor = open(path, O_RDONLY);
  if (descriptor < 0) fail(path, strerror(errno));
  if (lseek(descriptor, 0, SEEK_END) != (off_t)llama_next_file_BYTES) fail(path, other);
  void *memory = mmap(NULL, llama_next_file_BYTES, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (memory == MAP_FAILED) fail(path, strerror(errno));
  close(descriptor);
  llama_next_file_bind(file, memory);
  uint8_t fits;
  kina_memref_bool_0 fits_view = kina_view_bool_0(&fits);
  check(llama_fits_trees(file, &fits_view));
  if (!fits) fail(path, other);
}

static void print(const llama_next_file *file, int32_t token) {
  const int32_t *start = file->text.starts.aligned + token;
  fwrite(file->text.bytes.aligned + start[0], 1, (size_t)(start[1] - start[0]), stdout);
  fflush(stdout);
}

int main(int argc, char **argv) {
  if (argc < 4) fail("usage", "decode WEIGHTS COUNT TOKEN...");
  llama_next_file file;
  llama_next_cache cache;
  map(&file, argv[1]);
  check(llama_next_cache_alloc(&cache));
  int64_t length = argc - 3, vocab = file.stops.sizes[0], context = cache.k.sizes[2];
  if (length > context) fail("the prompt", "it is longer than the context");
  int64_t end = length + number_below(argv[2], context - length + 1, "not a count that fits the context");

  int32_t *text = malloc((size_t)(end + 1) * sizeof *text);
  if (!text) fail("the prompt", strerror(errno));
  for (int64_t n = 0; n < length; n++)
    text[n] = number_below(argv[3 + n], vocab, "not one of the model's tokens");

  // The first call reads the whole prompt, and each later one the token that the last call wrote.
  for (int32_t at = 0, n = (int32_t)length; n < end; at = n++) {
    kina_memref_i32_1 unread = kina_view_i32_1(text + at, n - at);
    kina_memref_i32_0 start = kina_view_i32_0(&at), token = kina_view_i32_0(text + n);
    check(llama_next_trees(&file, &cache, &unread, &start, &cache, &token));
    if (file.stops.aligned[text[n]]) break;
    print(&file, text[n]);
  }
  putchar('\n');
  free(text);
  llama_next_cache_free(&cache);
  return 0;
}
