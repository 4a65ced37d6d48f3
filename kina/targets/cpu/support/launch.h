// How the operands of a kernel's launch are found.
#pragma once

#include "support.h"
#include "tables.h"

typedef void kernel_function(char **addresses, int64_t rows, int64_t columns);

typedef struct {
  char **slots;
  const launch_table *table;
  kernel_function *kernel;
  const kina_part *temporaries;
} launch;

// The addresses of the operands at one point of the grid. A position is passed as an address too.
static inline void locate(const launch *job, const int64_t *point, int thread, char **addresses) {
  const int64_t rank = job->table->grid.count, count = job->table->operands.count;
  const launch_operand *operand = ITEMS(job->table->operands);
  for (int64_t i = 0; i < count; i++, operand++) {
    uintptr_t address = operand->start.offset;
    if (operand->start.slot >= 0)
      address += (uintptr_t)job->slots[operand->start.slot];
    else if (operand->start.slot != SLOT_NULL)
      address +=
          (uintptr_t)kina_part_of(job->temporaries[SLOT_TEMPORARY - operand->start.slot], thread);
    for (int64_t axis = 0; axis < rank; axis++)
      address += point[axis] * ITEMS(operand->strides)[axis];
    addresses[i] = (char *)address;
  }
}
