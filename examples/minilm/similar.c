// Says how alike each sentence is to the first, with no Python. A sentence is a line of tokens.
// Usage: similar WEIGHTS < TOKENS
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <string.h>

#include "libembed.h"

static void fail(const char* reason) {
  fprintf(stderr, "error: %s\n", reason);
  exit(1);
}

static void check(int32_t code) {
  if (code != KINA_OK) fail(*minilm_last_error() ? minilm_last_error() : kina_status_text(code));
}

// The handle keeps the weights, packed for the products, so the tree is needed only until then.
static void open_model(minilm_embed_handle* model, const char* path) {
  minilm_embed_weights weights;
  check(minilm_embed_weights_alloc(&weights));
  check(minilm_embed_weights_load(&weights, path));
  check(minilm_embed_bind(model, &weights));
  minilm_embed_weights_free(&weights);
}

static void embed(const minilm_embed_handle* model, char* line, size_t room,
                  minilm_embed_result* vector) {
  int64_t *ids = malloc(2 * room * sizeof *ids), length = 0;
  if (!ids) fail("out of memory");
  int64_t* mask = ids + room;
  for (char* rest; ids[length] = strtoll(line, &rest, 10), rest != line; line = rest)
    mask[length++] = 1;
  if (line[strspn(line, " \t\r\n")]) fail("a line must hold only numbers");
  const minilm_embed_tokens tokens = {kina_view_i64_2(ids, 1, length),
                                      kina_view_i64_2(mask, 1, length)};
  check(minilm_embed_result_alloc(vector, minilm_embed_sizes_of(model, &tokens)));
  check(minilm_embed_trees(model, &tokens, vector));
  free(ids);
}

int main(int argc, char** argv) {
  if (argc != 2) fail("usage: similar WEIGHTS < TOKENS");
  minilm_embed_handle model;
  open_model(&model, argv[1]);
  char* line = NULL;
  size_t room = 0;
  if (getline(&line, &room, stdin) < 0) fail("there is no sentence");
  minilm_embed_result first, next;
  embed(&model, line, room, &first);
  while (getline(&line, &room, stdin) >= 0) {
    embed(&model, line, room, &next);
    double cosine = 0;
    for (int64_t i = 0; i < next.sizes[1]; i++) cosine += first.aligned[i] * next.aligned[i];
    printf("%.4f\n", cosine);
    minilm_embed_result_free(&next);
  }
  minilm_embed_result_free(&first);
  minilm_embed_handle_free(&model);
  free(line);
  return 0;
}
