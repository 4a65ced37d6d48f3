// Works out, as a call starts, all that depends on its run-time sizes.
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "entry.h"
#include "tables.h"

// An export at the sizes of its last call in one workspace.
struct kina_instance {
  kina_export function;  // with the leaves below
  const kina_export *origin;
  kina_instance *next;
  bool is_ready;  // whether all the words follow from the first, which are the run-time sizes
  int64_t *words;
  kina_leaf leaves[];
};

static kina_instance *new_instance(const kina_export *function) {
  const kina_sizing *sizing = function->sizing;
  const int32_t leaf_count = function->parameter_count + function->result_count;
  const size_t leaf_bytes = leaf_count * sizeof(kina_leaf);
  const size_t word_bytes = sizing->word_count * sizeof(int64_t);
  kina_instance *instance = malloc(sizeof *instance + leaf_bytes + word_bytes);
  if (!instance) return NULL;
  *instance = (kina_instance){.function = *function, .origin = function};
  instance->function.leaves = memcpy(instance->leaves, function->leaves, leaf_bytes);
  instance->words = memcpy(instance->leaves + leaf_count, sizing->words, word_bytes);
  return instance;
}

static kina_instance *instance_of(kina_workspace *workspace, const kina_export *function) {
  kina_instance **link = &workspace->instances;
  while (*link && (*link)->origin != function) link = &(*link)->next;
  if (!*link) *link = new_instance(function);
  return *link;
}

void kina_free_instances(kina_instance *first) {
  for (kina_instance *next; first; first = next) {
    next = first->next;
    free(first);
  }
}

static void explain_variable(const kina_instance *instance, int32_t variable, bool is_first) {
  kina_explain_more("%s`%s` is %lld", is_first ? "" : " and ",
                    instance->function.sizing->variables[variable].name,
                    (long long)instance->words[variable]);
}

static void explain_variables(const kina_instance *instance) {
  for (int32_t variable = 0; variable < instance->function.sizing->variable_count; variable++)
    explain_variable(instance, variable, variable == 0);
}

void kina_explain_sizes(const kina_export *function) {
  kina_explain_more(", where ");
  explain_variables((const kina_instance *)function);
}

static int32_t refuse(const kina_instance *instance, const kina_requirement *requirement) {
  for (const int32_t *variable = requirement->variables; *variable >= 0; variable++)
    explain_variable(instance, *variable, variable == requirement->variables);
  kina_explain_more("%s", requirement->text);
  return KINA_BAD_SIZE;
}

// It rounds down. Kernels may divide by a size that is 0 where they have nothing to do.
static bool divide_overflows(int64_t left, int64_t right, int64_t *quotient) {
  if (left == INT64_MIN && right == -1) return true;
  *quotient = right ? left / right - (left % right && (left < 0) != (right < 0)) : 0;
  return false;
}

static int32_t run_steps(kina_instance *instance) {
  const kina_sizing *sizing = instance->function.sizing;
  int64_t *words = instance->words;
  for (const kina_size_step *step = sizing->steps; step < sizing->steps + sizing->step_count;
       step++) {
    const int64_t left = words[step->left], right = words[step->right];
    bool overflows = false;
    switch (step->operation) {
      case SIZE_OPERATION_COPY:
        words[step->target] = left;
        break;
      case SIZE_OPERATION_ADD:
        overflows = __builtin_add_overflow(left, right, &words[step->target]);
        break;
      case SIZE_OPERATION_MULTIPLY:
        overflows = __builtin_mul_overflow(left, right, &words[step->target]);
        break;
      case SIZE_OPERATION_DIVIDE:
        overflows = divide_overflows(left, right, &words[step->target]);
        break;
      case SIZE_OPERATION_MAXIMUM:
        words[step->target] = left > right ? left : right;
        break;
      case SIZE_OPERATION_MINIMUM:
        words[step->target] = left < right ? left : right;
        break;
      case SIZE_OPERATION_REQUIRE:
        if (left < 0) return refuse(instance, &sizing->requirements[step->target]);
    }
    if (!overflows) continue;
    explain_variables(instance);
    kina_explain_more(", but then a count of elements or bytes overflows 64 bits");
    return KINA_BAD_SIZE;
  }
  return KINA_OK;
}

static void read_layout(kina_instance *instance) {
  kina_export *function = &instance->function;
  const int64_t *word = instance->words + function->sizing->layout;
  function->arena_bytes = *word++;
  function->scratch_bytes = *word++;
  for (int32_t index = 0; index < function->parameter_count + function->result_count; index++) {
    kina_leaf *leaf = &instance->leaves[index];
    leaf->bytes = *word++;
    leaf->sizes = word;
    word += leaf->rank;
  }
}

int32_t kina_apply_sizes(kina_workspace *workspace, const kina_export **function,
                         kina_shape_of *shape_of, const void *arguments, int64_t **words) {
  kina_instance *instance = instance_of(workspace, *function);
  if (!instance) return KINA_OUT_OF_MEMORY;
  const kina_sizing *sizing = instance->function.sizing;
  for (int32_t number = 0; number < sizing->variable_count; number++) {
    const kina_variable *variable = &sizing->variables[number];
    const int64_t *shape = shape_of(arguments, variable->leaf, &instance->leaves[variable->leaf]);
    if (!shape) return KINA_BAD_DESCRIPTOR;
    instance->is_ready &= instance->words[number] == shape[variable->axis];
    instance->words[number] = shape[variable->axis];
  }
  if (!instance->is_ready) {
    const int32_t status = run_steps(instance);
    if (status) return status;
    read_layout(instance);
    instance->is_ready = true;
  }
  *function = &instance->function;
  *words = instance->words;
  return KINA_OK;
}
