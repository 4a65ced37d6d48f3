// The limits that control groups put on the process.
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

// The tests give these folders of their own.
#ifndef KINA_CGROUP_LIST
#define KINA_CGROUP_LIST "/proc/self/cgroup"
#define KINA_CGROUP_ROOT "/sys/fs/cgroup"
#endif

// The limit that the files in one group's folder set, or `LONG_MAX`.
typedef long group_limit(const char *folder);

// Reads at most two numbers, and leaves alone those that are not there.
static void read_numbers(const char *folder, const char *name, long *first, long *second) {
  char path[PATH_MAX];
  if (snprintf(path, sizeof path, "%s/%s", folder, name) >= PATH_MAX) return;
  FILE *file = fopen(path, "re");
  if (!file) return;
  if (fscanf(file, "%ld", first) == 1 && second && fscanf(file, "%ld", second) != 1) *second = 0;
  fclose(file);
}

// The least limit of a group and those above it. In a container, only the top one may exist.
static long limit_along(const char *hierarchy, const char *group, group_limit *limit_of) {
  char folder[PATH_MAX];
  long least = LONG_MAX;
  const int root = snprintf(folder, sizeof folder, "%s/%s", KINA_CGROUP_ROOT, hierarchy);
  if (snprintf(folder + root, sizeof folder - root, "%s/", group) >= PATH_MAX - root) return least;
  for (char *end; (end = strrchr(folder + root, '/'));) {
    *end = '\0';
    long limit = limit_of(folder);
    if (limit < least) least = limit;
  }
  return least;
}

static bool lists(char *controllers, const char *controller) {
  for (char *name; (name = strsep(&controllers, ","));)
    if (strcmp(name, controller) == 0) return true;
  return false;
}

// The least limit that a controller, such as "cpu", puts on the process, or `LONG_MAX`.
static long limit_of_process(const char *controller, group_limit *limit_of) {
  long least = LONG_MAX;
  FILE *list = fopen(KINA_CGROUP_LIST, "re");
  if (!list) return least;
  // A line is `number:controllers:group`, and has no controllers in version 2.
  for (char line[PATH_MAX]; fgets(line, sizeof line, list);) {
    line[strcspn(line, "\n")] = '\0';
    char *group = line;
    strsep(&group, ":");
    char *controllers = strsep(&group, ":");
    if (!group) continue;
    long limit = *controllers == '\0'             ? limit_along("", group, limit_of)
                 : lists(controllers, controller) ? limit_along(controller, group, limit_of)
                                                  : LONG_MAX;
    if (limit < least) least = limit;
  }
  fclose(list);
  return least;
}
