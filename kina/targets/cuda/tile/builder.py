"""A `Builder` for tiles. A scalar, or an axis of size 1, is broadcast as in NumPy."""

import math
from collections import ChainMap
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any, cast

from xdsl.dialects import arith, gpu, scf
from xdsl.dialects.builtin import (
    AnyFloat,
    BoolAttr,
    DenseArrayBase,
    IntegerAttr,
    IntegerType,
    StringAttr,
    TensorType,
    UnitAttr,
    f32,
    f64,
    i1,
    i32,
    i64,
)
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from kina.dialects.builder import Builder, Operand
from kina.dialects.upstream import stand_in
from kina.targets.cuda.tile import dialect as tt

Shape = tuple[int, ...]
Carry = Sequence[SSAValue]

_TRITON_OPS = {op.name: op for op in tt.Triton.operations}
_IEEE_PRECISION = 2
_NEUTRAL = {"arith.addi": 0, "arith.subi": 0, "arith.muli": 1, "arith.mulf": 1, "arith.divsi": 1}
# Triton would take these from NVIDIA's libdevice, or make them inexact.
_INSTRUCTIONS = {
    "math.floor": "cvt.rmi.{0}.{0}",
    "math.ceil": "cvt.rpi.{0}.{0}",
    "math.roundeven": "cvt.rni.{0}.{0}",
    "math.sqrt": "sqrt.rn.{0}",
}
_REGISTERS: dict[Attribute, str] = {f32: "f", f64: "d", i32: "r", i64: "l"}
"""Inline assembly's letter for each kind of register."""


def shape_of(value: SSAValue) -> Shape:
    type = value.type
    return cast(TensorType[Attribute], type).get_shape() if isinstance(type, TensorType) else ()


def element_of(value: SSAValue) -> Attribute:
    type = value.type
    return cast(TensorType[Attribute], type).element_type if isinstance(type, TensorType) else type


@cache
def tile_type(element: Attribute, shape: Shape) -> Attribute:
    return TensorType(element, shape) if shape else element


def common_shape(values: Sequence[SSAValue]) -> Shape:
    shapes = [shape for value in values if (shape := shape_of(value))]
    return tuple(map(max, zip(*shapes, strict=True)))


def depends_on(value: SSAValue, source: SSAValue) -> bool:
    seen, pending = set[SSAValue](), [value]
    while pending and source not in seen:
        if (each := pending.pop()) not in seen:
            seen.add(each)
            pending += each.owner.operands if isinstance(each.owner, Operation) else ()
    return source in seen


def _i32(number: int) -> Attribute:
    return IntegerAttr(number, i32)


class TileBuilder(Builder):
    """An op with no effect is made only once, since nothing tidies the text before Triton."""

    def __init__(self, block: Block, outer: "TileBuilder | None" = None):
        super().__init__(block.add_op)
        self._root: TileBuilder = outer._root if outer else self
        self._known: ChainMap[Hashable, SSAValue] = (
            outer._known.new_child() if outer else ChainMap()
        )

    def nested(self, block: Block) -> "TileBuilder":
        return TileBuilder(block, self)

    def create(
        self,
        name: str,
        operands: Sequence[SSAValue],
        results: Sequence[Attribute] = (),
        **properties: Attribute,
    ) -> Operation:
        kind = _TRITON_OPS.get(name) or stand_in(name)  # xDSL's arith refuses some tensors
        return self.add(kind.create(operands=operands, result_types=results, properties=properties))

    def value(
        self, name: str, operands: Sequence[SSAValue], type: Attribute, **properties: Attribute
    ) -> SSAValue:
        if name == "arith.constant":
            return self.add(
                arith.ConstantOp.create(result_types=[type], properties=properties)
            ).result
        make = partial(super().value, name, operands, type, **properties)
        return self.once((name, *operands, type, *properties.values()), make)

    def once(self, key: Hashable, make: Callable[[], SSAValue]) -> SSAValue:
        """What `make` gives, unless a value with that key is in scope already."""
        if (found := self._known.get(key)) is None:
            found = self._known[key] = make()
        return found

    def constant(self, number: float, type: Attribute = i32) -> SSAValue:
        if isinstance(type, TensorType):
            tile = cast(TensorType[Attribute], type)
            return self.broadcast(self.constant(number, tile.element_type), tile.get_shape())
        return Builder.constant(self._root, number, type)

    def broadcast(self, x: SSAValue, shape: Shape) -> SSAValue:
        if shape_of(x) == shape:
            return x
        name = "tt.broadcast" if shape_of(x) else "tt.splat"
        return self.value(name, [x], tile_type(element_of(x), shape))

    def broadcast_all(self, values: Sequence[SSAValue]) -> list[SSAValue]:
        shape = common_shape(values)
        return [self.broadcast(value, shape) for value in values]

    def _values(self, operands: Sequence[Operand]) -> list[SSAValue]:
        element = next((element_of(x) for x in operands if isinstance(x, SSAValue)), i32)
        return self.broadcast_all(
            [x if isinstance(x, SSAValue) else self.constant(x, element) for x in operands]
        )

    def __call__(self, name: str, *operands: Operand) -> SSAValue:
        name = name if "." in name else f"arith.{name}"
        if name in _NEUTRAL and operands[1] == _NEUTRAL[name]:
            return self._values(operands[:1])[0]
        x, *others = values = self._values(operands)
        if name in _INSTRUCTIONS:
            return self.instruction(_INSTRUCTIONS[name].format(element_of(x)), x)
        if name in ("arith.negf", "math.copysign"):  # which Triton lacks
            return self._with_sign(x, *others)
        if name == "arith.divf" and element_of(x) == f32:
            name = "tt.precise_divf"
        return self.value(name, values, x.type)

    def _with_sign(self, x: SSAValue, source: SSAValue | None = None) -> SSAValue:
        """`x` with the sign of `source`, or else with the opposite of its own."""
        integer = i64 if element_of(x) == f64 else i32
        bits, sign = self.convert("bitcast", x, integer), 1 << integer.bitwidth - 1
        if source is not None:
            sign = self("andi", self("xori", bits, self.convert("bitcast", source, integer)), sign)
        return self.convert("bitcast", self("xori", bits, sign), element_of(x))

    def divide_roughly(self, lhs: Operand, rhs: Operand) -> SSAValue:
        """Of F32, to within 2 ulp."""
        values = self._values([lhs, rhs])
        return self.value("arith.divf", values, values[0].type)

    def instruction(self, opcode: str, x: SSAValue) -> SSAValue:
        """A PTX instruction with one operand of 32 or 64 bits."""
        register = _REGISTERS[element_of(x)]
        return self.value(
            "tt.elementwise_inline_asm",
            [x],
            x.type,
            asm_string=StringAttr(f"{opcode} $0, $1;"),
            constraints=StringAttr(f"={register},{register}"),
            pure=BoolAttr.from_bool(True),
            packed_element=_i32(1),
        )

    def opaque(self, positions: SSAValue) -> SSAValue:
        """Positions for a program to compute on, behind a move that the assembler removes.

        Where Triton knows that numbers are consecutive, it takes them never to be negative and
        never to wrap, and computes one quotient or comparison for several of them.
        """
        return self.instruction(f"mov.b{64 if element_of(positions) == i64 else 32}", positions)

    def convert(self, name: str, x: SSAValue, element: Attribute) -> SSAValue:
        name = "tt.bitcast" if name == "bitcast" else f"arith.{name}"
        return self.value(name, [x], tile_type(element, shape_of(x)))

    def resize(self, x: SSAValue, integer: Attribute) -> SSAValue:
        """A signed integer in another width."""
        old, new = (cast(IntegerType, each).bitwidth for each in (element_of(x), integer))
        return x if old == new else self.convert("extsi" if old < new else "trunci", x, integer)

    def compare(self, predicate: str, lhs: Operand, rhs: Operand) -> SSAValue:
        values = self._values([lhs, rhs])
        if isinstance(element_of(values[0]), AnyFloat):
            name, code = "arith.cmpf", arith.CMPF_COMPARISON_OPERATIONS.index(predicate)
        else:
            name, code = "arith.cmpi", arith.CMPI_COMPARISON_OPERATIONS.index(predicate)
        type = tile_type(i1, shape_of(values[0]))
        return self.value(name, values, type, predicate=IntegerAttr(code, i64))

    def select(self, condition: SSAValue | None, on_true: Operand, on_false: Operand) -> SSAValue:
        """No condition is one that always holds, here and for every mask."""
        if condition is None:
            return self._values([on_true, on_false])[0]
        values = self.broadcast_all([condition, *self._values([on_true, on_false])])
        return self.value("arith.select", values, values[1].type)

    def both(self, *masks: SSAValue | None) -> SSAValue | None:
        result = None
        for mask in masks:
            if mask is not None:
                result = mask if result is None else self("andi", result, mask)
        return result

    def program_id(self) -> SSAValue:
        return self.value("tt.get_program_id", [], i32, axis=_i32(0))

    def range(self, size: int, axis: int = 0, rank: int = 1) -> SSAValue:
        """The numbers below `size`, along one axis of a tile."""
        x = self.value("tt.make_range", [], tile_type(i32, (size,)), start=_i32(0), end=_i32(size))
        for other in range(rank):
            x = x if other == axis else self.expand(x, other)
        return x

    def expand(self, x: SSAValue, axis: int) -> SSAValue:
        shape = (*shape_of(x)[:axis], 1, *shape_of(x)[axis:])
        return self.value("tt.expand_dims", [x], tile_type(element_of(x), shape), axis=_i32(axis))

    def reshape(self, x: SSAValue, shape: Shape) -> SSAValue:
        return self.value("tt.reshape", [x], tile_type(element_of(x), shape))

    def transpose(self, x: SSAValue, order: Sequence[int] = (1, 0)) -> SSAValue:
        type = tile_type(element_of(x), tuple(shape_of(x)[axis] for axis in order))
        return self.value("tt.trans", [x], type, order=DenseArrayBase.from_list(i32, order))

    def halves(self, x: SSAValue) -> Carry:
        """The left and the right half of a matrix."""
        rows, columns = shape_of(x)
        pairs = self.transpose(self.reshape(x, (rows, 2, columns // 2)), (0, 2, 1))
        half = tile_type(element_of(x), (rows, columns // 2))
        return self.create("tt.split", [pairs], [half, half]).results

    def reduce(self, combiner: str, x: SSAValue, axis: int) -> SSAValue:
        """The axis stays, with size 1, unless it is the only one."""
        shape, element = shape_of(x), element_of(x)
        if len(shape) > 1 and shape[axis] == 1:
            return x
        type = tile_type(element, (*shape[:axis], *shape[axis + 1 :]))
        op = self.create("tt.reduce", [x], [type], axis=_i32(axis))
        op.add_region(_combining(combiner, element, tt.ReduceReturnOp))
        return self.expand(op.results[0], axis) if len(shape) > 1 else op.results[0]

    def scan(self, combiner: str, x: SSAValue, axis: int) -> SSAValue:
        op = self.create(
            "tt.scan", [x], [x.type], axis=_i32(axis), reverse=BoolAttr.from_bool(False)
        )
        op.add_region(_combining(combiner, element_of(x), tt.ScanReturnOp))
        return op.results[0]

    def dot(self, lhs: SSAValue, rhs: SSAValue, accumulator: SSAValue) -> SSAValue:
        operands, exact = [lhs, rhs, accumulator], _i32(_IEEE_PRECISION)
        return self.value("tt.dot", operands, accumulator.type, inputPrecision=exact)

    def advance(self, pointer: SSAValue, offset: Operand) -> SSAValue:
        if not isinstance(offset, SSAValue):
            if not offset:
                return pointer
            offset = self.constant(offset, i32 if abs(offset) < 2**31 else i64)
        values = self.broadcast_all([pointer, offset])
        return self.value("tt.addptr", values, values[0].type)

    def load(self, pointer: SSAValue, mask: SSAValue | None = None) -> SSAValue:
        """Where the mask fails it gives 0."""
        element = cast(tt.PointerType, element_of(pointer)).pointee
        guards = [] if mask is None else [mask, self.constant(0, element)]
        operands = self.broadcast_all([pointer, *guards])
        sizes = DenseArrayBase.from_list(i32, [1, int(bool(guards)), int(bool(guards))])
        type = tile_type(element, shape_of(operands[0]))
        return self.create("tt.load", operands, [type], operandSegmentSizes=sizes).results[0]

    def store(self, pointer: SSAValue, value: SSAValue, mask: SSAValue | None = None) -> None:
        self.create("tt.store", self.broadcast_all([pointer, value, *filter(None, [mask])]))

    def barrier(self) -> None:
        """Every thread's loads and stores before it come before any thread's after it."""
        self.add(gpu.BarrierOp())

    def repeat(
        self,
        start: Operand,
        stop: Operand,
        step: int,
        body: Callable[["TileBuilder", SSAValue, Carry], Carry],
        carried: Carry = (),
        flatten: bool = False,
        stages: int = 1,
    ) -> Carry:
        """An `scf.for`. With `flatten`, it and the loop within are pipelined as one.

        With more `stages`, later iterations' loads are under way even if it has no product, as long
        as it has no barrier.
        """
        bounds = self._values([start, stop, step])
        if isinstance(start, int) and isinstance(stop, int) and start < stop <= start + step:
            return body(self, bounds[0], carried)
        block = Block(arg_types=[bounds[0].type, *(value.type for value in carried)])
        inner = self.nested(block)
        following = zip(body(inner, block.args[0], block.args[1:]), carried, strict=True)
        block.add_op(scf.YieldOp(*(inner.broadcast(new, shape_of(old)) for new, old in following)))
        loop = self.add(scf.ForOp(bounds[0], bounds[1], bounds[2], carried, block))
        if flatten:
            loop.attributes["tt.flatten"] = UnitAttr()
        if stages > 1:
            loop.attributes["tt.num_stages"] = _i32(stages)
        return loop.results

    def any_lane(self, condition: SSAValue) -> SSAValue:
        if not (shape := shape_of(condition)):
            return condition
        flat = self.reshape(self.convert("extui", condition, i32), (math.prod(shape),))
        return self.compare("ne", self.reduce("ori", flat, 0), 0)

    def repeat_while(
        self,
        condition: Callable[["TileBuilder", Carry], SSAValue],
        body: Callable[["TileBuilder", Carry], Carry],
        carried: Carry,
    ) -> Carry:
        """`while_`, typed for the builders that `nested` gives."""
        return self.while_(cast(Any, condition), cast(Any, body), carried)

    def only_if(self, condition: SSAValue, body: Callable[["TileBuilder"], object]) -> None:
        """The condition is a scalar."""
        block = Block()
        body(self.nested(block))
        block.add_op(scf.YieldOp())
        self.add(scf.IfOp(condition, [], Region(block), Region()))


def _combining(combiner: str, element: Attribute, end: type[Operation]) -> Region:
    block = Block(arg_types=[element, element])
    block.add_op(end.create(operands=[TileBuilder(block)(combiner, *block.args)]))
    return Region(block)


def remove_unused(block: Block) -> None:
    """Erases each op that only gives values, none of which is used."""
    for op in reversed(list(block.ops)):
        if op.results and not op.name.startswith("scf.") and not any(r.uses for r in op.results):
            block.erase_op(op)
            continue
        for inner in (each for region in op.regions for each in region.blocks):
            remove_unused(inner)
