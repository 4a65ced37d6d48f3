// Times the steps of a library that was built with `--profile`.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "tables.h"

typedef struct {
  const char *text;
  int64_t runs;
  double seconds, operations, bytes;
} tally;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static tally *tallies;
static int64_t capacity;
static char *last_report;
static _Thread_local double started;

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

void kina_profile_start(void) { started = now(); }

static int make_room(int64_t number) {
  if (number < capacity) return 1;
  const int64_t wanted = 2 * number + 16;
  tally *grown = realloc(tallies, wanted * sizeof *grown);
  if (!grown) return 0;
  memset(grown + capacity, 0, (wanted - capacity) * sizeof *grown);
  tallies = grown;
  capacity = wanted;
  return 1;
}

void kina_profile_stop(const profiled_step *finished, const char *text) {
  const double seconds = now() - started;
  pthread_mutex_lock(&lock);
  if (make_room(finished->number)) {
    tally *entry = &tallies[finished->number];
    *entry = (tally){text, entry->runs + 1, entry->seconds + seconds,
                     entry->operations + finished->operations, entry->bytes + finished->bytes};
  }
  pthread_mutex_unlock(&lock);
}

static int slowest_first(const void *left, const void *right) {
  const double a = ((const tally *)left)->seconds, b = ((const tally *)right)->seconds;
  return (a < b) - (a > b);
}

static void write_report(FILE *out) {
  double total = 0;
  for (int64_t i = 0; i < capacity; i++) total += tallies[i].seconds;
  qsort(tallies, capacity, sizeof *tallies, slowest_first);
  fprintf(out, "%6s %10s %9s %10s %8s %7s  %s\n", "share", "ms", "runs", "us/run", "GFLOP/s", "GB/s",
          "step");
  for (const tally *t = tallies; t < tallies + capacity; t++) {
    if (!t->runs) continue;
    const double rate = 1e-9 / t->seconds;
    fprintf(out, "%5.1f%% %10.3f %9lld %10.1f %8.1f %7.1f  %s\n", 100 * t->seconds / total,
            1e3 * t->seconds, (long long)t->runs, 1e6 * t->seconds / t->runs, t->operations * rate,
            t->bytes * rate, t->text);
  }
  fprintf(out, "%6s %10.3f\n", "total", 1e3 * total);
}

// The report on the calls since the last one. The text lasts until the next.
const char *kina_profile_report(void) {
  pthread_mutex_lock(&lock);
  free(last_report);
  last_report = NULL;
  size_t length;
  FILE *out = capacity ? open_memstream(&last_report, &length) : NULL;
  if (out) {
    write_report(out);
    fclose(out);
    free(tallies);
    tallies = NULL;
    capacity = 0;
  }
  const char *report = last_report ? last_report : "";
  pthread_mutex_unlock(&lock);
  return report;
}

// A program that never asks still gets its report.
__attribute__((destructor)) static void report_the_rest(void) {
  fputs(kina_profile_report(), stderr);
  free(last_report);
  last_report = NULL;
}
