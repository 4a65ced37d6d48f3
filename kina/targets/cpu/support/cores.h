// Which cores the process may use, and how much of their time.
#pragma once

#include <dirent.h>
#include <dlfcn.h>
#include <limits.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cgroups.h"

// A program that links an archive need not link libdl.
#pragma weak dlsym

typedef struct {
  cpu_set_t bits[8];  // room for 8,192
} core_set;

static void add_cores_of_thread(core_set *cores, pid_t thread) {
  core_set own;
  if (sched_getaffinity(thread, sizeof own, own.bits) == 0)
    CPU_OR_S(sizeof own, cores->bits, cores->bits, own.bits);
}

// When told to bind threads, OpenMP pins the one that loads it. Its places are what that one had.
static void add_openmp_places(core_set *cores) {
  bool binds = getenv("OMP_PROC_BIND") || getenv("OMP_PLACES") || getenv("GOMP_CPU_AFFINITY") ||
               getenv("KMP_AFFINITY");
  if (!binds || !dlsym) return;
  int (*count_places)(void) = dlsym(RTLD_DEFAULT, "omp_get_num_places");
  int (*count_cores)(int) = dlsym(RTLD_DEFAULT, "omp_get_place_num_procs");
  void (*list_cores)(int, int *) = dlsym(RTLD_DEFAULT, "omp_get_place_proc_ids");
  if (!count_places || !count_cores || !list_cores) return;
  for (int place = 0; place < count_places(); place++) {
    int count = count_cores(place), ids[count + 1];
    list_cores(place, ids);
    for (int i = 0; i < count; i++) CPU_SET_S(ids[i], sizeof *cores, cores->bits);
  }
}

// Those of any thread, since another library may have pinned the calling one.
static core_set cores_of_process(void) {
  core_set cores = {0};
  add_cores_of_thread(&cores, 0);
  DIR *threads = opendir("/proc/self/task");
  if (threads) {
    for (struct dirent *entry; (entry = readdir(threads));)
      add_cores_of_thread(&cores, atoi(entry->d_name));
    closedir(threads);
  }
  add_openmp_places(&cores);
  return cores;
}

// In cores, rounded up. Versions 2 and 1 of control groups name their files differently.
static long quota_of_group(const char *folder) {
  long quota = 0, period = 0;
  read_numbers(folder, "cpu.max", &quota, &period);
  read_numbers(folder, "cpu.cfs_quota_us", &quota, NULL);
  read_numbers(folder, "cpu.cfs_period_us", &period, NULL);
  return quota > 0 && period > 0 ? (quota + period - 1) / period : LONG_MAX;
}

// How many cores' worth of time the process may take, or `LONG_MAX`.
static long quota_of_process(void) { return limit_of_process("cpu", quota_of_group); }
