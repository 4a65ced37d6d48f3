// Runs the case of the thread pool that its argument names. Link with `--wrap=pthread_create`.
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support.h"

#define CHECK(condition)                                     \
  if (!(condition)) {                                        \
    fprintf(stderr, "line %d: %s\n", __LINE__, #condition); \
    _exit(1);                                                \
  }

enum { THREADS = 4, MOST_TASKS = 300, PATIENCE_SECONDS = 100 };

static atomic_int threads_started, threads_allowed = 1000;

int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);
int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes,
                          void *(*start)(void *), void *argument) {
  if (threads_started == threads_allowed) return EAGAIN;
  threads_started++;
  return __real_pthread_create(thread, attributes, start, argument);
}

typedef struct {
  int threads;
  atomic_int runs[MOST_TASKS], running[THREADS];
} tally;

static void count_run(void *context, int64_t index, int thread) {
  tally *seen = context;
  CHECK(0 <= thread && thread < seen->threads && seen->running[thread]++ == 0);
  for (volatile int delay = 0; delay < index % 7 * 100; delay++) continue;
  seen->runs[index]++;
  seen->running[thread]--;
}

static void *run_many_jobs(void *unused) {
  for (int job = 0; job < 2000; job++) {
    int count = job % 5 ? job % 11 : job % MOST_TASKS;
    tally seen = {.threads = 1 + job % THREADS};
    kina_parallel(&(kina_call){.threads = seen.threads}, count_run, &seen, count);
    for (int index = 0; index < MOST_TASKS; index++) CHECK(seen.runs[index] == (index < count));
  }
  return unused;
}

static double one_third(void) {
  volatile double three = 3;
  return 1 / three;
}

typedef struct {
  atomic_int arrived;
  double one_third;  // as the caller rounds it
} meeting;

// Each task waits for the others, so every thread must take one.
static void meet(void *context, int64_t index, int thread) {
  meeting *shared = context;
  sigset_t blocked;
  pthread_sigmask(SIG_BLOCK, NULL, &blocked);
  CHECK(index == thread && sigismember(&blocked, SIGINT) == (thread != 0));
  CHECK(one_third() == shared->one_third);
  for (shared->arrived++; shared->arrived < THREADS;) usleep(100);
}

static void all_threads_meet(void) {
  kina_parallel(&(kina_call){.threads = THREADS}, meet, &(meeting){0, one_third()}, THREADS);
}

static void each_task_once(void) { run_many_jobs(NULL); }

static void concurrent_callers(void) {
  pthread_t other;
  CHECK(pthread_create(&other, NULL, run_many_jobs, NULL) == 0);
  run_many_jobs(NULL);
  pthread_join(other, NULL);
}

static void too_few_threads(void) {
  threads_allowed = 1;
  run_many_jobs(NULL);
  CHECK(threads_started == 1);
}

static void no_threads(void) {
  threads_allowed = 0;
  run_many_jobs(NULL);
}

static void lazy_start(void) {
  kina_parallel(&(kina_call){.threads = THREADS}, count_run, &(tally){.threads = 1}, 1);
  CHECK(threads_started == 0);
  all_threads_meet();
  CHECK(threads_started == THREADS - 1);
}

static void rounding(void) {
  all_threads_meet();
  fesetround(FE_UPWARD);
  all_threads_meet();
}

// The first task of the worker's share lasts until the rest are done.
static void stall_one(void *context, int64_t index, int thread) {
  atomic_int *done = context;
  (void)thread;
  while (index == MOST_TASKS / 2 && *done < MOST_TASKS - 1) usleep(100);
  ++*done;
}

static void stealing(void) {
  for (int job = 0; job < 20; job++) {
    atomic_int done = 0;
    kina_parallel(&(kina_call){.threads = 2}, stall_one, &done, MOST_TASKS);
    CHECK(done == MOST_TASKS);
  }
}

static int sleeping_threads(void) {
  int sleeping = 0;
  DIR *threads = opendir("/proc/self/task");
  for (struct dirent *entry; (entry = readdir(threads));) {
    char path[300], state = 0;
    snprintf(path, sizeof path, "/proc/self/task/%s/stat", entry->d_name);
    FILE *file = entry->d_name[0] == '.' ? NULL : fopen(path, "r");
    if (file == NULL) continue;
    sleeping += fscanf(file, "%*d %*s %c", &state) == 1 && state == 'S';
    fclose(file);
  }
  closedir(threads);
  return sleeping;
}

static void sleep_and_wake(void) {
  for (int round = 0; round < 3; round++) {
    all_threads_meet();
    while (sleeping_threads() < THREADS - 1) usleep(1000);
  }
}

static void fork_during_a_job(void) {
  pthread_t other;
  CHECK(pthread_create(&other, NULL, run_many_jobs, NULL) == 0);
  for (int round = 0; round < 20; round++) {
    pid_t child = fork();
    if (child == 0) {
      alarm(PATIENCE_SECONDS);
      all_threads_meet();
      exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
  }
  pthread_join(other, NULL);
}

static void add_index(void *context, int64_t index, int thread) {
  ((int64_t(*)[16])context)[thread][0] += index;
}

static void very_many_tasks(void) {
  int64_t sums[2][16] = {0}, count = (1 << 24) + 5;
  kina_parallel(&(kina_call){.threads = 2}, add_index, sums, count);
  CHECK(sums[0][0] + sums[1][0] == count * (count - 1) / 2);
}

static void thread_count(void) { printf("%d\n", kina_thread_count()); }

static void note_cores(void *context, int64_t index, int thread) {
  (void)index;
  atomic_int *worker_cores = context;
  cpu_set_t cores;
  CHECK(sched_getaffinity(0, sizeof cores, &cores) == 0);
  if (thread > 0) *worker_cores = CPU_COUNT(&cores);
  while (*worker_cores == 0) sched_yield();
}

// Prints the count of threads, and on how many cores a worker may run.
static void *report_cores(void *unused) {
  atomic_int worker_cores = 0;
  kina_parallel(&(kina_call){.threads = 2}, note_cores, &worker_cores, 2);
  printf("%d %d\n", kina_thread_count(), worker_cores);
  return unused;
}

static void pinned_caller(void) {
  cpu_set_t one;
  CPU_ZERO(&one);
  CPU_SET(sched_getcpu(), &one);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setaffinity_np(&attributes, sizeof one, &one);
  pthread_t caller;
  CHECK(pthread_create(&caller, &attributes, report_cores, NULL) == 0);
  pthread_join(caller, NULL);
}

static void after_openmp(void) {
  CHECK(dlopen("libgomp.so.1", RTLD_NOW | RTLD_GLOBAL));
  cpu_set_t cores;
  CHECK(sched_getaffinity(0, sizeof cores, &cores) == 0 && CPU_COUNT(&cores) == 1);
  report_cores(NULL);
}

#define CASE(name) \
  if (strcmp(arguments[1], #name) == 0) return name(), 0;

int main(int count, char **arguments) {
  CHECK(count == 2);
  alarm(PATIENCE_SECONDS);
  CASE(each_task_once) CASE(concurrent_callers) CASE(too_few_threads) CASE(no_threads)
  CASE(lazy_start) CASE(rounding) CASE(stealing) CASE(sleep_and_wake) CASE(fork_during_a_job)
  CASE(very_many_tasks) CASE(thread_count) CASE(pinned_caller) CASE(after_openmp)
  return 2;
}
