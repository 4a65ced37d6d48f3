"""What ops on views share: named groups of views, their verifier, and their text.

A view is written `%x[2, 3] by [12, 1] at 6 + %i * 24 below 5`: a shape, strides unless they are
row-major, an offset unless it is 0, and any dynamic offsets. A run-time size is in quotes.
"""

from abc import ABC
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self, cast

from xdsl.dialects.builtin import IndexType, MemRefType
from xdsl.ir import Attribute, Data, Region, SSAValue
from xdsl.irdl import IRDLOperation, irdl_attr_definition, prop_def, var_operand_def
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer

from kina.dialects.kina.base import IntsAttr, require
from kina.dialects.kina.types import Placement, Shape, read_size, spell_size
from kina.dialects.plan.buffers import ConstantOp, is_positions, placement_of, size_of
from kina.dialects.plan.views import DynamicOffset, View
from kina.dialects.reshaping import row_major
from kina.symbolic import Size, less


class Layout(NamedTuple):
    """A `View` without its SSA values. Each dynamic offset is a stride and a limit."""

    shape: Shape
    strides: Shape
    offset: Size
    dynamic: tuple[tuple[Size, Size], ...]

    def __str__(self) -> str:
        dynamic = "".join(f" + {_stride_and_limit(*each)}" for each in self.dynamic)
        return f"{_list(self.shape)} by {_list(self.strides)} at {spell_size(self.offset)}{dynamic}"

    @staticmethod
    def parse(parser: AttrParser) -> "Layout":
        shape, strides, offset = _parse_static_layout(parser)
        dynamic: list[tuple[Size, Size]] = []
        while parser.parse_optional_punctuation("+"):
            dynamic.append(_parse_stride_and_limit(parser))
        return Layout(shape, strides, offset, tuple(dynamic))


def _list(sizes: Shape) -> str:
    return f"[{', '.join(map(spell_size, sizes))}]"


def _stride_and_limit(stride: Size, limit: Size) -> str:
    return f"{spell_size(stride)} below {spell_size(limit)}"


def _parse_list(parser: AttrParser) -> Shape:
    square = parser.Delimiter.SQUARE
    return tuple(parser.parse_comma_separated_list(square, lambda: read_size(parser)))


def _parse_static_layout(parser: AttrParser) -> tuple[Shape, Shape, Size]:
    shape = _parse_list(parser)
    strides = _parse_list(parser) if parser.parse_optional_keyword("by") else row_major(shape)
    return shape, strides, read_size(parser) if parser.parse_optional_keyword("at") else 0


def _parse_stride_and_limit(parser: AttrParser) -> tuple[Size, Size]:
    stride = read_size(parser)
    parser.parse_keyword("below")
    return stride, read_size(parser)


def _parse_value(parser: Parser) -> SSAValue:
    """One that is defined already, so that its type need not be written."""
    operand = parser.parse_unresolved_operand()
    if operand.operand_name not in parser.ssa_values:
        parser.raise_error("this value is not defined yet", operand.span)
    return parser.ssa_values[operand.operand_name][operand.index]


def _parse_view(parser: Parser) -> View:
    buffer, static = _parse_value(parser), _parse_static_layout(parser)
    dynamic: list[DynamicOffset] = []
    while parser.parse_optional_punctuation("+"):
        index = _parse_value(parser)
        parser.parse_punctuation("*")
        dynamic.append(DynamicOffset(index, *_parse_stride_and_limit(parser)))
    return View(buffer, *static, tuple(dynamic))


def _print_view(printer: Printer, view: View) -> None:
    printer.print_ssa_value(view.buffer)
    printer.print_string(_list(view.shape))
    if not view.is_dense:
        printer.print_string(f" by {_list(view.strides)}")
    if view.offset:
        printer.print_string(f" at {spell_size(view.offset)}")
    for index, stride, limit in view.dynamic:
        printer.print_string(" + ")
        printer.print_ssa_value(index)
        printer.print_string(f" * {_stride_and_limit(stride, limit)}")


@irdl_attr_definition
class LayoutsAttr(Data[tuple[Layout, ...]]):
    name = "plan.layouts"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[Layout, ...]:
        angle = parser.Delimiter.ANGLE
        return tuple(parser.parse_comma_separated_list(angle, lambda: Layout.parse(parser)))

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{', '.join(map(str, self.data))}>")


class _Group(property):
    """A named operand of an `AccessOp`: one view, or a list of them."""

    def __init__(self, is_single: bool, is_written: bool):
        super().__init__(self._get, self._set)
        self.is_single, self.is_written = is_single, is_written
        self.name, self.number = "", 0

    def _get(self, op: "AccessOp") -> View | list[View]:
        start = sum(op.segments.data[: self.number])
        views = op.views[start : start + op.segments.data[self.number]]
        return views[0] if self.is_single else views

    def _set(self, op: "AccessOp", value: View | Sequence[View]) -> None:
        groups: list[View | Sequence[View]] = [*op.groups]
        groups[self.number] = value
        op.set_groups(groups)


_GROUPS: dict[type, tuple[_Group, ...]] = {}


def view_def(*, written: bool = False) -> View:
    """Declares an operand that is one view. Those that are read come first."""
    return cast(View, _Group(True, written))


def var_view_def(*, written: bool = False) -> list[View]:
    """Declares an operand that is any number of views."""
    return cast(list[View], _Group(False, written))


class AccessOp(IRDLOperation, ABC):
    """An op on views, which it declares with `view_def` and `var_view_def`, after its base's.

    Analyses that need no names see them in one list, `views`, with the reads first.
    """

    buffers_and_indices = var_operand_def()
    layouts = prop_def(LayoutsAttr)
    segments = prop_def(IntsAttr)
    """How many views each named operand has."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        inherited = _GROUPS.get(cls.__mro__[1], ())
        declared = {name: each for name, each in vars(cls).items() if isinstance(each, _Group)}
        for number, (name, group) in enumerate(declared.items(), len(inherited)):
            group.name, group.number = name, number
        _GROUPS[cls] = (*inherited, *declared.values())

    @classmethod
    def on(
        cls,
        *groups: View | Sequence[View],
        results: Sequence[Attribute] = (),
        regions: Sequence[Region] = (),
        **properties: Attribute,
    ) -> Self:
        """An op with these named operands, in the order of their declaration."""
        op = cls.create(result_types=results, regions=regions, properties=properties)
        op.set_groups(groups)
        return op

    @property
    def views(self) -> list[View]:
        operands, layouts = list(self.operands), self.layouts.data
        indices = iter(operands[len(layouts) :])
        return [
            View(buffer, *layout[:3], tuple(DynamicOffset(next(indices), *d) for d in layout[3]))
            if layout.dynamic
            else View(buffer, *layout[:3])
            for buffer, layout in zip(operands, layouts, strict=False)
        ]

    def set_views(self, views: Sequence[View]) -> None:
        """Replaces each view. Every named operand keeps its length."""
        indices = [offset.index_value for view in views for offset in view.dynamic]
        self.operands = [*(view.buffer for view in views), *indices]
        layouts = (Layout(*view[1:4], tuple(d[1:] for d in view.dynamic)) for view in views)
        self.layouts = LayoutsAttr(tuple(layouts))

    @property
    def groups(self) -> list[list[View]]:
        views = iter(self.views)
        return [[next(views) for _ in range(count)] for count in self.segments.data]

    def set_groups(self, groups: Iterable[View | Sequence[View]]) -> None:
        lists = [[group] if isinstance(group, View) else group for group in groups]
        self.segments = IntsAttr(tuple(map(len, lists)))
        self.set_views([view for group in lists for view in group])

    def role(self, position: int) -> str:
        """The name of the operand that holds `views[position]`."""
        for group, count in zip(_GROUPS[type(self)], self.segments.data, strict=True):
            if (position := position - count) < 0:
                return group.name
        raise IndexError(position)

    @property
    def read_count(self) -> int:
        pairs = zip(_GROUPS[type(self)], self.segments.data, strict=True)
        return sum([count for group, count in pairs if not group.is_written])

    @property
    def reads(self) -> list[View]:
        return self.views[: self.read_count]

    @property
    def writes(self) -> list[View]:
        return self.views[self.read_count :]

    @property
    def placement(self) -> Placement:
        """Which target runs it. A move between memories is the device's work."""
        places = map(placement_of, self.operands[: len(self.layouts.data)])
        return next((place for place in places if place is not Placement.HOST), Placement.HOST)

    def verify_(self) -> None:
        segments, layouts = self.segments.data, self.layouts.data
        agree = len(segments) == len(_GROUPS[type(self)]) and sum(segments) == len(layouts)
        require(agree, "its segments do not match its layouts")
        needed = sum(1 + len(layout.dynamic) for layout in layouts)
        require(len(self.operands) == needed, f"its layouts need {needed} operands")
        for group, views in zip(_GROUPS[type(self)], self.groups, strict=True):
            require(len(views) == 1 or not group.is_single, f"`{group.name}` must be one view")
            for view in views:
                self._verify_view(view, group)
        self.verify_views()

    def _verify_view(self, view: View, group: _Group) -> None:
        name, type = f"a view of `{group.name}`", view.buffer.type
        is_flat = isinstance(type, MemRefType) and cast(MemRefType, type).get_num_dims() == 1
        require(is_flat, f"{name} must be of a memref of rank 1")
        require(len(view.shape) == len(view.strides), f"{name} needs a stride for each axis")
        start = 0 if is_positions(view.buffer) else view.offset  # that may be any number
        goes_back = any(less(each, 0) for each in (start, *view.strides))
        require(not goes_back, f"{name} must not go backwards")
        indices = (offset.index_value.type for offset in view.dynamic)
        require(all(isinstance(t, IndexType) for t in indices), f"{name} moves by indices only")
        is_read_only = is_positions(view.buffer) or isinstance(view.buffer.owner, ConstantOp)
        require(not (group.is_written and is_read_only), f"{name} must be writable")
        if 0 not in view.shape and not is_positions(view.buffer):
            passes = less(size_of(view.buffer), view.span().stop)
            require(not passes, f"{name} passes its buffer's end")

    def verify_views(self) -> None:
        """Checks what is particular to the op, given that each view is sound."""

    def print_groups(self, printer: Printer, *names: str) -> None:
        for group, views in zip(_GROUPS[type(self)], self.groups, strict=True):
            if views and (not names or group.name in names):
                printer.print_string(f" {group.name}")
                with printer.in_parens():
                    printer.print_list(views, lambda view: _print_view(printer, view))

    @staticmethod
    def parse_group(parser: Parser, name: str) -> list[View]:
        if not parser.parse_optional_keyword(name):
            return []
        paren = parser.Delimiter.PAREN
        return parser.parse_comma_separated_list(paren, lambda: _parse_view(parser))

    @classmethod
    def parse_groups(cls, parser: Parser) -> list[list[View]]:
        return [cls.parse_group(parser, group.name) for group in _GROUPS[cls]]

    def print(self, printer: Printer) -> None:
        """The named operands, and then any properties, regions and result types."""
        self.print_groups(printer)
        shown = {n: p for n, p in self.properties.items() if n not in ("layouts", "segments")}
        if shown:
            printer.print_string(" <")
            printer.print_attr_dict(shown)
            printer.print_string(">")
        for region in self.regions:
            printer.print_string(" ")
            printer.print_region(region)
        if self.results:
            printer.print_string(" -> ")
            printer.print_list(self.result_types, printer.print_attribute)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        groups = cls.parse_groups(parser)
        properties = parser.parse_optional_properties_dict()
        regions = list(iter(parser.parse_optional_region, None))
        results: list[Attribute] = []
        if parser.parse_optional_punctuation("->"):
            results = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
        return cls.on(*groups, results=results, regions=regions, **properties)
