// `print`. `kina/interpreter/printing.py` writes the same text.
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "support.h"
#include "tables.h"

enum { SHOWN = 8, SHOWN_AT_EACH_END = 3 };

typedef struct {
  const print_table *table;
  const char *data;
  char text[512];
} line;

#define APPEND(to, ...) \
  snprintf((to)->text + strlen((to)->text), sizeof(to)->text - strlen((to)->text), __VA_ARGS__)

// Element `position` in row-major order, extended to 64 bits.
static int64_t bits_at(const line *to, int64_t position) {
  const print_table *table = to->table;
  const int64_t *sizes = ITEMS(table->sizes), *strides = ITEMS(table->strides);
  const char *address = to->data;
  for (int64_t axis = table->sizes.count - 1; axis >= 0; position /= sizes[axis--])
    address += position % sizes[axis] * strides[axis] * table->itemsize;
  uint64_t bits = 0;
  memcpy(&bits, address, table->itemsize);
  const int spare = table->kind == KIND_SIGNED ? 64 - 8 * table->itemsize : 0;
  return (int64_t)(bits << spare) >> spare;
}

static double from_half(int64_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                      : exponent     ? ldexp(1024 + fraction, exponent - 25)
                                     : ldexp(fraction, -24);
  return bits >> 15 ? -size : size;
}

static double number_at(const line *to, int64_t position) {
  const int64_t bits = bits_at(to, position), kind = to->table->kind;
  if (kind != KIND_FLOAT && kind != KIND_BRAIN_FLOAT) return bits;
  if (kind == KIND_FLOAT && to->table->itemsize == 2) return from_half(bits);
  const int shift = kind == KIND_FLOAT ? 0 : 16;
  union { int64_t bits; double wide; float single; } number = {bits << shift};
  return to->table->itemsize == 8 ? number.wide : number.single;
}

// A NaN's sign means nothing, and C would show it.
static double plain(double number) { return isnan(number) ? NAN : number; }

static void append_elements(line *to, int64_t start, int64_t stop) {
  const int64_t kind = to->table->kind;
  for (int64_t position = start; position < stop; position++) {
    if (position > start) APPEND(to, ", ");
    if (kind == KIND_BOOLEAN)
      APPEND(to, "%s", bits_at(to, position) ? "true" : "false");
    else if (kind == KIND_SIGNED || kind == KIND_UNSIGNED)
      APPEND(to, "%lld", (long long)bits_at(to, position));
    else
      APPEND(to, "%g", plain(number_at(to, position)));
  }
}

static void append_summary(line *to, int64_t size) {
  double least = INFINITY, greatest = -INFINITY, total = 0;
  int64_t numbers = 0;
  for (int64_t position = 0; position < size; position++) {
    const double number = number_at(to, position);
    if (isnan(number)) continue;
    least = fmin(least, number), greatest = fmax(greatest, number);
    total += number, numbers++;
  }
  if (numbers) APPEND(to, "min %g, max %g, mean %g", least, greatest, plain(total / numbers));
  if (numbers < size) APPEND(to, "%s%lld nan", numbers ? ", " : "", (long long)(size - numbers));
}

static void append_shape(line *to) {
  APPEND(to, "[");
  for (int64_t axis = 0; axis < to->table->sizes.count; axis++)
    APPEND(to, "%s%lld", axis ? ", " : "", (long long)ITEMS(to->table->sizes)[axis]);
  APPEND(to, "]");
}

void kina_print(const kina_call *call, char **slots, const print_table *table, const char *label,
                const char *rest_of_label) {
  (void)call;
  line shape = {table, NULL, ""};
  if (table->shows_shape) append_shape(&shape);
  line to = {table, slots[table->start.slot] + table->start.offset, ""};
  int64_t size = 1;
  for (int64_t axis = 0; axis < table->sizes.count; axis++) size *= ITEMS(table->sizes)[axis];
  if (table->sizes.count) APPEND(&to, "[");
  append_elements(&to, 0, size <= SHOWN ? size : SHOWN_AT_EACH_END);
  if (size > SHOWN) {
    APPEND(&to, ", ..., ");
    append_elements(&to, size - SHOWN_AT_EACH_END, size);
    APPEND(&to, "] (");
    append_summary(&to, size);
  }
  const char *end = size > SHOWN ? ")" : table->sizes.count ? "]" : "";
  fprintf(stderr, "%s%s%s = %s%s\n", label, shape.text, rest_of_label, to.text, end);
}
