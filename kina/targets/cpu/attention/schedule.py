"""How the kernels cut up the scores. `attention.h` explains groups, strips, blocks and tiles."""

import math
from typing import NamedTuple

from kina.dialects import plan
from kina.sizes import ceil_div
from kina.transforms.plan.rewriting import readers

_LANES = 16
"""The widest vector. Sizes that suit it suit the narrower ones."""
_BLOCK_BYTES = 1 << 17
"""What a task keeps of one block of keys, so that it stays in the second level of cache."""
_TASKS = 32
"""Enough to keep many threads busy. The bits depend on it, so it is not the count of threads."""
_TASK_ROWS = 256
"""The most rows that share one load of each block."""
_STREAMED_ROWS = 8
"""Up to this many rows in a group read the keys and values in place."""
_STREAMED_KEYS = 512
"""Their blocks are long, because memory is fastest in long runs."""


def _padded(width: int) -> int:
    return ceil_div(width, _LANES) * _LANES


class Sizes(NamedTuple):
    t: int
    n: int
    d: int
    e: int
    groups: int
    heads: int
    """In each group."""

    @staticmethod
    def of(op: plan.ScoredOp) -> "Sizes":
        (*heads, t, d), (*groups, n, e) = op.q.shape, op.v.shape
        return Sizes(t, n, d, e, math.prod(groups), math.prod(heads) // math.prod(groups))


class Schedule(NamedTuple):
    """In the order of `attention_table`."""

    strip_queries: int
    strip_heads: int
    strip_rows: int
    """The room for a strip, which is at least its queries times its heads."""
    block_keys: int
    tile_pitch: int
    """The room for a row of a tile. A power of two would crowd the rows into few cache sets."""
    task_strips: int = 1
    parts: int = 1
    """How many tasks share the keys of a strip or, in the gradient, of a group."""
    streams: bool = False
    scratch_bytes: int = 0

    def strips_in_group(self, sizes: Sizes) -> int:
        return ceil_div(sizes.t, self.strip_queries) * ceil_div(sizes.heads, self.strip_heads)


def schedule(op: plan.ScoredOp) -> Schedule:
    sizes = Sizes.of(op)
    return (
        _forward(sizes, _can_stream(op)) if isinstance(op, plan.AttentionOp) else _backward(sizes)
    )


def _can_stream(op: plan.ScoredOp) -> bool:
    """Streaming sums a score in another order, and a gradient must find the very same peak."""
    saves_peak = not isinstance(op.peak.buffer.owner, plan.AllocOp) or any(
        readers(op.peak.buffer, op)
    )
    in_vectors = (view.strides[-1] == 1 and view.shape[-1] % _LANES == 0 for view in (op.k, op.v))
    return all(in_vectors) and not saves_peak


def _keys_in_cache(floats_per_key: int) -> int:
    return min(max(_BLOCK_BYTES // (4 * floats_per_key) // 64, 1), 4) * 64


def _tiles(sizes: Sizes, most_keys: int) -> Schedule:
    # Short strips waste less along the edge of a causal mask, and tall ones reuse more.
    rows = _LANES if sizes.t <= 8 * _LANES else 2 * _LANES
    queries = min(sizes.t, rows)
    keys = min(most_keys, _padded(sizes.n))
    return Schedule(queries, min(sizes.heads, rows // queries), rows, keys, keys + _LANES)


def _forward(sizes: Sizes, can_stream: bool) -> Schedule:
    d, e = _padded(sizes.d), _padded(sizes.e)
    streams = can_stream and sizes.t * sizes.heads <= _STREAMED_ROWS
    tiles = _tiles(sizes, _STREAMED_KEYS if streams else _keys_in_cache(d + e))
    rows, in_group = tiles.strip_rows, tiles.strips_in_group(sizes)
    strips, parts = sizes.groups * in_group, 1
    if in_group == 1 or strips < _TASKS // 4:
        parts = min(ceil_div(_TASKS, strips), ceil_div(sizes.n, tiles.block_keys))
    # Each task loads every block, which is a small cost only beside four strips or so.
    shared = max(strips // _TASKS, min(strips // (_TASKS // 4), 4), 1)
    task_strips = min(shared, _TASK_ROWS // rows, in_group)

    states = strips * parts if parts > 1 else task_strips
    floats = states * rows * (e + 2) + task_strips * rows * d
    floats += rows * tiles.tile_pitch
    if not streams:
        floats += d * tiles.tile_pitch + tiles.block_keys * (d + e)
    return tiles._replace(
        task_strips=task_strips, parts=parts, streams=streams, scratch_bytes=4 * floats
    )


def _backward(sizes: Sizes) -> Schedule:
    both = _padded(sizes.d) + _padded(sizes.e)
    tiles = _tiles(sizes, _keys_in_cache(both))
    rows, keys = tiles.strip_rows, tiles.block_keys
    # Each round loads every block again, so a hand should have many rows.
    most = min(sizes.t * sizes.heads // _TASK_ROWS, sizes.t // rows, sizes.n // keys)
    parts = max(min(ceil_div(_TASKS // 2, sizes.groups), most), 1)
    floats = 2 * (keys + rows) * both + (both + 3 * rows) * tiles.tile_pitch
    return tiles._replace(parts=parts, scratch_bytes=4 * floats)
