// Prints whether a call fits in memory, for an arena and results of 64 MiB more than the swap.
#include <stdio.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>

#include "entry.h"

void kina_explain(const char *format, ...) { (void)format; }

int main(void) {
  struct sysinfo machine;
  sysinfo(&machine);
  const int64_t bytes = machine.totalswap * machine.mem_unit + (64 << 20);
  const kina_leaf result = {.bytes = bytes};
  const kina_export large_arena = {.arena_bytes = bytes};
  const kina_export large_result = {.result_count = 1, .leaves = &result};
  char *own = mmap(NULL, 1, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  char *in_file = mmap(NULL, 1, PROT_READ, MAP_SHARED, fileno(fopen("groups", "r")), 0);
  printf("%d", kina_fits_in_memory(&large_arena, NULL));
  printf("%d", kina_fits_in_memory(&large_result, &own));
  printf("%d", kina_fits_in_memory(&large_result, &in_file));
}
