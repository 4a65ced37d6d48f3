"""Works out a scalar of a region for every input at once, however its arithmetic was spelled."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xdsl.dialects import arith
from xdsl.dialects.builtin import IndexType, IntegerType, f32
from xdsl.ir import Attribute, Operation, SSAValue

from kina.dialects.builder import constant_of

Array = NDArray[Any]
"""Integers are held as signed 64-bit ones, and floats as F32."""

_Rule = Callable[..., Array]


def _same(x: Array) -> Array:
    return x


_ON_SIGNED: dict[str, _Rule] = {
    "addi": np.add,
    "subi": np.subtract,
    "muli": np.multiply,
    "andi": np.bitwise_and,
    "ori": np.bitwise_or,
    "xori": np.bitwise_xor,
    "shli": np.left_shift,
    "shrsi": np.right_shift,
    "minsi": np.minimum,
    "maxsi": np.maximum,
    "addf": np.add,
    "subf": np.subtract,
    "mulf": np.multiply,
    "negf": np.negative,
    "select": np.where,
    **dict.fromkeys(("extsi", "trunci", "index_cast", "sitofp"), _same),
}
_ON_UNSIGNED: dict[str, _Rule] = {
    "shrui": np.right_shift,
    "minui": np.minimum,
    "maxui": np.maximum,
    **dict.fromkeys(("extui", "uitofp"), _same),
}
_ORDERS = np.less, np.less_equal, np.greater, np.greater_equal
_COMPARISONS = np.equal, np.not_equal, *_ORDERS, *_ORDERS
_FIRST_UNSIGNED_COMPARISON = 6


class _Unknown(Exception):
    pass


def _spare_bits(type: Attribute) -> int:
    if not isinstance(type, IntegerType | IndexType):
        raise _Unknown
    return 0 if isinstance(type, IndexType) else 64 - type.bitwidth


def _as_type(values: Array, type: Attribute) -> Array:
    if type == f32:
        return values.astype(np.float32)
    spare = _spare_bits(type)
    return values.astype(np.int64) << spare >> spare


def _unsigned(values: Array, type: Attribute) -> Array:
    spare = np.uint64(_spare_bits(type))
    return values.astype(np.uint64) << spare >> spare


def _rule_of(op: Operation) -> tuple[_Rule, bool]:
    """What an op does, and whether it reads its operands as unsigned."""
    if (number := constant_of(op.results[0])) is not None:
        return lambda: np.array([number]), False
    if isinstance(op, arith.CmpiOp):
        predicate = op.predicate.value.data
        return _COMPARISONS[predicate], predicate >= _FIRST_UNSIGNED_COMPARISON
    name = op.name.removeprefix("arith.")
    if (rule := _ON_SIGNED.get(name) or _ON_UNSIGNED.get(name)) is None:
        raise _Unknown
    return rule, name in _ON_UNSIGNED


def tabulate(value: SSAValue, arguments: Mapping[SSAValue, Array]) -> Array | None:
    """`value` for arrays that broadcast together. None if it needs more, or a rare op."""
    known = {argument: _as_type(table, argument.type) for argument, table in arguments.items()}

    def table_of(value: SSAValue) -> Array:
        if value not in known:
            if not isinstance(op := value.owner, Operation):
                raise _Unknown
            rule, is_unsigned = _rule_of(op)
            tables = [
                _unsigned(table_of(x), x.type) if is_unsigned else table_of(x) for x in op.operands
            ]
            known[value] = _as_type(rule(*tables), value.type)
        return known[value]

    try:
        with np.errstate(all="ignore"):
            return table_of(value)
    except _Unknown:
        return None
