// For each file, prints the bytes of every leaf after a load, or else the code and its details.
#include "check.h"
#include "libmodel.h"

int main(int argc, char** argv) {
  m_f_p tree;
  CHECK(m_f_p_alloc(&tree) == KINA_OK);
  for (int i = 1; i < argc; i++) {
    const int32_t code = m_f_p_load(&tree, argv[i]);
    printf("%d %s", code, m_last_error());
    const unsigned char* memory = (const unsigned char*)tree.a_b.aligned;
    for (size_t at = 0; code == KINA_OK && at < m_f_p_BYTES; at++) printf("%02x", memory[at]);
    putchar('\n');
  }
  CHECK(m_f_p_load(&tree, NULL) == KINA_BAD_FILE);
  CHECK(m_f_p_load(NULL, argv[1]) == KINA_BAD_DESCRIPTOR);
  m_f_result_0 result = tree;
  CHECK(m_f_result_0_load(&result, argv[1]) == KINA_OK);
  result.type_.aligned = NULL;
  CHECK(m_f_result_0_load(&result, argv[1]) == KINA_BAD_DESCRIPTOR);
  m_f_p_free(&tree);

  float x[3] = {0};
  kina_memref_f32_1 lone = kina_view_f32_1(x, 3);
  CHECK(m_f_x_load(&lone, "lone") == KINA_OK && x[2] == 3);
  lone.sizes[0] = 2;
  CHECK(m_f_x_load(&lone, "lone") == KINA_BAD_FILE);
  return 0;
}
