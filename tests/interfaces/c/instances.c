// Lists the instances of one function, and calls each on the same weights.
#include <stdio.h>
#include <string.h>

#include "check.h"
#include "model.h"

int main(void) {
  static float w[3] = {1, 2, 3}, x[4 * 3] = {1, 1, 1, 0, 1, 0, 0, 0, 1, 2, 0, 0}, y[4];
  void *data[] = {w, x, y};
  for (const kina_export_info *f = model_exports(); f->name; f++) {
    const kina_leaf_info *rows = &f->leaves[1];
    CHECK(f->parameter_count == 2 && f->result_count == 1 && f->call(data) == KINA_OK);
    printf("%s %s %s %d %d %d:", f->name, f->leaves[0].name, rows->dtype, (int)rows->rank,
           (int)rows->sizes[0], (int)rows->bytes);
    for (int64_t row = 0; row < rows->sizes[0]; row++) printf(" %g", (double)y[row]);
    puts("");
  }
  data[0] = NULL;
  CHECK(model_exports()->call(data) == KINA_BAD_DESCRIPTOR);

  // The weights have one C type too.
  model_one_p p = {kina_view_f32_1(w, 3)};
  kina_memref_f32_2 input = kina_view_f32_2(x, 4, 3);
  kina_memref_f32_1 output = kina_view_f32_1(y, 4);
  return model_four_trees(&p, &input, &output) || strcmp(model_last_error(), "");
}
