"""Kina's tensor types: builtin tensors, with their placement or run-time sizes as the encoding."""

import math
import sys
from collections.abc import Sequence
from enum import Enum
from functools import cache
from typing import NamedTuple, cast

from xdsl.dialects import builtin
from xdsl.ir import Attribute, Data, ParametrizedAttribute, SSAValue
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from kina.symbolic import Polynomial, Size, less, parse_size, product

Shape = tuple[Size, ...]


class DType(Enum):
    """An element type. Its name is its spelling in Kina source."""

    F16 = builtin.f16
    BF16 = builtin.bf16
    F32 = builtin.f32
    F64 = builtin.f64
    I8 = builtin.i8
    I32 = builtin.i32
    I64 = builtin.i64
    U8 = builtin.IntegerType(8, builtin.Signedness.UNSIGNED)
    U32 = builtin.IntegerType(32, builtin.Signedness.UNSIGNED)
    Bool = builtin.i1

    # Hashing by identity is much faster than Enum's own, and types are hashed for every op.
    __hash__ = object.__hash__

    @property
    def is_float(self) -> bool:
        return self in FLOATS

    @property
    def is_half(self) -> bool:
        return self in (DType.F16, DType.BF16)

    @property
    def is_integer(self) -> bool:
        return self in INTEGERS

    @property
    def is_unsigned(self) -> bool:
        return self in (DType.U8, DType.U32, DType.Bool)

    @property
    def itemsize(self) -> int:
        """Bytes in memory. A Bool takes one, as in NumPy."""
        return max(self.value.bitwidth // 8, 1)

    @property
    def integers(self) -> range:
        """The values of an integer dtype or of Bool."""
        count = 1 << self.value.bitwidth
        return range(count) if self.is_unsigned else range(-count // 2, count // 2)

    @property
    def normal_range(self) -> tuple[float, float]:
        """The least and the greatest magnitude that a floating dtype holds with all its digits."""
        if self is DType.F64:
            return sys.float_info.min, sys.float_info.max
        digits, least_exponent, overflow = _FORMATS[self]
        return 2.0 ** (least_exponent - 1), overflow * (1 - 2.0**-digits)

    def round(self, number: float) -> float:
        """The value of a floating dtype that is nearest to `number`, ties to even."""
        if self is DType.F64 or number == 0 or not math.isfinite(number):
            return float(number)
        digits, least_exponent, overflow = _FORMATS[self]
        exponent = max(math.frexp(number)[1], least_exponent) - digits
        if abs(number) < overflow:
            rounded = math.ldexp(round(math.ldexp(number, -exponent)), exponent)
            if abs(rounded) < overflow:
                return math.copysign(rounded, number)
        return math.copysign(math.inf, number)


FLOATS = frozenset({DType.F16, DType.BF16, DType.F32, DType.F64})
INTEGERS = frozenset({DType.I8, DType.I32, DType.I64, DType.U8, DType.U32})
NUMERIC = FLOATS | INTEGERS
BOOL = frozenset({DType.Bool})
ANY_DTYPE = NUMERIC | BOOL
MULTIPLIABLE = FLOATS | {DType.I32}
"""What a matrix product takes."""

# Significant bits, the `frexp` exponent of the least normal value, and the first value too large.
_FORMATS = {
    DType.F16: (11, -13, 2.0**16),
    DType.BF16: (8, -125, 2.0**128),
    DType.F32: (24, -125, 2.0**128),
}


class Placement(Enum):
    HOST = "@host"
    DEVICE = "@device"


@irdl_attr_definition
class DeviceAttr(ParametrizedAttribute):
    """The encoding of a tensor in GPU memory. A tensor with no encoding is on the host."""

    name = "kina.device"


def index_dtype(count: Size) -> DType:
    """For positions up to `count`. Vectors of I32 are the quicker, and convert on every target."""
    return DType.I32 if less(count, DType.I32.integers.stop) else DType.I64


def read_size(parser: AttrParser) -> Size:
    """An integer, or a run-time size in quotes."""
    text = parser.parse_optional_str_literal()
    return parser.parse_integer() if text is None else parse_size(text)


def spell_size(size: Size) -> str:
    return str(size) if isinstance(size, int) else f'"{size}"'


@irdl_attr_definition
class SizesAttr(Data[Shape]):
    """A list of sizes. As the encoding of a tensor, it says what each `?` of the shape is."""

    name = "kina.sizes"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Shape:
        delimiter = parser.Delimiter.ANGLE
        return tuple(parser.parse_comma_separated_list(delimiter, lambda: read_size(parser)))

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{', '.join(map(spell_size, self.data))}>")


def upstream_shape(shape: Sequence[Size]) -> list[int]:
    """With `?` for each run-time size."""
    return [size if isinstance(size, int) else builtin.DYNAMIC_INDEX for size in shape]


class Tensor(NamedTuple):
    """A tensor type as plain Python values. `Tensor.of` and `.ir` convert from and to the IR's."""

    dtype: DType
    shape: Shape
    placement: Placement = Placement.HOST

    @staticmethod
    def of(value: SSAValue | Attribute) -> "Tensor":
        attribute = value.type if isinstance(value, SSAValue) else value
        return _BY_IDENTITY.get(id(attribute)) or _read_type(attribute)

    @property
    def ir(self) -> builtin.TensorType[Attribute]:
        return _write_type(self)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def nominal_bytes(self) -> Size:
        """What the limits count, in which an axis of size 0 is as one of size 1."""
        return product(filter(None, self.shape)) * self.dtype.itemsize

    def with_shape(self, shape: Sequence[Size]) -> "Tensor":
        return Tensor(self.dtype, tuple(shape), self.placement)

    def with_axes(self, start: int, stop: int, sizes: Sequence[Size]) -> "Tensor":
        """With axes of these sizes in place of those from `start` up to `stop`."""
        return self.with_shape((*self.shape[:start], *sizes, *self.shape[stop:]))

    def with_size(self, axis: int, size: Size) -> "Tensor":
        return self.with_axes(axis, axis + 1, [size])

    def without(self, axes: Sequence[int]) -> "Tensor":
        return self.with_shape([size for axis, size in enumerate(self.shape) if axis not in axes])

    def stacked(self, length: Size) -> "Tensor":
        """The type of `length` such tensors, along a new leading axis."""
        return self.with_axes(0, 0, [length])

    def with_placement(self, placement: Placement) -> "Tensor":
        return Tensor(self.dtype, self.shape, placement)

    def with_dtype(self, dtype: DType) -> "Tensor":
        return Tensor(dtype, self.shape, self.placement)

    def __str__(self) -> str:
        return f"tensor<{self.dtype.name}, {list(self.shape)}, {self.placement.value}>"


Types = Sequence[Tensor]

# The attributes that `_write_type` made. Its cache keeps them alive, so their ids stay theirs.
_BY_IDENTITY: dict[int, Tensor] = {}


@cache
def _write_type(tensor: Tensor) -> builtin.TensorType[Attribute]:
    encoding = DeviceAttr() if tensor.placement is Placement.DEVICE else builtin.NoneAttr()
    if run_time := tuple(size for size in tensor.shape if isinstance(size, Polynomial)):
        if tensor.placement is Placement.DEVICE:
            raise VerifyException("a tensor on the device cannot have run-time sizes")
        encoding = SizesAttr(run_time)
    shape = upstream_shape(tensor.shape)
    attribute = builtin.TensorType[Attribute](tensor.dtype.value, shape, encoding)
    _BY_IDENTITY[id(attribute)] = tensor
    return attribute


@cache
def _read_type(attribute: Attribute) -> Tensor:
    if not isinstance(attribute, builtin.TensorType):
        raise VerifyException(f"expected a tensor type, but found {attribute}")
    tensor = cast(builtin.TensorType[Attribute], attribute)
    dtype = next((dtype for dtype in DType if dtype.value == tensor.element_type), None)
    if dtype is None:
        raise VerifyException(f"{tensor.element_type} is not an element type of Kina")
    run_time = list(tensor.encoding.data) if isinstance(tensor.encoding, SizesAttr) else []
    shape = tuple(run_time.pop(0) if n < 0 and run_time else n for n in tensor.get_shape())
    has_negative = any(isinstance(size, int) and size < 0 for size in shape)
    if run_time or upstream_shape(shape) != list(tensor.get_shape()) or has_negative:
        raise VerifyException(f"`#kina.sizes` must give a run-time size for each `?` of {tensor}")
    if not isinstance(tensor.encoding, DeviceAttr | SizesAttr | builtin.NoneAttr):
        raise VerifyException(f"{tensor.encoding} is not a placement")
    on_device = isinstance(tensor.encoding, DeviceAttr)
    return Tensor(dtype, shape, Placement.DEVICE if on_device else Placement.HOST)
