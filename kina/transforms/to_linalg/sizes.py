"""Run-time sizes as `index` values, which a function works out from its arguments as it starts."""

from collections.abc import Mapping
from functools import cache

from xdsl.dialects import func
from xdsl.dialects.builtin import FunctionType, StringAttr, TensorType
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.utils.exceptions import DiagnosticException
from xdsl.utils.hints import isa

from kina.dialects.builder import INDEX, Builder
from kina.dialects.kina import Tensor
from kina.dialects.kina.module import is_public, run_time_sizes
from kina.symbolic import (
    Maximum,
    Minimum,
    Polynomial,
    Quotient,
    Size,
    Variable,
    less,
    maximum,
    minimum,
    variable,
)
from kina.transforms.to_linalg.marks import SIZE


class SizeValues:
    """The sizes of one function, each made once.

    A variable is read from an axis of an argument. If there is none, as in a callee that takes only
    `[b * t]`, the function gains a parameter, and `passed` says for which variable.
    """

    def __init__(self, function: func.FuncOp):
        self._function = function
        self._e = Builder(self._insert)
        self._last: Operation | None = None
        self._values: dict[Size, SSAValue] = {}
        sources = run_time_sizes(function).sources.items()
        self._axes: dict[Size, tuple[int, int]] = {variable(name): at for name, at in sources}
        self.passed: list[Size] = []
        for position, type in enumerate(function.function_type.inputs):
            for axis, size in enumerate(Tensor.of(type).shape if isa(type, TensorType) else ()):
                self._axes.setdefault(size, (position, axis))

    def __call__(self, size: Size) -> SSAValue:
        if isinstance(size, int):
            return self._e.constant(size)
        if size not in self._values:
            self._values[size] = self._make(size)
        return self._values[size]

    def _insert(self, op: Operation) -> None:
        block, last = self._function.body.block, self._last
        Rewriter.insert_op(op, InsertPoint.after(last) if last else InsertPoint.at_start(block))
        op.location, self._last = self._function.location, op

    def _op(self, size: Size, name: str, *operands: SSAValue) -> SSAValue:
        op = self._e.create(name, operands, [INDEX])
        op.attributes[SIZE] = StringAttr(str(size))
        return op.results[0]

    def _binary(self, size: Size, name: str, left: Size, right: Size) -> SSAValue:
        return self._op(size, f"arith.{name}", self(left), self(right))

    def _make(self, size: Polynomial) -> SSAValue:
        if size in self._axes:
            position, axis = self._axes[size]
            return self._op(size, "tensor.dim", self._function.args[position], self(axis))
        match size.atom:
            case Variable():
                return self._parameter(size)
            case Maximum(left, right):
                return self._binary(size, "maxsi", left, right)
            case Minimum(left, right):
                return self._binary(size, "minsi", left, right)
            case Quotient(left, right) if less(0, right):
                return self._binary(size, "floordivsi", left, right)
            case Quotient(left, right):  # a divisor of 0 gives 0
                return self._binary(size, "muli", left // maximum(right, 1), minimum(right, 1))
            case None:
                (monomial, coefficient), *others = size.terms
                if others:
                    first = Polynomial(size.terms[:1])
                    return self._binary(size, "addi", first, size - first)
                factor = coefficient if coefficient != 1 else Polynomial(((monomial[:1], 1),))
                return self._binary(size, "muli", size // factor, factor)

    def _parameter(self, size: Size) -> SSAValue:
        function = self._function
        if is_public(function):
            name = function.sym_name.data
            raise DiagnosticException(f"no argument of @{name} has an axis of size {size}")
        self.passed.append(size)
        type = function.function_type
        function.function_type = FunctionType.from_lists([*type.inputs, INDEX], type.outputs.data)
        return function.body.block.insert_arg(INDEX, len(function.args))


def pass_sizes(functions: Mapping[func.FuncOp, SizeValues]) -> None:
    """Gives each call the variables that its callee has gained parameters for."""
    if not any(sizes.passed for sizes in functions.values()):
        return
    by_name = {function.sym_name.data: function for function in functions}

    @cache
    def passed_to(function: func.FuncOp) -> list[Size]:
        sizes = functions[function]
        for call in [op for op in function.walk() if isinstance(op, func.CallOp)]:
            callee = by_name[call.callee.string_value()]
            call.operands = [*call.operands, *map(sizes, passed_to(callee))]
        return sizes.passed

    for function in functions:
        passed_to(function)
