// Runs one product as a step of a library would, with the scratch of either kind of build.
#include "entry.h"
#include "product.h"

kina_wrapper kina_run_checked;
const kina_export kina_exports[1];

static kina_gemm *gemm;
static const kina_product *product;

static int32_t run(kina_body *body, kina_call *call, char **slots) {
  (void)body, (void)slots;
  gemm(call, product);
  return KINA_OK;
}

int32_t run_gemm(kina_gemm *function, const kina_product *operands, int threads, int is_checked) {
  static kina_block scratch;
  kina_call call = {
      .threads = threads, .scratch_block = &scratch, .divide_scratch = kina_divide_block};
  char *slots[1];
  gemm = function;
  product = operands;
  if (!is_checked) return run(NULL, &call, slots);
  return kina_run_checked(&(kina_export){0}, &call, slots, NULL, 0, run);
}
