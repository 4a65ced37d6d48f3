"""A terse way to write upstream scalar, vector and loop ops."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeVar, cast

from xdsl.dialects import arith, func, scf, vector
from xdsl.dialects.builtin import (
    AnyFloat,
    DenseArrayBase,
    FloatAttr,
    IndexType,
    IntegerAttr,
    IntegerType,
    SymbolRefAttr,
    TensorType,
    VectorType,
    i1,
    i64,
)
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from kina.dialects.upstream import op_class, stand_in

INDEX = IndexType()
Operand = SSAValue | float
"""A value, or a number that takes the type of the values beside it."""

OpT = TypeVar("OpT", bound=Operation)


def element_type(type: Attribute) -> Attribute:
    is_shaped = isinstance(type, VectorType | TensorType)
    return cast(VectorType, type).element_type if is_shaped else type


@cache
def vector_of(element: Attribute, lanes: int) -> VectorType:
    return VectorType(element, [lanes])


def lanes_of(type: Attribute) -> int | None:
    """The length of a vector type, or None for a scalar."""
    return cast(VectorType, type).get_shape()[0] if isinstance(type, VectorType) else None


def like(type: Attribute, element: Attribute) -> Attribute:
    """`element`, as a vector if `type` is one."""
    lanes = lanes_of(type)
    return element if lanes is None else vector_of(element, lanes)


def _number_attribute(number: float, type: Attribute) -> Attribute:
    if isinstance(type, AnyFloat):
        return FloatAttr(float(number), type)
    if isinstance(type, IntegerType):
        return IntegerAttr(int(number), cast(IntegerType, type), truncate_bits=True)
    return IntegerAttr(int(number), INDEX)


def constant_of(value: SSAValue) -> float | None:
    """The number that `value` is, if `arith.constant` made it a scalar."""
    if isinstance(op := value.owner, arith.ConstantOp):
        return op.value.value.data if isinstance(op.value, IntegerAttr | FloatAttr) else None
    return None


class Builder:
    """Makes ops and hands them, in order, to `insert`."""

    def __init__(self, insert: Callable[[Operation], object]):
        self._insert = insert
        self._constants: dict[tuple[str, Attribute], SSAValue] = {}

    @staticmethod
    def at_end(block: Block) -> "Builder":
        return Builder(block.add_op)

    @staticmethod
    def before(op: Operation) -> "Builder":
        return Builder(lambda new: Rewriter.insert_op(new, InsertPoint.before(op)))

    def nested(self, block: Block) -> "Builder":
        """A builder for a region of the op that this one makes next. They share constants."""
        inner = Builder.at_end(block)
        inner.constant = self.constant
        return inner

    def add(self, op: OpT) -> OpT:
        self._insert(op)
        return op

    def create(
        self,
        name: str,
        operands: Sequence[SSAValue],
        results: Sequence[Attribute] = (),
        **properties: Attribute,
    ) -> Operation:
        # xDSL's verifiers refuse vectors for several arith ops.
        on_vectors = name.startswith("arith.") and isinstance(results[0], VectorType)
        kind = stand_in(name) if on_vectors else op_class(name)
        return self.add(kind.create(operands=operands, result_types=results, properties=properties))

    def value(
        self, name: str, operands: Sequence[SSAValue], type: Attribute, **properties: Attribute
    ) -> SSAValue:
        return self.create(name, operands, [type], **properties).results[0]

    def constant(self, number: float, type: Attribute = INDEX) -> SSAValue:
        key = (repr(number), type)
        if key not in self._constants:
            if (lanes := lanes_of(type)) is not None:
                made = self.splat(self.constant(number, element_type(type)), lanes)
            else:
                made = self.value("arith.constant", [], type, value=_number_attribute(number, type))
            self._constants[key] = made
        return self._constants[key]

    def splat(self, scalar: SSAValue, lanes: int) -> SSAValue:
        return self.value("vector.broadcast", [scalar], vector_of(scalar.type, lanes))

    def shuffle(self, left: SSAValue, right: SSAValue, lanes: Sequence[int]) -> SSAValue:
        """These lanes of the two vectors, counted as if they were one."""
        type = vector_of(element_type(left.type), len(lanes))
        mask = DenseArrayBase.from_list(i64, lanes)
        return self.value("vector.shuffle", [left, right], type, mask=mask)

    def concatenate(self, parts: Sequence[SSAValue]) -> SSAValue:
        """Joins vectors of one type, whose number is a power of two."""
        if len(parts) == 1:
            return parts[0]
        half = len(parts) // 2
        left, right = self.concatenate(parts[:half]), self.concatenate(parts[half:])
        return self.shuffle(left, right, range(2 * cast(int, lanes_of(left.type))))

    def _values(self, operands: Sequence[Operand]) -> list[SSAValue]:
        type = next((x.type for x in operands if isinstance(x, SSAValue)), INDEX)
        return [x if isinstance(x, SSAValue) else self.constant(x, type) for x in operands]

    def __call__(self, name: str, *operands: Operand) -> SSAValue:
        """An op whose operands and result have one type. A bare name is one of `arith`."""
        values = self._values(operands)
        return self.value(name if "." in name else f"arith.{name}", values, values[0].type)

    def convert(self, name: str, x: SSAValue, element: Attribute) -> SSAValue:
        return self.value(f"arith.{name}", [x], like(x.type, element))

    def compare(self, predicate: str, lhs: Operand, rhs: Operand) -> SSAValue:
        values = self._values([lhs, rhs])
        if isinstance(element_type(values[0].type), AnyFloat):
            name, code = "arith.cmpf", arith.CMPF_COMPARISON_OPERATIONS.index(predicate)
        else:
            name, code = "arith.cmpi", arith.CMPI_COMPARISON_OPERATIONS.index(predicate)
        return self.value(name, values, like(values[0].type, i1), predicate=IntegerAttr(code, i64))

    def select(self, condition: SSAValue, on_true: Operand, on_false: Operand) -> SSAValue:
        values = self._values([on_true, on_false])
        return self.value("arith.select", [condition, *values], values[0].type)

    def any_lane(self, condition: SSAValue) -> SSAValue:
        """Whether `condition`, a scalar or a vector, holds anywhere."""
        if lanes_of(condition.type) is None:
            return condition
        kind = vector.CombiningKindAttr(vector.CombiningKindFlag.OR)
        return self.value("vector.reduction", [condition], i1, kind=kind)

    def call(
        self, callee: str, operands: Sequence[SSAValue], results: Sequence[Attribute] = ()
    ) -> Sequence[SSAValue]:
        return self.create("func.call", operands, results, callee=SymbolRefAttr(callee)).results

    def loop(
        self,
        stop: Operand,
        body: Callable[["Builder", SSAValue, Sequence[SSAValue]], Sequence[SSAValue]],
        carried: Sequence[SSAValue] = (),
        step: int = 1,
    ) -> Sequence[SSAValue]:
        """An `scf.for` from 0. `body` takes the index and the carry, and gives the next."""
        start, stop, stride = self._values([0, stop, step])
        block = Block(arg_types=[INDEX, *(value.type for value in carried)])
        block.add_op(scf.YieldOp(*body(self.nested(block), block.args[0], block.args[1:])))
        return self.add(scf.ForOp(start, stop, stride, carried, block)).results

    def while_(
        self,
        condition: Callable[["Builder", Sequence[SSAValue]], SSAValue],
        body: Callable[["Builder", Sequence[SSAValue]], Sequence[SSAValue]],
        carried: Sequence[SSAValue],
    ) -> Sequence[SSAValue]:
        """An `scf.while`. Both functions take the carry, and `body` gives the next."""
        types = [value.type for value in carried]
        test, step = Block(arg_types=types), Block(arg_types=types)
        test.add_op(scf.ConditionOp(condition(self.nested(test), test.args), *test.args))
        step.add_op(scf.YieldOp(*body(self.nested(step), step.args)))
        return self.add(scf.WhileOp(carried, types, Region(test), Region(step))).results

    def when(
        self,
        condition: SSAValue,
        body: Callable[["Builder"], Sequence[SSAValue]],
        otherwise: Sequence[SSAValue] = (),
    ) -> Sequence[SSAValue]:
        """An `scf.if` whose results are those of `body`, or else `otherwise`."""
        block = Block()
        block.add_op(scf.YieldOp(*body(self.nested(block))))
        types = [value.type for value in otherwise]
        skipped = Region(Block([scf.YieldOp(*otherwise)]))
        return self.add(scf.IfOp(condition, types, Region(block), skipped)).results


def define(
    name: str,
    arguments: Sequence[Attribute],
    body: Callable[[Builder, Sequence[SSAValue]], Sequence[SSAValue]],
    visibility: str = "private",
) -> func.FuncOp:
    """A function that returns what `body` gives."""
    block = Block(arg_types=arguments)
    results = body(Builder.at_end(block), block.args)
    block.add_op(func.ReturnOp(*results))
    return func.FuncOp(name, (arguments, [r.type for r in results]), Region(block), visibility)
