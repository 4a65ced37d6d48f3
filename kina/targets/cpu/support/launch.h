// The table of a kernel's launch, and how its operands are found.
#ifndef KINA_LAUNCH_H
#define KINA_LAUNCH_H

#include "support.h"

enum { SCRATCH_SLOT = -1, NULL_SLOT = -2 };

typedef void kernel_function(char **addresses, int64_t rows, int64_t columns);

// `offset` bytes from the address in a slot. In scratch, it counts from the end of a thread's block.
typedef struct {
  int64_t slot, offset;
} place;

// After the grid's sizes come, for each operand, a place and a stride in bytes for each axis.
typedef struct {
  int64_t operands, rank, tile, tasks;
  int64_t grid[];
} launch_table;

typedef struct {
  const kina_call *call;
  char **slots;
  const launch_table *table;
  kernel_function *kernel;
} launch;

// The addresses of the operands at one point of the grid. A position is passed as an address too.
static inline void locate(const launch *job, const int64_t *point, int thread, char **addresses) {
  const int64_t rank = job->table->rank;
  const int64_t *operand = job->table->grid + rank;
  for (int64_t i = 0; i < job->table->operands; i++, operand += 2 + rank) {
    uintptr_t address = operand[1];
    if (operand[0] >= 0)
      address += (uintptr_t)job->slots[operand[0]];
    else if (operand[0] == SCRATCH_SLOT)
      address += (uintptr_t)kina_scratch(job->call, thread + 1);
    for (int64_t axis = 0; axis < rank; axis++) address += point[axis] * operand[2 + axis];
    addresses[i] = (char *)address;
  }
}

#endif
