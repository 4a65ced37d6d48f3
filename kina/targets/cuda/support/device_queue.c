// The steps of a body.
//
// A launch or a copy is only written down, with its addresses. The queue goes to the GPU when the
// host needs a result, which is usually once, as the call ends. The second time that the very same
// queue comes, it is captured as a CUDA graph, and from then on it costs one launch. So loops and
// branches need no rules of their own: other work or other addresses are just another queue.
#include <stdlib.h>
#include <string.h>

#include "device_state.h"
#include "tables.h"

enum { MOST_COMMANDS = 4096, MOST_GRAPHS = 32 };

// A command is one of these with a target, a source and a size; or else the address of a
// `device_launch`, with the address of each operand.
enum { COPY = 1, UPLOAD, COPY_WORDS = 4 };

static struct {
  device_address *words;
  size_t length, capacity, commands;
} queue;

typedef struct {
  device_address *words;
  size_t length;
  struct CUgraphExec_st *graph;  // NULL while the queue has come only once
} known_queue;

static known_queue known[MOST_GRAPHS];  // the most recently used first

static int launch(const device_launch *table, device_address *operands,
                  struct CUstream_st *stream) {
  static device_address no_profile;
  void *parameters[table->operands.count + 2];
  for (int64_t i = 0; i < table->operands.count; i++) parameters[i] = &operands[i];
  // Triton gives each kernel two more parameters. The driver reads only those that a kernel has.
  parameters[table->operands.count] = &kina_gpu.scratch;
  parameters[table->operands.count + 1] = &no_profile;
  return TRY(cuLaunchKernel, kina_gpu.kernels[table->kernel], table->blocks, 1, 1, table->threads,
             1, 1, kina_device_kernels[table->kernel].shared_bytes, stream, parameters, NULL);
}

static int issue(struct CUstream_st *stream) {
  for (device_address *word = queue.words; word < queue.words + queue.length;) {
    if (*word == COPY) {
      if (!TRY(cuMemcpyDtoDAsync_v2, word[1], word[2], word[3], stream)) return 0;
      word += COPY_WORDS;
    } else if (*word == UPLOAD) {
      if (!TRY(cuMemcpyHtoDAsync_v2, word[1], (const void *)word[2], word[3], stream)) return 0;
      word += COPY_WORDS;
    } else {
      const device_launch *table = (const device_launch *)*word;
      if (!launch(table, word + 1, stream)) return 0;
      word += 1 + table->operands.count;
    }
  }
  return 1;
}

static int capture(known_queue *entry) {
  struct CUstream_st *stream = kina_gpu.capture_stream;
  struct CUgraph_st *graph = NULL;
  struct CUgraphExec_st *runnable;
  if (!TRY(cuStreamBeginCapture_v2, stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)) return 0;
  const int is_issued = issue(stream);
  if (!TRY(cuStreamEndCapture, stream, &graph)) return 0;
  if (is_issued && TRY(cuGraphInstantiateWithFlags, &runnable, graph, 0)) entry->graph = runnable;
  return TRY(cuGraphDestroy, graph) && entry->graph;
}

static void forget(known_queue *entry, int is_alive) {
  if (entry->graph && is_alive) TRY(cuGraphExecDestroy, entry->graph);
  free(entry->words);
  *entry = (known_queue){0};
}

// Brings the queue's entry to the front of `known`, and gives whether it had one already.
static int recall(void) {
  const size_t bytes = queue.length * sizeof *queue.words;
  int found = 0;
  while (found < MOST_GRAPHS &&
         (known[found].length != queue.length || memcmp(known[found].words, queue.words, bytes)))
    found++;
  const int is_known = found < MOST_GRAPHS;
  if (!is_known) {
    forget(&known[--found], 1);
    device_address *words = malloc(bytes);
    if (words) known[found] = (known_queue){memcpy(words, queue.words, bytes), queue.length, NULL};
  }
  const known_queue entry = known[found];
  memmove(known + 1, known, found * sizeof *known);
  known[0] = entry;
  return is_known;
}

void kina_device_discard_queue(void) { queue.length = queue.commands = 0; }

int kina_device_submit(void) {
  const int is_sent = queue.commands > 1 && recall()
                          ? (known->graph || capture(known)) && TRY(cuGraphLaunch, known->graph, NULL)
                          : issue(NULL);
  kina_device_discard_queue();
  return is_sent;
}

void kina_device_forget_graphs(int are_alive) {
  for (int i = 0; i < MOST_GRAPHS; i++) forget(&known[i], are_alive);
  free(queue.words);
  queue = (__typeof__(queue)){0};
}

// Room for one more command, or NULL.
static device_address *append(size_t words) {
  if (queue.commands == MOST_COMMANDS && !kina_device_submit()) return NULL;
  if (queue.length + words > queue.capacity) {
    const size_t capacity = 2 * (queue.length + words);
    device_address *larger = realloc(queue.words, capacity * sizeof *larger);
    if (!larger) return kina_device_fail(KINA_OUT_OF_MEMORY, "the host has no memory left"), NULL;
    queue.words = larger, queue.capacity = capacity;
  }
  queue.commands++, queue.length += words;
  return queue.words + queue.length - words;
}

static int append_copy(int kind, device_address target, device_address source, size_t bytes) {
  device_address *word = append(COPY_WORDS);
  if (word) word[0] = kind, word[1] = target, word[2] = source, word[3] = bytes;
  return word != NULL;
}

int kina_device_queue_copy(device_address target, device_address source, size_t bytes) {
  return append_copy(COPY, target, source, bytes);
}

int kina_device_queue_upload(device_address target, const void *pinned, size_t bytes) {
  return append_copy(UPLOAD, target, (device_address)pinned, bytes);
}

// A step that fails leaves the body, and `kina_gpu.status` or the mailbox says why.
static void require(kina_call *call, int condition) {
  if (!condition) longjmp(call->failure, KINA_DEVICE_FAILED);
}

static char *on_host(char **slots, place at) { return slots[at.slot] + at.offset; }

static device_address on_device(char **slots, place at) {
  return (device_address)slots[at.slot] + at.offset;
}

void kina_device_launch(kina_call *call, char **slots, const device_launch *table) {
  device_address *word = append(1 + table->operands.count);
  require(call, word != NULL);
  *word++ = (device_address)table;
  for (int64_t i = 0; i < table->operands.count; i++)
    word[i] = on_device(slots, ITEMS(table->operands)[i]);
}

void kina_device_copy(kina_call *call, char **slots, const copy_table *table) {
  const device_address source = on_device(slots, table->source),
                       target = on_device(slots, table->target);
  if (source != target)  // or else the caller passed a parameter as its own result
    require(call, kina_device_queue_copy(target, source, table->bytes));
}

void kina_device_wait(kina_call *call, char **slots) {
  (void)slots;
  require(call, kina_device_submit() && TRY(cuStreamSynchronize, NULL) &&
                    !kina_gpu.mailbox->failed_check);
}

void kina_device_upload(kina_call *call, char **slots, const copy_table *table) {
  kina_device_wait(call, slots);
  require(call, TRY(cuMemcpyHtoD_v2, on_device(slots, table->target), on_host(slots, table->source),
                    table->bytes));
}

void kina_device_download(kina_call *call, char **slots, const copy_table *table) {
  kina_device_wait(call, slots);
  require(call, TRY(cuMemcpyDtoH_v2, on_host(slots, table->target), on_device(slots, table->source),
                    table->bytes));
}
