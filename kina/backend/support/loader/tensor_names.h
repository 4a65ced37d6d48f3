// The tensors of a file as the tree that their dotted names make: see `kina/runtime/weights.py`.
#pragma once

#include <search.h>
#include <stdio.h>
#include <stdlib.h>

#include "safetensors.h"

// Keys with one spelling are numbered up to this, so that a hostile file cannot take long.
enum { MOST_CLASHES = 99, ROOM_FOR_ENDING = sizeof "__99" + 1 };

// The start of some names, up to a dot.
typedef struct {
  kina_text name;
  const kina_stored* tensor;       // of exactly that name, or NULL
  const kina_stored *first, *end;  // those whose names go on
  size_t skip;                     // where they go on
} node;

static int exists(node at) { return at.tensor || at.first < at.end; }

static kina_text after(kina_text text, size_t skip) {
  return (kina_text){text.data + skip, text.length - skip};
}

static kina_text before_dot(kina_text text) {
  const char* dot = memchr(text.data, '.', text.length);
  return dot ? (kina_text){text.data, (size_t)(dot - text.data)} : text;
}

// The first tensor below `parent` whose name does not sort before `key` and then `next`. For a
// `next` of -1, that is `key` alone.
static const kina_stored* lower_bound(node parent, kina_text key, int next) {
  const kina_stored *low = parent.first, *high = parent.end;
  while (low < high) {
    const kina_stored* middle = low + (high - low) / 2;
    kina_text rest = after(middle->name, parent.skip);
    const int following = rest.length > key.length ? (unsigned char)rest.data[key.length] : -1;
    if (following >= 0) rest.length = key.length;
    const int order = kina_compare_texts(rest, key);
    if (order ? order < 0 : following < next) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

static node child(node parent, kina_text key) {
  const kina_stored* tensor = lower_bound(parent, key, -1);
  node found = {.name = {"", 0}, .skip = parent.skip + key.length + 1};
  if (tensor < lower_bound(parent, key, 0)) found.tensor = tensor;
  found.first = lower_bound(parent, key, '.');
  found.end = lower_bound(parent, key, '.' + 1);
  if (exists(found))
    found.name = (kina_text){(found.tensor ? tensor : found.first)->name.data, found.skip - 1};
  return found;
}

static node row(node parent, int64_t index) {
  char key[24];
  snprintf(key, sizeof key, "%lld", (long long)index);
  return child(parent, kina_text_of(key));
}

// Gives the key of the child that `*at` is in, and moves on to the next child.
static kina_text next_key(node parent, const kina_stored** at) {
  const kina_text rest = after((*at)->name, parent.skip), key = before_dot(rest);
  *at = key.length < rest.length ? child(parent, key).end : *at + 1;
  return key;
}

static int is_digit(char c) { return c >= '0' && c <= '9'; }

static int64_t count_children(node parent, int only_numbered) {
  int64_t count = 0;
  for (const kina_stored* at = parent.first; at < parent.end;) {
    const kina_text key = next_key(parent, &at);
    size_t digits = 0;
    while (digits < key.length && is_digit(key.data[digits])) digits++;
    count += !only_numbered || (digits && digits == key.length);
  }
  return count;
}

// The count of its children if they are numbered from 0, or else 0.
static int64_t sequence_length(node parent) {
  int64_t count = 0;
  while (exists(row(parent, count))) count++;
  return count && count == count_children(parent, 0) ? count : 0;
}

static int have_one_type(const kina_stored* a, const kina_stored* b) {
  if (!a || !b) return a == b;
  return a->dtype == b->dtype && a->rank == b->rank &&
         !memcmp(a->shape, b->shape, (size_t)a->rank * sizeof *a->shape);
}

static int are_alike(node a, node b) {
  if (!have_one_type(a.tensor, b.tensor) || a.end - a.first != b.end - b.first) return 0;
  for (const kina_stored *x = a.first, *y = b.first; x < a.end; x++, y++)
    if (kina_compare_texts(after(x->name, a.skip), after(y->name, b.skip)) || !have_one_type(x, y))
      return 0;
  return 1;
}

// `as_name` of `kina/names.py`. `name` has `ROOM_FOR_ENDING` bytes more than `key`.
static void spell(kina_text key, char* name) {
  static const char* const reserved[] = {KINA_RESERVED_NAMES};
  char* out = name;
  if (!key.length || is_digit(key.data[0])) *out++ = '_';
  for (size_t i = 0; i < key.length; i++) {
    const char c = key.data[i];
    const int is_letter = (c | 0x20) >= 'a' && (c | 0x20) <= 'z';
    if ((c & 0xC0) != 0x80) *out++ = is_letter || is_digit(c) ? c : '_';  // once for a character
  }
  *out = 0;
  for (size_t i = 0; i < sizeof reserved / sizeof *reserved; i++)
    if (!strcmp(name, reserved[i])) strcpy(out, "_");
}

static int order_strings(const void* a, const void* b) { return strcmp(a, b); }

// Numbers `name` until neither a child of `parent` nor `*taken` has it, or else gives 0.
static int make_distinct(char* name, node parent, void* const* taken) {
  char* ending = name + strlen(name);
  for (int count = 2; count <= MOST_CLASHES; count++) {
    if (!exists(child(parent, kina_text_of(name))) && !tfind(name, taken, order_strings)) return 1;
    snprintf(ending, sizeof "_99", "_%d", count);
  }
  return 0;
}

// The child whose key is no name, and that `spellable` of `kina/names.py` calls `field`.
static int32_t find_respelled(node parent, kina_text field, node* found) {
  kina_text* keys = malloc(((size_t)(parent.end - parent.first) + 1) * sizeof *keys);
  if (!keys) return KINA_OUT_OF_MEMORY;
  size_t count = 0;
  for (const kina_stored* at = parent.first; at < parent.end;)
    keys[count++] = next_key(parent, &at);
  qsort(keys, count, sizeof *keys, kina_order_by_text);
  void* taken = NULL;
  int32_t code = KINA_OK;
  for (size_t i = 0; i < count && !code && !exists(*found); i++) {
    char* name = malloc(keys[i].length + ROOM_FOR_ENDING);
    if (name) spell(keys[i], name);
    if (name && (kina_text_is(keys[i], name) || !make_distinct(name, parent, &taken))) {
      free(name);
    } else if (!name || !tsearch(name, &taken, order_strings)) {
      free(name);
      code = KINA_OUT_OF_MEMORY;
    } else if (kina_text_is(field, name)) {
      *found = child(parent, keys[i]);
    }
  }
  tdestroy(taken, free);
  free(keys);
  return code;
}
