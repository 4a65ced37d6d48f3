// Whether a call can have its memory. Linux grants far more than it has, and kills whoever uses it.
#define _GNU_SOURCE
#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/sysinfo.h>

#include "cgroups.h"
#include "entry.h"

enum { ALWAYS_FITS = 16 << 20 };

// Versions 2 and 1 of control groups name their files differently.
static long memory_of_group(const char *folder) {
  long limit = LONG_MAX;
  read_numbers(folder, "memory.max", &limit, NULL);
  read_numbers(folder, "memory.limit_in_bytes", &limit, NULL);
  return limit;
}

static uint64_t memory_of_process(void) {
  struct sysinfo machine;
  if (sysinfo(&machine)) return INT64_MAX;
  const uint64_t ram = (uint64_t)machine.totalram * machine.mem_unit;
  const uint64_t group = limit_of_process("memory", memory_of_group);
  return (group < ram ? group : ram) + (uint64_t)machine.totalswap * machine.mem_unit;
}

// A file holds such memory, so it may be larger than the machine's.
static bool is_shared_mapping(const char *data) {
  FILE *maps = fopen("/proc/self/maps", "re");
  if (!maps) return false;
  uintptr_t start, end;
  char mode[5];
  bool is_shared = false;
  while (fscanf(maps, "%" SCNxPTR "-%" SCNxPTR " %4s%*[^\n]", &start, &end, mode) == 3)
    if (start <= (uintptr_t)data && (uintptr_t)data < end) is_shared = mode[3] == 's';
  fclose(maps);
  return is_shared;
}

static double bytes_written(const kina_export *function, char *const *slots, bool skip_files) {
  double bytes = (double)function->arena_bytes + function->scratch_bytes;
  for (int32_t result = 0; slots && result < function->result_count; result++) {
    const int32_t index = function->parameter_count + result;
    if (!skip_files || !is_shared_mapping(slots[index])) bytes += function->leaves[index].bytes;
  }
  return bytes;
}

int kina_fits_in_memory(const kina_export *function, char *const *slots) {
  // Reading the limit is slow, so that is done only where the last reading would refuse.
  static _Atomic uint64_t limit = ALWAYS_FITS;
  if (bytes_written(function, slots, false) <= limit) return 1;
  const uint64_t now = limit = memory_of_process();
  const double bytes = bytes_written(function, slots, true);
  if (bytes <= now) return 1;
  kina_explain("the call needs %.0f MB, and the process may have %.0f MB", bytes / 1e6, now / 1e6);
  return 0;
}
