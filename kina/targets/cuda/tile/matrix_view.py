"""Sees the nests of a kernel as work on one matrix, whose rows and columns are groups of axes.

That covers elementwise work, reductions along any axes, and rows with several stages. A value that
one stage writes and a later one reads never goes through memory: the reader asks the writer for it.
"""

import math
from collections.abc import Hashable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from kina.dialects import plan
from kina.dialects.plan import NestOp, View
from kina.symbolic import all_fixed, fixed
from kina.targets.cuda.operands import is_temporary
from kina.targets.cuda.tile.memory import LONGEST_AXIS, merged_axes
from kina.transforms.plan.memory.hazards import may_overlap


class Kind(Enum):
    """What an output of a nest is."""

    ELEMENTS = auto()
    ROW_TOTALS = auto()
    COLUMN_TOTALS = auto()
    """Over each group of rows."""


class Output(NamedTuple):
    stage: "Stage"
    number: int

    @property
    def view(self) -> View:
        return self.stage.outputs[self.number]

    @property
    def combiner(self) -> str:
        return self.stage.nest.combiner_names[self.number]

    @property
    def kind(self) -> Kind:
        return self.stage.kinds[self.number]


class Stage:
    """A nest, whose views have the axes of the rows first."""

    def __init__(self, nest: NestOp, views: Sequence[View], rank: int):
        count = len(nest.inputs)
        self.nest, self.inputs, self.outputs = nest, views[:count], views[count:]
        self.shape = all_fixed(self.outputs[0].shape)
        self.columns = self.shape[rank:]
        self.is_wide = math.prod(self.columns) > 1
        """Whether it has a value for each column, and not just one for each row."""
        self.kinds: list[Kind] = []
        self.sources: list[Output | None] = []
        """For each input, the earlier output that it reads."""
        self.level = 0
        """How many totals of rows must be finished, one after another, before it can run."""


class Matrix(NamedTuple):
    stages: list[Stage]
    rows: tuple[int, ...]
    group: int
    """How many rows make one total of a column, or 0 if there are none."""

    @property
    def width(self) -> int:
        return max(math.prod(stage.columns) for stage in self.stages)

    @property
    def repeats_a_row(self) -> bool:
        """Whether it starts with the same work for each of several rows, and stores none wide."""
        first, rank = self.stages[0], len(self.rows)
        if any(x.stage.is_wide and not is_temporary(x.view) for x in self.outputs(Kind.ELEMENTS)):
            return False
        is_same = not any(True in _moves(view.axes[:rank]) for view in first.inputs)
        return is_same and len(self.stages) > 1 and math.prod(self.rows) > 1

    def outputs(self, kind: Kind) -> list[Output]:
        return [
            Output(stage, number)
            for stage in self.stages
            for number, each in enumerate(stage.kinds)
            if each is kind
        ]

    def place(self, view: View) -> Hashable:
        """Equal for views that have the same element at each row and column."""
        rank = len(self.rows)
        groups = merged_axes(view, 0, rank), merged_axes(view, rank, len(view.shape))
        moving = (tuple(axes) if any(s for _, s in axes) else () for axes in groups)
        return view.offset, view.dynamic, *moving


def _moves(axes: Sequence[plan.Axis]) -> set[bool]:
    """Whether a view moves along each of these axes, ignoring those of size 1."""
    return {bool(stride) for size, stride in axes if fixed(size) > 1}


def _kind(view: View, combiner: str, outer: int, rank: int) -> Kind | None:
    """The axes from `outer` to `rank` make a group of rows."""
    axes = view.axes
    groups, within, columns = _moves(axes[:outer]), _moves(axes[outer:rank]), _moves(axes[rank:])
    if False not in groups | within | columns:
        return Kind.ELEMENTS if combiner == plan.STORE else Kind.ROW_TOTALS if not columns else None
    if False not in groups | within and columns == {False}:
        return Kind.ROW_TOTALS
    if False not in groups and within == {False} and False not in columns:
        return Kind.COLUMN_TOTALS
    return None


def _connect(matrix: Matrix, stage: Stage, earlier: Sequence[Output]) -> bool:
    """Finds the sources of `stage`, if each read of an earlier output is in step with it."""
    for view in stage.inputs:
        writers = [w for w in earlier if w.view.buffer is view.buffer and may_overlap(w.view, view)]
        stage.sources.append(source := writers[-1] if writers else None)
        if source is None:
            continue
        if source.kind is Kind.COLUMN_TOTALS or matrix.place(source.view) != matrix.place(view):
            return False
        stage.level = max(stage.level, source.stage.level + (source.kind is Kind.ROW_TOTALS))
    written = {output.view.buffer for output in earlier}
    return not any(table.buffer in written for table in stage.nest.tables)


def _matrix(
    nests: Sequence[NestOp], views: Sequence[Sequence[View]], outer: int, rank: int
) -> Matrix | None:
    stages = [Stage(nest, own, rank) for nest, own in zip(nests, views, strict=True)]
    rows = stages[0].shape[:rank]
    matrix = Matrix(stages, rows, math.prod(rows[outer:]) if rank > outer else 0)
    earlier: list[Output] = []
    for stage in stages:
        if stage.shape[:rank] != rows or math.prod(stage.columns) not in (1, matrix.width):
            return None
        for view, combiner in zip(stage.outputs, stage.nest.combiner_names, strict=True):
            if (kind := _kind(view, combiner, outer, rank)) is None:
                return None
            stage.kinds.append(kind)
        if not _connect(matrix, stage, earlier):
            return None
        if any(is_temporary(v) and not s for v, s in zip(stage.inputs, stage.sources, strict=True)):
            return None
        earlier += (Output(stage, number) for number in range(len(stage.outputs)))
    return matrix if max(math.prod(rows), matrix.width) < LONGEST_AXIS else None


def _along_a_reduction(nests: Sequence[NestOp], leader: NestOp) -> Matrix | None:
    """What `leader` reduces are the columns, wherever those axes are."""
    outputs = leader.outputs
    strides = [all_fixed(view.strides) for view in outputs]
    axes = sorted(range(len(leader.shape)), key=lambda axis: -max(each[axis] for each in strides))
    parallel = [axis for axis in axes if all(view.strides[axis] for view in outputs)]
    order = [*parallel, *(axis for axis in axes if axis not in parallel)]

    def arranged(view: View) -> View | None:
        if view.shape == leader.shape:
            return view.permuted(order)
        if view.squeezed().shape != tuple(leader.shape[axis] for axis in sorted(parallel)):
            return None
        return view.squeezed().permuted(map(sorted(parallel).index, parallel))

    views = [[*filter(None, map(arranged, nest.loop_views))] for nest in nests]
    if any(len(own) != len(nest.loop_views) for own, nest in zip(views, nests, strict=True)):
        return None
    return _matrix(nests, views, len(parallel), len(parallel))


def _elementwise(nest: NestOp) -> Matrix | None:
    """The columns are the axis along which it writes neighbours."""
    order = nest.outputs[0].memory_order
    views = plan.coalesced([view.permuted(order) for view in nest.loop_views])
    rank = max(len(views[0].shape) - 1, 0)
    return _matrix([nest], [views], rank, rank)


def as_matrix(nests: Sequence[NestOp], outer: int) -> Matrix | None:
    """`outer` is that of a `plan.kernel`. None if the nests are not of this form."""
    leader, views = (
        next((nest for nest in nests if nest.reduces), None),
        [n.loop_views for n in nests],
    )
    if leader is None:
        return _elementwise(nests[0]) if len(nests) == 1 else _matrix(nests, views, outer, outer)
    in_rows = _matrix(nests, views, outer, outer) if len(nests) > 1 else None
    return in_rows or _along_a_reduction(nests, leader) or _matrix(nests, views, outer, outer + 1)
