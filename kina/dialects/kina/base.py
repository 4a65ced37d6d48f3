"""What the ops of the dialect share."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Attribute, Data, Dialect, Operation, Region, SSAValue
from xdsl.irdl import IRDLOperation, irdl_attr_definition, result_def, traits_def
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from kina.dialects.kina.types import DType, Tensor, Types, read_size, spell_size
from kina.symbolic import Size, less

SIZE_PROPERTIES = {"length", "limit", "size"}
"""The properties that hold a `SizeAttr`."""

SIGNATURE = "attr-dict `:` functional-type(operands, results)"


def dialect_of(name: str, definitions: Iterable[Any]) -> Dialect:
    """The dialect of the ops and attributes among `definitions` that bear its name."""
    classes = (x for x in definitions if isinstance(x, type))
    own = [x for x in classes if str(getattr(x, "name", "")).startswith(f"{name}.")]
    ops = [x for x in own if issubclass(x, Operation)]
    return Dialect(name, ops, [x for x in own if issubclass(x, Attribute)])


def require(condition: bool, message: str) -> None:
    if not condition:
        raise VerifyException(message)


_UNPROVED: ContextVar[list[tuple[Size, str]] | None] = ContextVar("unproved", default=None)


def require_at_most(a: Size, b: Size, message: str) -> None:
    """What depends on a run-time size is left to the requirements of the export."""
    require(not less(b, a), message)
    if (margins := _UNPROVED.get()) is not None:
        margins.append((b - a, message))


@contextmanager
def unproved_margins() -> Generator[list[tuple[Size, str]]]:
    """The sizes that the verifiers which run in here trust to be 0 or more, with their messages."""
    margins: list[tuple[Size, str]] = []
    token = _UNPROVED.set(margins)
    try:
        yield margins
    finally:
        _UNPROVED.reset(token)


def require_dtype(tensor: Tensor, allowed: frozenset[DType]) -> None:
    if tensor.dtype not in allowed:
        raise VerifyException(f"does not take {tensor.dtype.name}")


def require_axis(tensor: Tensor, axis: int) -> None:
    require(0 <= axis < tensor.rank, f"axis {axis} is out of range for rank {tensor.rank}")


def size_along(tensor: Tensor, axis: int) -> Size:
    require_axis(tensor, axis)
    return tensor.shape[axis]


def types_of(values: Iterable[SSAValue | Attribute]) -> list[Tensor]:
    return [Tensor.of(value) for value in values]


Typed = Tensor | SSAValue | Attribute


def _ir_types(items: Iterable[Typed]) -> list[Attribute]:
    types = (x.type if isinstance(x, SSAValue) else x for x in items)
    return [x.ir if isinstance(x, Tensor) else x for x in types]


def require_types(what: str, found: Sequence[Typed], expected: Sequence[Typed]) -> None:
    if found != expected and _ir_types(found) != _ir_types(expected):
        wanted, got = (", ".join(map(str, _ir_types(items))) for items in (expected, found))
        raise VerifyException(f"expected {what} of ({wanted}), but found ({got})")


@irdl_attr_definition
class IntAttr(Data[int]):
    """An axis or a count."""

    name = "kina.int"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> int:
        with parser.in_angle_brackets():
            return parser.parse_integer()

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")


@irdl_attr_definition
class SizeAttr(Data[Size]):
    """A length or a limit, which may be known only at run time."""

    name = "kina.size"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Size:
        with parser.in_angle_brackets():
            return read_size(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{spell_size(self.data)}>")


@irdl_attr_definition
class IntsAttr(Data[tuple[int, ...]]):
    """A list of axes or of argument positions."""

    name = "kina.ints"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[int, ...]:
        return tuple(
            parser.parse_comma_separated_list(parser.Delimiter.ANGLE, parser.parse_integer)
        )

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{', '.join(map(str, self.data))}>")


def _attribute(value: Attribute | bool | int | Sequence[int]) -> Attribute:
    if isinstance(value, Attribute):
        return value
    if isinstance(value, bool):
        return UnitAttr()
    return IntAttr(value) if isinstance(value, int) else IntsAttr(tuple(value))


def _parameter(attribute: Attribute) -> object:
    if isinstance(attribute, UnitAttr):
        return True
    return attribute.data if isinstance(attribute, IntAttr | IntsAttr | SizeAttr) else attribute


class InferredOp(IRDLOperation, ABC):
    """An op whose `infer` gives its result types, to its constructor, verifier and the frontend.

    `infer` takes the types of the operands, and by name the op's parameters: all else that the
    constructor takes. A parameter is kept as the property of that name, or else in the result type.
    """

    def _initialize(
        self,
        operands: Sequence[SSAValue],
        results: Types,
        parameters: dict[str, Any],
        regions: Sequence[Region] = (),
    ) -> None:
        kept = self.get_irdl_definition().properties
        properties = {
            name: SizeAttr(value) if name in SIZE_PROPERTIES else _attribute(value)
            for name, value in parameters.items()
            if name in kept and value is not False
        }
        types = [tensor.ir for tensor in results]
        # IRDL's constructor sorts operands into groups, which is slow and not needed for these ops.
        Operation.__init__(
            self, operands=operands, result_types=types, properties=properties, regions=regions
        )

    def parameters(self) -> dict[str, Any]:
        return {name: _parameter(attribute) for name, attribute in self.properties.items()}


class TensorOp(InferredOp, ABC):
    """A pure op with one result."""

    result = result_def()
    traits = traits_def(Pure())

    def __init__(self, *operands: SSAValue, **parameters: Any):
        self._initialize(operands, [self.infer(*types_of(operands), **parameters)], parameters)

    @classmethod
    @abstractmethod
    def infer(cls, *operands: Any, **parameters: Any) -> Tensor:
        """The type of the result. Raises `VerifyException` if the operands do not fit."""

    @property
    def type(self) -> Tensor:
        """The type of the result."""
        return Tensor.of(self.results[0])

    def rebuilt(self, operands: Iterable[SSAValue], **changes: object) -> Self:
        """The same op on other operands, with some of its parameters changed."""
        return type(self)(*operands, **(self.parameters() | changes))

    def verify_(self) -> None:
        inferred = self.infer(*types_of(self.operands), **self.parameters())
        require_types("a result", [self.type], [inferred])
