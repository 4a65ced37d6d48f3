// Checks the blockings of attention, its gradient, sorts and running sums, for random sizes.
// Layouts and dtypes only decide whether attention may stream, and how many sums advance together.
#include "attention_blocking.h"
#include "axes.h"
#include "blocking.h"

// Every index below `count` if they are few, and otherwise both ends and some between them.
#define FOR_SOME(i, count)                                                                 \
  for (int64_t i##_turn = 0, i = 0; i##_turn < min(count, 12);                             \
       i = ++i##_turn, i = (count) <= 12 ? i : i == 1 ? (count) - 1 : below(count))

static bool holds(extent room, int64_t rows, int64_t width) {
  return rows <= room.rows && round_up(width, LANES) <= room.pitch && room.pitch % LANES == 0;
}

static bool holds_panels(extent room, int64_t keys, int64_t width) {
  return keys <= room.rows * TILE_COLUMNS && width * TILE_COLUMNS <= room.pitch;
}

static bool is_short_sum(int64_t terms, int64_t run) {
  return divide_up(terms, run) <= run && (run <= 4096 || terms > 4096 * 4096);
}

// Each strip starts where the one before it ends: at the next head, or else at the next query.
static void check_strips(const blocking *b) {
  const attention_sizes sizes = b->sizes;
  const int64_t group = below(sizes.groups), first_head = group * sizes.heads;
  CHECK(strip_at(b, group, 0).head == first_head && strip_at(b, group, 0).query == 0);
  FOR_SOME(index, b->strips) {
    const strip s = strip_at(b, group, index), next = strip_at(b, group, index + 1);
    CHECK(s.heads > 0 && s.queries > 0 && rows_in(s) <= b->strip_rows);
    const bool ends_row = s.head + s.heads == first_head + sizes.heads;
    const bool is_last = ends_row && s.query + s.queries == sizes.queries;
    CHECK(is_last == (index == b->strips - 1));
    if (ends_row && !is_last) CHECK(next.head == first_head && next.query == s.query + s.queries);
    if (!ends_row)
      CHECK(next.head == s.head + s.heads && next.query == s.query && next.queries == s.queries);
  }
}

static void check_tiles(const blocking *b) {
  check_strips(b);
  CHECK(covers((cut){b->block_keys, b->blocks}, b->sizes.keys) && b->block_keys % LANES == 0);
  CHECK(b->strip_rows % LANES == 0 && holds(b->scratch[SCORES], b->strip_rows, b->block_keys));
  CHECK(is_short_sum(b->blocks, b->run_blocks) && is_short_sum(b->strips, b->run_strips));
  if (b->streams) {
    CHECK(b->sizes.key_width % LANES == 0 && b->sizes.value_width % LANES == 0);
    return;
  }
  CHECK(holds(b->scratch[KEYS], b->block_keys, b->sizes.key_width));
  CHECK(holds(b->scratch[VALUES], b->block_keys, b->sizes.value_width));
  CHECK(holds_panels(b->scratch[PACKED_KEYS], b->block_keys, b->sizes.key_width));
}

// It does not grow with the queries or the keys, but for `dq` where that is held.
static void check_scratch_size(const blocking *b, int parts, int64_t held_floats) {
  int64_t bytes[GRADIENT_PARTS], total = 0;
  for (int part = 0; part < parts; part++)
    total += bytes[part] = b->scratch[part].rows * b->scratch[part].pitch * sizeof(float);
  CHECK(total - held_floats * sizeof(float) <= 4 * KINA_USUAL_SCRATCH_BYTES);
  if (max(b->sizes.key_width, b->sizes.value_width) <= 256 && !held_floats)
    CHECK(is_usual_scratch(bytes, parts));
}

// Any keys may be visible, from the start of a vector on.
static void check_splits(const blocking *b) {
  const int64_t start = below(2) * below(b->sizes.keys) / LANES * LANES;
  const span visible = {start, below(2) ? b->sizes.keys : start + below(b->sizes.keys - start + 1)};
  int64_t next = visible.start;
  for (int64_t split = 0; split < b->splits; split++) {
    const span keys = keys_of_split(b, visible, split);
    CHECK(is_empty(keys) ? next == visible.stop : keys.start == next && next % LANES == 0);
    if (!is_empty(keys)) next = keys.stop;
  }
  CHECK(next == visible.stop);
}

static void check_forward(attention_sizes sizes, bool may_stream) {
  blocking b = {0};
  block_forward(&b, sizes, may_stream, any_threads());
  check_tiles(&b);
  check_splits(&b);
  CHECK(may_stream || !b.streams);
  CHECK(strips_of_task(&b, 0).stop == b.strips && strips_of_task(&b, b.group_tasks - 1).start == 0);
  FOR_SOME(task, b.group_tasks) {
    const span own = strips_of_task(&b, task);
    CHECK(!is_empty(own) && own.stop - own.start <= b.task_strips);
    CHECK(task == 0 || own.stop == strips_of_task(&b, task - 1).start);
  }
  CHECK(b.states >= (b.splits > 1 ? sizes.groups * b.strips * b.splits : b.task_strips));
  const int64_t states = b.states + (sizes.keys > b.run_blocks * b.block_keys) * b.task_strips;
  CHECK(holds(b.scratch[PEAKS], states, b.strip_rows));
  CHECK(holds(b.scratch[TOTALS], states, b.strip_rows));
  CHECK(holds(b.scratch[SUMS], states * b.strip_rows, sizes.value_width));
  CHECK(holds(b.scratch[QUERIES], b.task_strips * b.strip_rows, sizes.key_width));
  check_scratch_size(&b, FORWARD_PARTS, 0);
}

// A strip meets each set of blocks in one pass, and in each pass it belongs to one task.
static void check_passes(const blocking *b) {
  const int64_t index = below(b->strips), chosen = below(b->splits);
  int64_t passes = 0, tasks = 0;
  for (int64_t other = 0; other < b->splits; other++) {
    passes += has_strip(b, chosen, other, index);
    tasks += has_strip(b, other, chosen, index);
  }
  CHECK(passes == 1 && tasks == 1);
  CHECK(keys_of_block(b, 0).start == 0 && keys_of_block(b, b->blocks - 1).stop == b->sizes.keys);
  FOR_SOME(block, b->blocks) {
    const span keys = keys_of_block(b, block);
    CHECK(!is_empty(keys) && keys.stop - keys.start <= b->block_keys);
    CHECK(block == 0 || keys.start == keys_of_block(b, block - 1).stop);
  }
}

static void check_gradient(attention_sizes sizes) {
  blocking b = {0};
  block_gradient(&b, sizes);
  check_tiles(&b);
  check_passes(&b);
  const extent *room = b.scratch;
  CHECK(holds_panels(room[PACKED_VALUES], b.block_keys, sizes.value_width));
  CHECK(holds(room[DK], b.block_keys, sizes.key_width));
  CHECK(holds(room[DV], b.block_keys, sizes.value_width));
  CHECK(holds(room[QUERIES], b.strip_rows, sizes.key_width));
  CHECK(holds(room[RESULTS], b.strip_rows, sizes.value_width));
  CHECK(holds(room[COTANGENTS], b.strip_rows, sizes.value_width));
  CHECK(room[RESULTS].pitch == room[COTANGENTS].pitch);
  for (int part = WEIGHTS; part <= SCORE_COTANGENTS; part++)
    CHECK(room[part].pitch == SCORE_TILE_PITCH && holds(room[part], b.strip_rows, b.block_keys));

  CHECK(holds_dq(&b) == (divide_up(b.blocks, b.splits) > b.run_blocks));
  int64_t held = !holds_dq(&b), pass = below(b.splits);
  for (int64_t index = 0; holds_dq(&b) && index < min(b.strips, 500); index++)
    held += has_strip(&b, 0, pass, index);
  CHECK(holds(room[DQ], held * b.strip_rows, sizes.key_width));
  check_scratch_size(&b, GRADIENT_PARTS, holds_dq(&b) * room[DQ].rows * room[DQ].pitch);
}

static void check_attention(void) {
  const int64_t most = below(4) ? 4000 : INT32_MAX - 1024, few = below(2) ? 8 : 200;
  attention_sizes sizes = {.queries = size_up_to(most), .keys = size_up_to(most),
                           .groups = size_up_to(few), .heads = size_up_to(few)};
  const int64_t unit = below(2) ? 1 : 16;
  sizes.key_width = round_up(min(size_up_to(1024), 1024), unit);
  sizes.value_width = round_up(min(size_up_to(1024), 1024), unit);
  sprintf(case_text, "%ld groups of %ld heads, %ld queries, %ld keys, widths %ld and %ld",
          sizes.groups, sizes.heads, sizes.queries, sizes.keys, sizes.key_width, sizes.value_width);
  check_forward(sizes, below(2));
  check_gradient(sizes);
}

static void check_axes(void) {
  const axis_sizes sizes = {size_up_to(5000), size_up_to(below(2) ? 5000 : INT32_MAX - 1024),
                            below(2) ? 1 : size_up_to(5000)};
  const int64_t kept = below(2) ? sizes.length : min(size_up_to(sizes.length), sizes.length);
  const int64_t threads = any_threads(), width = size_up_to(256);
  sprintf(case_text, "[%ld, %ld, %ld], %ld kept, %ld threads, width %ld", sizes.outer, sizes.length,
          sizes.inner, kept, threads, width);
  const cumsum_blocking sums = block_cumsum(sizes, width);
  CHECK(sums.width == width && covers((cut){width, sums.groups_across}, sizes.inner));
  CHECK(covers(sums.tasks, sizes.outer * sums.groups_across));
  CHECK(sums.groups == sizes.outer * sums.groups_across);

  const sort_blocking sort = block_sort(sizes, kept, threads);
  CHECK(covers(sort.tasks, sizes.outer * sizes.inner));
  CHECK(sort.capacity == sizes.length || (kept < sort.capacity && sort.capacity < sizes.length));
  const int64_t *bytes = sort.scratch_bytes;
  CHECK(min(bytes[CANDIDATES], bytes[SPARE_CANDIDATES]) >= sort.capacity * sizeof(item));
  CHECK(1 <= sort.threads && sort.threads <= threads);
  const int64_t total = sort.threads * (bytes[CANDIDATES] + bytes[SPARE_CANDIDATES]);
  CHECK(sort.threads == 1 || total <= MOST_SORT_BYTES);
}

int main(int count, char **arguments) {
  for (int64_t left = atol(arguments[1]); left > 0; left--) check_attention(), check_axes();
}
