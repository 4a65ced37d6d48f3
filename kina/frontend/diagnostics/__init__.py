"""Errors as data. `report.py` renders them, and `docs/errors.md` explains each code."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from enum import Enum
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from kina.frontend.source import Span


class Code(Enum):
    """A kind of error. A code keeps its meaning in every release."""

    UNREADABLE = "K101"
    ENCODING = "K102"
    CHARACTER = "K103"
    LITERAL = "K104"
    SYNTAX = "K105"
    REPEATED_NAME = "K106"
    NO_SEXP = "K107"

    UNKNOWN_NAME = "K201"
    UNKNOWN_FIELD = "K202"
    UNKNOWN_MODULE = "K203"
    IMPORT_CYCLE = "K204"
    INPUT = "K205"
    DEFINE = "K206"
    EXPORT = "K207"

    SHAPE_MISMATCH = "K301"
    DTYPE_MISMATCH = "K302"
    PLACEMENT_MISMATCH = "K303"
    STRUCTURE_MISMATCH = "K304"
    WRONG_KIND = "K305"
    WRONG_DTYPE = "K306"
    NUMBER_DOES_NOT_FIT = "K307"
    PATTERN = "K308"
    ARGUMENTS = "K309"
    GENERIC = "K310"
    CONDITION = "K311"

    SHAPE = "K401"
    AXIS = "K402"
    BROADCAST = "K403"
    RESHAPE = "K404"
    MATMUL = "K405"
    OUT_OF_RANGE = "K406"
    EMPTY_REDUCTION = "K407"
    ARITHMETIC = "K408"
    ASSERTION = "K409"
    LOOP = "K410"
    SUBSCRIPTS = "K411"
    EINSUM = "K412"
    RUN_TIME_SIZE = "K413"
    RUN_TIME_SIZE_ON_DEVICE = "K414"

    UNKNOWN_HANDLER = "K501"
    HANDLED_CALL = "K502"
    NO_FLOATING_ARGUMENT = "K503"
    SEED = "K504"
    REVERSE_THROUGH_WHILE = "K505"
    FORWARD_OVER_VJP = "K506"
    CAPTURED_BY_CUSTOM = "K507"
    RULE_NOT_LINEAR = "K508"

    SOURCE_SIZE = "K901"
    NESTING = "K902"
    CALL_DEPTH = "K903"
    WORK = "K904"
    PROGRAM_SIZE = "K905"
    VALUE_SIZE = "K906"
    TENSOR_SIZE = "K907"


class Label(NamedTuple):
    span: "Span"
    text: str = ""


@dataclass(frozen=True)
class Diagnostic:
    code: Code
    message: str
    labels: tuple[Label, ...] = ()
    """The first is where the error is. The others say where what it involves came from."""
    help: str = ""
    notes: tuple[str, ...] = ()
    calls: tuple[Label, ...] = ()
    """The calls that led to the error, outermost first."""
    file: str = ""
    """What to blame when there is no label."""

    @property
    def span(self) -> "Span | None":
        """Where to look first: the user's own call, or else the error itself."""
        return next((label.span for label in (*self.calls, *self.labels)), None)


class Failure(Exception):
    """Stops the frontend with diagnostics. With none, the cause has been reported already."""

    def __init__(self, *diagnostics: Diagnostic):
        super().__init__()
        self.diagnostics = diagnostics

    @staticmethod
    def at(
        where: "Span | Label",
        code: Code,
        message: str,
        help: str = "",
        also: Sequence[Label] = (),
        notes: Sequence[str] = (),
    ) -> "Failure":
        first = where if isinstance(where, Label) else Label(where)
        return Failure(Diagnostic(code, message, (first, *also), help, tuple(notes)))


def suggestion(name: str, known: Iterable[str]) -> str:
    """A question that offers the known name nearest to `name`, if one is near."""
    by_lower_case = {other.lower(): other for other in islice(known, 5_000) if other != name}
    matches = get_close_matches(name.lower()[:100], by_lower_case, n=3, cutoff=0.7)
    matches.sort(key=lambda match: sorted(match) != sorted(name.lower()))  # swapped letters first
    return f"did you mean `{by_lower_case[matches[0]]}`?" if matches else ""


def listing(names: Iterable[str]) -> str:
    """Names in backticks, cut short when there are many."""
    shown = [f"`{name}`" for name in islice(names, 17)]
    return ", ".join(shown if len(shown) <= 16 else [*shown[:16], "..."]) or "none"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
