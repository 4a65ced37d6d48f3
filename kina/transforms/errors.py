"""Faults of a program that show only when it is differentiated."""

from xdsl.dialects.builtin import FileLineColLoc, LocationAttr
from xdsl.ir import Operation

from kina.dialects.kina.module import describe_location
from kina.errors import CompileError


class TransformError(CompileError):
    """An op cannot be transformed as the program asks. `docs/errors.md` explains each code."""

    def __init__(self, op: Operation, code: str, message: str, help: str):
        at = op.location
        where = f"{describe_location(at)}: " if isinstance(at, FileLineColLoc) else ""
        super().__init__(f"{where}error: {message} [{code}]\nhelp: {help}")
        self.code, self.message, self.help = code, message, help
        self.places: list[tuple[LocationAttr, str]] = [(at, "")]
        """Source locations, each with a remark. The first is the op's own."""
        self.handler: LocationAttr | None = None
        """Where the derivative was asked for."""
