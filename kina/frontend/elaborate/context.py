"""The state of one elaboration, which every part of the elaborator works through."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from kina import limits
from kina.dialects.kina import CheckIndexOp, Placement, RegionOp, ReshapeOp, Tensor, TensorOp, Types
from kina.frontend import typed
from kina.frontend.diagnostics import Code, Diagnostic, Failure, Label
from kina.frontend.elaborate import values as v
from kina.frontend.elaborate.block import Block, Region, Statement, inlined_size
from kina.frontend.elaborate.free_names import free_names
from kina.frontend.elaborate.requirements import Requirements, past_the_limit
from kina.frontend.elaborate.values import Arg, Binding, Scope, Value
from kina.frontend.library import is_library
from kina.frontend.source import Source, Span
from kina.frontend.syntax import tree as syntax
from kina.frontend.typed import Var, Vars
from kina.symbolic import Polynomial, Requirement, Size, less, minimum

_PARTS_IN_A_STEP = 4

Primitive = type[TensorOp] | type[CheckIndexOp]


class Observer(Protocol):
    """Is told what elaboration finds, once for each specialisation of the code in question."""

    def value(self, span: Span, value: Value) -> None:
        """The expression or the defined name at `span` has this value."""

    def call(self, function: syntax.Function, arguments: Sequence[Value], result: Value) -> None:
        """`function` gives `result` when its parameters have these values."""

    def use(self, span: Span, definition: Span) -> None:
        """The name at `span` is the one defined at `definition`."""


class Invocation(NamedTuple):
    callee: Arg
    positional: Sequence[Arg]
    named: Sequence[tuple[syntax.Name, Arg]]
    span: Span
    convention: str = ""
    """How a built-in calls the function that it is given, since the source does not show that."""


class Located(Protocol):
    """A syntax node or a call of a built-in, which makes a value that captures names."""

    @property
    def span(self) -> Span: ...


class Specialisation(NamedTuple):
    """A function elaborated for one kind of arguments."""

    function: typed.Function
    result: Value
    captures: Sequence[int]
    """Which of the closure's tensors the function takes, after those of its arguments."""


class Context(ABC):
    def __init__(self, placement: Placement, observer: Observer | None):
        self.placement = placement
        self.observer = observer
        self.block = Block()
        self.errors: list[Diagnostic] = []
        self.files: list[Source] = []
        self.routes: dict[Path, Path] = {}
        self.importing: dict[Path, str] = {}
        """The names of the files in progress, outermost first."""
        self.modules: dict[Path, Specialisation | None] = {}
        """None for a file that could not be parsed."""
        self.specialisations: dict[Hashable, Specialisation] = {}
        self.declared: dict[int, tuple[Specialisation, Sequence[Value]]] = {}
        """By closure key: a function at its declared types, and its parameters' values."""
        self.facts = Requirements()
        """Of the export that is being elaborated, if it has run-time sizes."""
        self.skipped_if: list[Size | None] = []
        """For each undecided `&&` or `||` in progress, a margin at which it skips, if one tells."""
        self._call_spans: list[Span] = []
        self._free_names: dict[syntax.Node, tuple[str, ...]] = {}
        self._capture_keys: dict[Hashable, int] = {}
        self._work = 0
        self._call_depth = 0

    @abstractmethod
    def evaluate(self, node: syntax.Expr, scope: Scope) -> Value: ...

    @abstractmethod
    def invoke(self, invocation: Invocation) -> Value: ...

    def argument(self, node: syntax.Expr, scope: Scope) -> Arg:
        return Arg(self.evaluate(node, scope), node.span)

    def observe(self, span: Span, value: Value) -> None:
        if self.observer:
            self.observer.value(span, value)

    def spend(self, span: Span, parts: int = 0) -> None:
        """Count one step of work, and the handling of so many parts of values."""
        self._work += 1 + parts // _PARTS_IN_A_STEP
        if self._work > limits.WORK:
            message = f"the program takes more than {limits.WORK:,} steps to elaborate"
            help = "a `fold` over a list unrolls: loop over a tensor, such as `iota(I32, [n], 0)`"
            raise Failure.at(span, Code.WORK, message, help)

    @contextmanager
    def deeper(self, span: Span) -> Generator[None]:
        """Count a call or an import that is in progress."""
        if self._call_depth >= limits.CALL_DEPTH:
            message = f"calls are nested more than {limits.CALL_DEPTH} deep"
            help = "a function that is passed to itself must stop by a compile-time `if`"
            raise Failure.at(span, Code.CALL_DEPTH, message, help)
        self._call_depth += 1
        try:
            yield
        finally:
            self._call_depth -= 1

    @contextmanager
    def calling(self, span: Span, label: str, arguments: Sequence[Span] = ()) -> Generator[None]:
        """Add the call at `span` to the trace of an error, unless that is at the call already."""
        with self.deeper(span):
            self._call_spans.append(span)
            try:
                yield
            except Failure as failure:
                failure.diagnostics = tuple(
                    error
                    if error.code is Code.UNKNOWN_NAME or error.span in (span, *arguments)
                    else replace(error, calls=(Label(span, label), *error.calls))
                    for error in failure.diagnostics
                )
                raise
            finally:
                self._call_spans.pop()

    @contextmanager
    def assuming(self, facts: Requirements) -> Generator[None]:
        """Functions elaborated in here rely on `facts` and add to them, so none is used again."""
        outer = self.facts, self.specialisations, self.declared
        self.facts, self.specialisations, self.declared = facts, {**outer[1]}, {**outer[2]}
        try:
            yield
        finally:
            self.facts, self.specialisations, self.declared = outer

    @contextmanager
    def skipping(self, margin: Size | None) -> Generator[Block]:
        """A block that a fixed build does not look at if `margin` is 0 or more."""
        self.skipped_if.append(margin)
        try:
            with self.assuming(self.facts), self.new_block() as block:
                yield block
        finally:
            self.skipped_if.pop()

    @contextmanager
    def unobserved(self) -> Generator[None]:
        observer, self.observer = self.observer, None
        try:
            yield
        finally:
            self.observer = observer

    def require(
        self, failure: Callable[[], Failure], *margins: Size, zeros: Sequence[Size] = ()
    ) -> None:
        """Fail unless each margin is 0 or more: now if that is known, or else as a call starts.

        `zeros` are sizes that are 0 if the margins hold.
        """
        for margin in margins:
            if self.facts.holds(margin):
                continue
            error = failure()
            if self.facts.holds(-margin - 1):
                raise error
            (diagnostic,) = error.diagnostics
            if not all(x is not None and self.facts.holds(margin - x) for x in self.skipped_if):
                message = f"this needs sizes that a call may not have: {diagnostic.message}"
                help = (
                    "the right side of `&&` or `||` must fit the sizes at which it is skipped too: "
                    "bound it with `minimum`, or require those sizes first with `static_assert`"
                )
                raise Failure.at(diagnostic.labels[0].span, Code.RUN_TIME_SIZE, message, help)
            message = self.facts.in_users_terms(diagnostic.message)
            where = self._users_line(diagnostic.labels[0].span)
            self.facts.add(Requirement(margin, message, where), zeros)

    def require_zero(self, failure: Callable[[], Failure], size: Size) -> None:
        if size != 0:
            self.require(failure, minimum(size, -size), zeros=[size])

    def _users_line(self, span: Span) -> str:
        """`span`, or if that is in the library, the call that entered the library."""
        spans = span, *reversed(self._call_spans)
        return str(next((each for each in spans if not is_library(each.source)), span))

    def require_within_limits(self, tensor: Tensor, span: Span) -> None:
        if tensor.rank > limits.RANK:
            message = f"this tensor has {tensor.rank} axes, and the limit is {limits.RANK}"
            raise Failure.at(span, Code.TENSOR_SIZE, message, "merge some axes")
        if self.facts.sizes and tensor.placement is Placement.DEVICE:
            message = "a function with sizes known only at run time cannot use `@device`"
            help = (
                "GPU kernels are built for fixed sizes: call it through `kina.jit`, which builds "
                "for each size, or give the sizes, as in `--export 'NAME=f<8, 128>'`"
            )
            raise Failure.at(span, Code.RUN_TIME_SIZE_ON_DEVICE, message, help)
        size = tensor.nominal_bytes
        if less(limits.TENSOR_BYTES, size):
            raise Failure.at(span, Code.TENSOR_SIZE, past_the_limit(tensor), "check its sizes")
        if isinstance(size, Polynomial) and tensor not in self.facts.tensors:
            self.facts.tensors[tensor] = self._users_line(span)

    @contextmanager
    def new_block(self) -> Generator[Block]:
        outer, self.block = self.block, Block()
        try:
            yield self.block
        finally:
            self.block = outer

    def bind(self, rhs: typed.Computation, types: Types, *regions: Region) -> list[Var]:
        """Append a let, and give its names."""
        names = [Var(tensor, rhs.span) for tensor in types]
        captured = (var for region in regions for var in region.block.free_vars(region.results))
        uses = [*rhs.operands, *captured]
        size = inlined_size(rhs) + sum(region.block.size for region in regions)
        self.spend(rhs.span, len(uses) + len(names))
        self.block.add(Statement(names, rhs, uses, size))
        if self.block.size > limits.INLINED_OPS:
            message = f"with its calls inlined, this has more than {limits.INLINED_OPS:,} ops"
            help = "repeat work with `fold` or `scan` over a tensor, which stays a loop"
            raise Failure.at(rhs.span, Code.PROGRAM_SIZE, message, help)
        return names

    def emit(self, span: Span, op: Primitive, *operands: Var, **parameters: Any) -> Var:
        """Append `op`, whose operands have been checked. The op gives the type of its result."""
        result = op.infer(*(var.type for var in operands), **parameters)
        self.require_within_limits(result, span)
        return self.bind(typed.Primitive(span, operands, op, parameters), [result])[0]

    def canonical(self, span: Span, value: Value) -> Value:
        """What a built-in gave, reshaped so that sizes which are required to be equal look so."""
        if not self.facts.sizes:
            return value
        tensors = list(v.vars_of(value))
        for position, var in enumerate(tensors):
            if (shape := tuple(map(self.facts.canonical, var.type.shape))) != var.type.shape:
                tensors[position] = self.emit(span, ReshapeOp, var, shape=shape)
        return v.with_vars(value, iter(tensors))

    def emit_regions(
        self, span: Span, op: type[RegionOp], operands: Vars, *regions: Region, **parameters: Any
    ) -> Iterator[Var]:
        first_yields = [var.type for var in regions[0].results]
        types = op.infer([var.type for var in operands], first_yields, **parameters)
        for tensor in types:
            self.require_within_limits(tensor, span)
        bodies = [typed.Region(each.parameters, each.block.term(each.results)) for each in regions]
        rhs = typed.Structured(span, operands, op, bodies, parameters)
        return iter(self.bind(rhs, types, *regions))

    def free_names(self, node: syntax.Node) -> tuple[str, ...]:
        if node not in self._free_names:
            self._free_names[node] = free_names(node)
        return self._free_names[node]

    def captured(self, node: syntax.Node, scope: Scope) -> dict[str, Binding]:
        return {name: scope.names[name] for name in self.free_names(node) if name in scope.names}

    def capture(self, node: Located, held: Mapping[str, Binding]) -> tuple[int, tuple[Var, ...]]:
        """The key and the tensors of the value that `node` makes, which captures `held`."""
        values = [value for value, _ in held.values()]
        present = [value for value in values if value is not None]
        self.spend(node.span, sum(map(v.size_of, present)))
        # Each tensor is held once, or closures of closures would hold exponentially many.
        positions: dict[Var, int] = {}
        sharing = [
            positions.setdefault(var, len(positions)) for x in present for var in v.vars_of(x)
        ]
        key = node, tuple(map(v.key_of, values)), tuple(sharing)
        return self._capture_keys.setdefault(key, len(self._capture_keys)), tuple(positions)
