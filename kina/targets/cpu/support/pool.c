// The thread pool. Tasks are claimed, never assigned, so a worker that is asleep, descheduled or
// missing holds up nobody: the others take its share.
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <time.h>

#include "cores.h"
#include "cpu.h"
#include "support.h"

enum {
  MAX_THREADS = 256,
  INDEX_BITS = 24,
  MAX_TASKS = (1 << INDEX_BITS) - 1,
  // A waiting thread spins, then offers its core to others between looks, and at last sleeps.
  SPIN_NANOSECONDS = 20 * 1000,
  WORKER_AWAKE_NANOSECONDS = 1000 * 1000,
  CALLER_AWAKE_NANOSECONDS = 300 * 1000,
};

// Processors fetch cache lines in pairs.
#define OWN_LINE _Alignas(128)

// A thread's unclaimed tasks. It is one word, so a claim holds for whichever job is current,
// however late the claimant is. For the same reason it says how many threads that job allows.
typedef union {
  struct {
    uint64_t begin : INDEX_BITS, end : INDEX_BITS, threads : 16;
  };
  uint64_t word;
} share;

// A count that threads can wait on.
typedef struct {
  OWN_LINE _Atomic uint64_t value;
  atomic_int sleepers;
  pthread_mutex_t mutex;
  pthread_cond_t changed;
} counter;

static struct {
  OWN_LINE atomic_bool taken;  // its holder alone posts jobs, and starts or stops workers
  int worker_count;
  bool cannot_grow;
  pthread_t workers[MAX_THREADS];

  // The job. Read it only after a claim: it cannot end before the claimed task does.
  OWN_LINE kina_task *task;
  void *context;
  int64_t first_index;
  uint64_t float_mode;
  atomic_int threads;
  atomic_bool stopping;

  counter jobs_posted, tasks_done;
  struct {
    OWN_LINE _Atomic uint64_t word;
  } shares[MAX_THREADS];
} pool;

// Workers round as the caller does, or the bits would depend on who ran a task.
static uint64_t float_controls(void) { return float_mode() & ~(uint64_t)FLOAT_MODE_FLAGS; }

#if defined(__x86_64__)
static void relax(void) { __builtin_ia32_pause(); }
#elif defined(__aarch64__)
static void relax(void) { __asm__ volatile("isb"); }
#else
#error "Kina's thread pool supports x86-64 and aarch64"
#endif

static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static void reset(counter *count) {
  count->value = 0;
  count->sleepers = 0;
  pthread_mutex_init(&count->mutex, NULL);
  pthread_cond_init(&count->changed, NULL);
}

static void advance(counter *count, uint64_t amount) {
  count->value += amount;
  if (count->sleepers == 0) return;
  // A sleeper holds the mutex from its last look until it waits.
  pthread_mutex_lock(&count->mutex);
  pthread_mutex_unlock(&count->mutex);
  pthread_cond_broadcast(&count->changed);
}

static bool reached_soon(counter *count, uint64_t goal) {
  for (int looks = 0; looks < 32; looks++) {
    if (count->value >= goal) return true;
    relax();
  }
  return false;
}

static void await(counter *count, uint64_t goal, int64_t awake_nanoseconds) {
  if (reached_soon(count, goal)) return;
  int64_t start = nanoseconds();
  for (int64_t waited = 0; waited < awake_nanoseconds; waited = nanoseconds() - start) {
    if (waited > SPIN_NANOSECONDS) sched_yield();
    if (reached_soon(count, goal)) return;
  }
  int cancel_state;  // a caller cancelled here would leave workers on its stack
  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
  pthread_mutex_lock(&count->mutex);
  count->sleepers++;
  while (count->value < goal) pthread_cond_wait(&count->changed, &count->mutex);
  count->sleepers--;
  pthread_mutex_unlock(&count->mutex);
  pthread_setcancelstate(cancel_state, NULL);
}

// Gives a task of `owner`'s share, or -1. Thieves take from the far end.
static int64_t claim(int owner, int thread) {
  _Atomic uint64_t *word = &pool.shares[owner].word;
  share seen = {.word = *word};
  while (seen.begin < seen.end && thread < seen.threads) {
    share rest = seen;
    int64_t index = owner == thread ? rest.begin++ : --rest.end;
    if (atomic_compare_exchange_weak(word, &seen.word, rest.word)) return index;
  }
  return -1;
}

// It reports at once, so that the caller does not wait while this thread looks for more.
static void run_share(int owner, int thread) {
  uint64_t done = 0;
  for (int64_t index; (index = claim(owner, thread)) >= 0; done++) {
    if (done == 0 && float_controls() != pool.float_mode) set_float_mode(pool.float_mode);
    pool.task(pool.context, pool.first_index + index, thread);
  }
  if (done > 0) advance(&pool.tasks_done, done);
}

static void run_tasks(int thread) {
  int threads = pool.threads;
  if (thread >= threads) return;
  run_share(thread, thread);
  // Each other share is in another core's cache. Fetched together, they cost one miss.
  for (int owner = 0; owner < threads; owner++) __builtin_prefetch(&pool.shares[owner]);
  for (int step = 1; step < threads; step++) run_share((thread + step) % threads, thread);
}

static void *work(void *thread) {
  for (;;) {
    uint64_t seen = pool.jobs_posted.value;
    if (pool.stopping) return NULL;
    run_tasks((int)(intptr_t)thread);
    await(&pool.jobs_posted, seen + 1, WORKER_AWAKE_NANOSECONDS);
  }
}

static void start_workers(int count) {
  if (pool.worker_count >= count || pool.cannot_grow) return;
  // Workers inherit the mask, so that signals go to the host's own threads. A fault can go to no
  // other thread, and would skip its handler if it were blocked.
  sigset_t all, previous;
  sigfillset(&all);
  sigdelset(&all, SIGSEGV);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  // They would also inherit the caller's cores, which may be only one.
  core_set cores = cores_of_process();
  while (pool.worker_count < count && !pool.cannot_grow) {
    pthread_t *worker = &pool.workers[pool.worker_count];
    void *thread = (void *)(intptr_t)(pool.worker_count + 1);
    pool.cannot_grow = pthread_create(worker, NULL, work, thread) != 0;
    if (pool.cannot_grow) break;
    pthread_setaffinity_np(*worker, sizeof cores, cores.bits);
    pool.worker_count++;
  }
  pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

static void run_job(int threads, int64_t count) {
  uint64_t goal = pool.tasks_done.value + count;
  atomic_store_explicit(&pool.threads, threads, memory_order_relaxed);
  for (int thread = 0; thread < threads; thread++) {
    share tasks = {{count * thread / threads, count * (thread + 1) / threads, threads}};
    atomic_store_explicit(&pool.shares[thread].word, tasks.word, memory_order_release);
  }
  advance(&pool.jobs_posted, 1);
  run_tasks(0);
  await(&pool.tasks_done, goal, CALLER_AWAKE_NANOSECONDS);
}

void kina_parallel(const kina_call *call, kina_task *task, void *context, int64_t count) {
  int threads = count < call->threads ? (int)count : call->threads;
  if (threads > MAX_THREADS) threads = MAX_THREADS;
  if (threads <= 1 || atomic_exchange(&pool.taken, true)) {
    for (int64_t index = 0; index < count; index++) task(context, index, 0);
    return;
  }
  start_workers(threads - 1);
  if (threads > pool.worker_count + 1) threads = pool.worker_count + 1;
  pool.task = task;
  pool.context = context;
  pool.float_mode = float_controls();
  for (int64_t first = 0; first < count; first += MAX_TASKS) {
    pool.first_index = first;
    run_job(threads, count - first < MAX_TASKS ? count - first : MAX_TASKS);
  }
  atomic_store_explicit(&pool.taken, false, memory_order_release);
}

// Anything but a positive whole number counts as unset.
static long requested_threads(void) {
  const char *text = getenv("KINA_NUM_THREADS");
  if (text == NULL) return 0;
  char *end;
  long count = strtol(text, &end, 10);
  return *end == '\0' ? count : 0;
}

static long usable_cores(void) {
  core_set cores = cores_of_process();
  long count = CPU_COUNT_S(sizeof cores, cores.bits), quota = quota_of_process();
  return count < 1 ? 1 : count < quota ? count : quota;
}

static atomic_int chosen_threads;

void kina_set_threads(int32_t count) { chosen_threads = count < MAX_THREADS ? count : MAX_THREADS; }

int kina_thread_count(void) {
  static atomic_int settled;
  const int chosen = chosen_threads;
  if (chosen > 0) return chosen;
  if (settled == 0) {
    long count = requested_threads();
    if (count < 1) count = usable_cores();
    int unset = 0;
    atomic_compare_exchange_strong(&settled, &unset, count < MAX_THREADS ? count : MAX_THREADS);
  }
  return settled;
}

// A forked child has none of the workers, and none of the callers that may have held the pool.
static void start_afresh(void) {
  for (int thread = 0; thread <= pool.worker_count; thread++) pool.shares[thread].word = 0;
  pool.worker_count = 0;
  pool.cannot_grow = false;
  reset(&pool.jobs_posted);
  reset(&pool.tasks_done);
  pool.taken = false;
}

__attribute__((constructor)) static void load(void) {
  start_afresh();
  pool.cannot_grow = pthread_atfork(NULL, NULL, start_afresh) != 0;
}

// Workers must be gone before `dlclose` unmaps their code. If the pool is taken, the process is
// exiting in the middle of a call, and the code stays.
__attribute__((destructor)) static void unload(void) {
  if (atomic_exchange(&pool.taken, true)) return;
  pool.stopping = true;
  advance(&pool.jobs_posted, 1);
  for (int worker = 0; worker < pool.worker_count; worker++)
    pthread_join(pool.workers[worker], NULL);
}
