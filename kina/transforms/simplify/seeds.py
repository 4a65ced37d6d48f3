"""Folding must not change which seeds of a handler are dropped."""

from collections.abc import Generator
from contextlib import contextmanager

from xdsl.ir import Operation

from kina.dialects import kina as k


@contextmanager
def keeping_computed_seeds(root: Operation) -> Generator[None]:
    """Mark each seed that becomes a known zero within the block, so that it is still multiplied."""
    for op in _handlers(root):
        op.computed = k.IntsAttr(tuple(p for p in range(len(op.seeds)) if not op.drops_seed(p)))
    yield
    for op in _handlers(root):
        assert op.computed
        zeros = tuple(p for p in op.computed.data if k.number_of(op.seeds[p]) == 0)
        op.computed = k.IntsAttr(zeros) if zeros else None


def _handlers(root: Operation) -> list[k.HandleOp]:
    return [op for op in root.walk() if isinstance(op, k.HandleOp)]
