// Trains StoryLM on the bytes of a file and then samples from it, with no Python.
// Usage: storylm FILE [STEPS]
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "libmodel.h"

enum { SAMPLE_BYTES = 300, REPORT_EVERY = 20 };

static void fail(const char *subject, const char *reason) {
  fprintf(stderr, "error: %s: %s\n", subject, reason);
  exit(1);
}

#define CHECK(call)                                             \
  do {                                                          \
    int32_t code = (call);                                      \
    if (code != KINA_OK) fail(#call, kina_status_text(code));   \
  } while (0)

static unsigned char *read_file(const char *path, int64_t *length) {
  FILE *file = fopen(path, "rb");
  if (!file) fail(path, strerror(errno));
  unsigned char *bytes = NULL;
  size_t size = 0;
  for (size_t room = 1 << 16; !feof(file); room *= 2) {
    if (!(bytes = (unsigned char *)realloc(bytes, room))) fail(path, "out of memory");
    size += fread(bytes + size, 1, room - size, file);
    if (ferror(file)) fail(path, strerror(errno));
  }
  fclose(file);
  *length = (int64_t)size;
  return bytes;
}

static void train(model_train_step_p *params, model_init_key *key, const char *path, int32_t steps) {
  model_train_step_state state;  // Zeros, as AdamW starts.
  model_train_step_tokens tokens, targets;
  model_draw_result starts;
  CHECK(model_train_step_state_alloc(&state));
  CHECK(model_train_step_tokens_alloc(&tokens));
  CHECK(model_train_step_tokens_alloc(&targets));
  CHECK(model_draw_result_alloc(&starts));

  int64_t length, batch = tokens.sizes[0], window = tokens.sizes[1];
  unsigned char *text = read_file(path, &length);
  if (length <= window) fail(path, length ? "the text is too short" : "the file is empty");
  int64_t places = length - window;
  int32_t warmup = steps / 20;
  float peak = 1e-3f, loss;
  kina_memref_i64_0 places_view = kina_view_i64_0(&places);
  kina_memref_f32_0 loss_view = kina_view_f32_0(&loss);
  model_train_step_schedule schedule;
  schedule.peak = kina_view_f32_0(&peak);
  schedule.warmup = kina_view_i32_0(&warmup);
  schedule.steps = kina_view_i32_0(&steps);

  for (int32_t step = 0; step < steps; step++) {
    CHECK(model_draw_trees(key, &state.step, &places_view, &starts));
    for (int64_t i = 0; i < batch * window; i++) {
      const unsigned char *at = text + starts.aligned[i / window] + i % window;
      tokens.aligned[i] = at[0];
      targets.aligned[i] = at[1];
    }
    CHECK(model_train_step_trees(params, &state, &tokens, &targets, &schedule, params, &state,
                                 &loss_view));
    if (step % REPORT_EVERY == 0 || step == steps - 1) printf("step %d loss %.4f\n", step + 1, loss);
    fflush(stdout);
  }
  free(text);
  model_draw_result_free(&starts);
  model_train_step_tokens_free(&targets);
  model_train_step_tokens_free(&tokens);
  model_train_step_state_free(&state);
}

static void sample(model_text_p *params, model_pick_key *key) {
  model_text_cache cache;
  model_pick_logits logits;
  CHECK(model_text_cache_alloc(&cache));
  CHECK(model_pick_logits_alloc(&logits));

  int32_t text[SAMPLE_BYTES + 1] = {'\n'}, context = (int32_t)params->positions.sizes[0], n, at = 0;
  float temperature = 0.8f;
  kina_memref_i32_0 n_view = kina_view_i32_0(&n), at_view = kina_view_i32_0(&at);
  kina_memref_f32_0 temperature_view = kina_view_f32_0(&temperature);
  int32_t first = 0;  // The byte at position 0 of the cache.
  for (n = 0; n < SAMPLE_BYTES; n++) {
    if (at == context) {  // The cache is full, so the newer half is read again.
      first = n + 1 - (context + 1) / 2;
      at = 0;
    }
    kina_memref_i32_1 unread = kina_view_i32_1(&text[first + at], n + 1 - first - at);
    CHECK(model_text_trees(params, &cache, &unread, &at_view, &cache, &logits));
    at = n + 1 - first;
    kina_memref_i32_0 next = kina_view_i32_0(&text[n + 1]);
    CHECK(model_pick_trees(&logits, key, &n_view, &temperature_view, &next));
    putchar(text[n + 1]);
  }
  putchar('\n');
  model_pick_logits_free(&logits);
  model_text_cache_free(&cache);
}

int main(int argc, char **argv) {
  if (argc < 2 || argc > 3) fail("usage", "storylm FILE [STEPS]");
  char *rest = NULL;
  long steps = argc == 3 ? strtol(argv[2], &rest, 10) : 500;
  if (steps < 1 || steps > INT32_MAX || (rest && *rest)) fail(argv[2], "not a number of steps");

  uint32_t seed[2] = {0, 0};
  model_init_key key = kina_view_u32_1(seed, 2);
  model_init_result params;
  CHECK(model_init_result_alloc(&params));
  CHECK(model_init_trees(&key, &params));
  train(&params, &key, argv[1], (int32_t)steps);
  sample(&params, &key);
  model_init_result_free(&params);
  return 0;
}
