"""The kernel for `plan.scatter_add`, which needs no atomics and gives the bits of the host.

Each element of the table has one thread that owns it. A thread reads all the indices in order, and
adds the updates that name a row of its own.
"""

import math

from xdsl.ir import SSAValue

from kina.dialects import plan
from kina.dialects.builder import Builder
from kina.sizes import ceil_div, next_power_of_two, previous_power_of_two
from kina.symbolic import all_fixed, fixed
from kina.targets.cuda.simt.threads import (
    THREADS,
    WARP,
    Carry,
    Grid,
    Kernel,
    Work,
    guarded,
    load,
    store,
    unravel,
)
from kina.transforms.to_linalg import scalars

_MOST_THREADS = 1 << 16
"""Each reads every index, so more than keep a GPU busy only add work."""


def emit_scatter_add(kernel: Kernel, work: Work) -> Grid:
    e, (indices, *rows) = kernel.e, work.views
    updates, table = plan.coalesced(rows, 1)
    height, *columns = all_fixed(table.shape)
    count, width = fixed(indices.size), math.prod(columns)
    owners = min(
        previous_power_of_two(_MOST_THREADS // width), next_power_of_two(min(count, height))
    )
    threads = min(max(next_power_of_two(owners * width), WARP), THREADS)
    number = e("addi", e("muli", kernel.block, threads), kernel.thread)
    owner, *column = unravel(e, number, (owners, *columns))

    def visit(e: Builder, position: SSAValue, _: Carry) -> Carry:
        row = load(e, indices, [position])  # checked already, so it fits any integer
        if row.type != kernel.integer:
            row = e.convert(
                "trunci" if plan.itemsize(indices.buffer) == 8 else "extui", row, kernel.integer
            )

        def add(e: Builder) -> Carry:
            terms = [load(e, table, [row, *column]), load(e, updates, [position, *column])]
            store(e, scalars.add(e, *terms), table, [row, *column])
            return []

        return e.when(e.compare("eq", e("remui", row, owners), owner), add)

    guarded(e, [e.compare("ult", owner, owners)], lambda e: kernel.loop(e, count, 1, visit))
    return Grid(ceil_div(owners * width, threads), threads)
