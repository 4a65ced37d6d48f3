"""Reading IR from text, with errors that say where they are."""

import re
import traceback
from bisect import bisect_right
from collections.abc import Generator
from contextlib import contextmanager

from xdsl.context import Context
from xdsl.dialects.builtin import FileLineColLoc, IntegerAttr, ModuleOp, UnknownLoc
from xdsl.ir import Attribute, Operation
from xdsl.parser import ForwardDeclaredValue, Parser
from xdsl.utils.exceptions import DiagnosticException, ParseError

from kina.dialects import upstream
from kina.dialects.kina import SIZE_PROPERTIES, IntAttr, Kina, SizeAttr
from kina.dialects.kina.module import (
    FORMAT_VERSION,
    VERSION_ATTRIBUTE,
    describe_location,
    source_location,
)
from kina.dialects.plan import Plan
from kina.errors import CompileError


class IRError(CompileError):
    """Its text has the form of MLIR's diagnostics."""

    def __init__(self, message: str, location: Attribute) -> None:
        where = f"{describe_location(location)}: " if isinstance(location, FileLineColLoc) else ""
        super().__init__(f"{where}error: {message}")


def new_context() -> Context:
    """The dialects that Kina's passes read and write."""
    context = Context()
    for dialect in (Kina, Plan, *upstream.DIALECTS):
        context.load_dialect(dialect)
    for name in upstream.MISSING:
        context.load_op(upstream.stand_in(name))
    return context


def parse_module(context: Context, text: str, name: str) -> ModuleOp:
    """An op that has no `loc` gets its position in `text`. The module is not verified."""
    text = re.sub("\r\n?", "\n", text.removeprefix("\ufeff"))
    if not re.search(r"^[ \t]*(?!//)\S", text, re.MULTILINE):
        raise IRError("there is no IR", source_location(name, 1, 1))
    try:
        module = _LocatingParser(context, text, name).parse_module()
    except ParseError as error:
        message = re.sub("^ ", "unexpected text ", error.msg)  # xDSL gives half of that one
        raise IRError(message, source_location(*error.span.get_location())) from None
    version = module.attributes.get(VERSION_ATTRIBUTE, IntegerAttr(FORMAT_VERSION, 64))
    if not isinstance(version, IntegerAttr):
        raise IRError(f"`{VERSION_ATTRIBUTE}` must be an integer", module.location)
    if version.value.data > FORMAT_VERSION:
        raise IRError(
            f"this IR is of version {version.value.data} of the kina dialect, and this Kina reads "
            f"up to version {FORMAT_VERSION}: upgrade Kina",
            module.location,
        )
    return module


class _LocatingParser(Parser):
    def __init__(self, context: Context, text: str, name: str) -> None:
        self._name = name
        self._line_starts = [0, *(match.end() for match in re.finditer("\n", text))]
        super().__init__(context, text, name)

    def parse_module(self, allow_implicit_module: bool = True) -> ModuleOp:
        try:
            return super().parse_module(allow_implicit_module)
        except ParseError:
            raise
        except Exception as error:  # An attribute or an op may refuse its text with any exception.
            self.raise_error(str(error))

    def parse_operation(self) -> Operation:
        start = self.pos
        op = super().parse_operation()
        if isinstance(op.location, UnknownLoc):
            line = bisect_right(self._line_starts, start)
            op.location = source_location(self._name, line, start - self._line_starts[line - 1] + 1)
        for name in SIZE_PROPERTIES.intersection(op.properties):
            if isinstance(old := op.properties[name], IntAttr):  # the generic form of version 1
                op.properties[name] = SizeAttr(old.data)
        # xDSL does not verify dominance. These dialects have no branches, so it is textual order.
        if op.name.startswith(("kina.", "func.")) and any(
            isinstance(operand, ForwardDeclaredValue) or operand.owner is op
            for operand in op.operands
        ):
            self.raise_error("an operand is not defined before this use", start)
        return op


@contextmanager
def locating_errors() -> Generator[None]:
    """Turns the failure of a verifier or a pass into an `IRError` at the op that caused it."""
    try:
        yield
    except DiagnosticException as error:
        # xDSL's exceptions do not name their op, but one of these methods of it raised them.
        methods = Operation.verify.__code__, Operation.emit_error.__code__
        message, location = str(error), UnknownLoc()
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_code in methods:
                location = frame.f_locals["self"].location
                message = str(error) or frame.f_locals.get("message", message)
        raise IRError(message, location) from None
