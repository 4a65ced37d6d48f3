"""What an expression evaluates to: compile-time values, with run-time tensors among them."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from itertools import chain
from typing import NamedTuple, Self, TypeGuard

from kina import limits
from kina.dialects.kina import AndOp, ComparisonOp, DType, NotOp, OrOp, Placement, UniformOp
from kina.frontend.diagnostics import Code, Failure
from kina.frontend.source import Span
from kina.frontend.syntax import tree as syntax
from kina.frontend.typed import Var
from kina.symbolic import Polynomial


class TooLarge(Exception):
    """A compile-time value is past its limit. The evaluator adds where."""

    def at(self, span: Span) -> Failure:
        return Failure.at(span, Code.VALUE_SIZE, str(self), "keep large data in tensors")


class Group:
    """A list, a tuple or a record."""

    __slots__ = ("depth", "items", "size", "vars")

    def __init__(self, items: Iterable["Value"]):
        self.items: tuple[Value, ...] = tuple(items)
        parts = [item for item in self.items if type(item) is not int]  # most lists are of sizes
        self.size: int = 1 + len(self.items) - len(parts) + sum(map(size_of, parts))
        if self.size > limits.VALUE_PARTS:
            raise TooLarge(f"this value has more than {limits.VALUE_PARTS:,} parts")
        depths = (item.depth for item in parts if isinstance(item, Group | Type))
        self.depth: int = 1 + max(depths, default=0)
        if self.depth > limits.VALUE_DEPTH:
            raise TooLarge(f"this value is nested more than {limits.VALUE_DEPTH} deep")
        self.vars: tuple[Var, ...] = tuple(chain.from_iterable(map(vars_of, parts)))

    def with_items(self, items: Iterable["Value"]) -> Self:
        return type(self)(items)

    @property
    def layout(self) -> Hashable:
        """Equal for two groups whose items correspond."""
        return type(self), len(self.items)


class List(Group):
    __slots__ = ()


class Tuple(Group):
    __slots__ = ()


class Record(Group):
    __slots__ = ("fields",)

    def __init__(self, fields: Iterable[tuple[str, "Value"]]):
        self.fields: dict[str, Value] = dict(sorted(dict(fields).items(), key=lambda f: f[0]))
        super().__init__(self.fields.values())

    def with_items(self, items: Iterable["Value"]) -> Self:
        return type(self)(zip(self.fields, items, strict=True))

    @property
    def layout(self) -> Hashable:
        return Record, *self.fields


@dataclass(frozen=True, eq=False)
class Type:
    """A type without generics, given by an example. Its tensors are never computed."""

    example: "Value"

    @property
    def depth(self) -> int:
        return self.example.depth if isinstance(self.example, Group) else 0


class Binding(NamedTuple):
    value: "Value | None"
    """None if its definition has an error."""
    definition: Span


@dataclass(frozen=True, eq=False)
class Capturing:
    """A value that captures names. Giving it other tensors costs nothing until it is opened."""

    name: str
    key: int
    """Equal for two that differ at most in which tensors they hold."""
    held: Mapping[str, Binding]
    original_vars: tuple[Var, ...]
    vars: tuple[Var, ...]

    def open(self, names: Iterable[str]) -> dict[str, Binding]:
        bindings = {name: self.held[name] for name in names}
        if self.vars is not self.original_vars:
            renamed = dict(zip(self.original_vars, self.vars, strict=True))
            for name, (value, definition) in bindings.items():
                if value is not None:
                    current = with_vars(value, (renamed[var] for var in vars_of(value)))
                    bindings[name] = Binding(current, definition)
        return bindings


@dataclass(frozen=True, eq=False)
class Module(Capturing):
    pass


@dataclass(frozen=True, eq=False)
class Closure(Capturing):
    node: syntax.Function
    surroundings: "Scope"


@dataclass(frozen=True, eq=False)
class Transformed(Capturing):
    """The function that a built-in such as `checkpoint` makes of the functions that it holds."""

    run: Callable[..., "Value"]
    """Takes the site of a call, the call, and each held function by its name."""


@dataclass(frozen=True, eq=False)
class GenericAlias(Capturing):
    node: syntax.Alias
    surroundings: "Scope"


@dataclass(frozen=True, eq=False)
class Builtin:
    name: str
    run: Callable[..., "Value"]
    parameters: Mapping[str, bool]
    """For each, whether it is required."""
    is_variadic: bool


FUNCTIONS = (Closure, Transformed, Builtin)


@dataclass(eq=False)
class Scope:
    """The names in reach. A closure copies those that it uses, so a scope can change in place."""

    names: dict[str, Binding]
    owner: Closure | GenericAlias | None = None


class Nothing(Enum):
    """The type of `none`. Python's own `None` stands for a value whose definition has an error."""

    NONE = "none"


NONE = Nothing.NONE


@dataclass(frozen=True, eq=False)
class Formula:
    """A number or a truth value that depends on run-time sizes, and is not itself a size."""

    op: type[UniformOp]
    operands: tuple["Operand", ...]
    text: str

    @property
    def is_condition(self) -> bool:
        return issubclass(self.op, ComparisonOp | AndOp | OrOp | NotOp)

    def __str__(self) -> str:
        return self.text


Number = int | float
RunTimeNumber = Polynomial | Formula
Operand = Number | RunTimeNumber
"""A number or a truth value, whenever it is known."""
Value = Operand | str | Nothing | DType | Placement | Var | Group | Type | Capturing | Builtin


class Arg(NamedTuple):
    """A value, and the expression to blame for it."""

    value: Value
    span: Span


def is_number(value: Value) -> TypeGuard[Operand]:
    if isinstance(value, Formula):
        return not value.is_condition
    return type(value) in (int, float, Polynomial)


def is_truth(value: Value) -> TypeGuard[bool | Formula]:
    return isinstance(value, bool) or (isinstance(value, Formula) and value.is_condition)


def vars_of(value: Value) -> Sequence[Var]:
    """Every run-time tensor in `value`, captured ones too."""
    if isinstance(value, Var):
        return (value,)
    return value.vars if isinstance(value, Group | Capturing) else ()


def size_of(value: Value) -> int:
    if isinstance(value, Group):
        return value.size
    return size_of(value.example) if isinstance(value, Type) else 1 + len(vars_of(value))


def with_vars(value: Value, tensors: Iterator[Var]) -> Value:
    """`value` with the next of `tensors` in place of each of `vars_of(value)`."""
    if isinstance(value, Var):
        return next(tensors)
    if isinstance(value, Group) and value.vars:
        return value.with_items([with_vars(item, tensors) for item in value.items])
    if isinstance(value, Capturing) and value.vars:
        return replace(value, vars=tuple([next(tensors) for _ in value.vars]))
    return value


def fresh(value: Value, origin: Span | None = None) -> Value:
    """`value` with a new tensor, for a parameter, in place of each of its own."""
    return with_vars(value, (Var(var.type, origin or var.origin) for var in vars_of(value)))


def key_of(value: Value | None) -> Hashable:
    """All that elaboration can tell about `value`: everything but what is in its tensors."""
    if isinstance(value, Var):
        return value.type
    if isinstance(value, Group):
        return value.layout, *[key_of(item) for item in value.items]
    if isinstance(value, Capturing):
        return Capturing, value.key
    if isinstance(value, Type):
        return Type, key_of(value.example)
    if isinstance(value, Formula):
        return Formula, value.text
    # As text, 1, 1.0 and true differ, as do 0.0 and -0.0, and NaN equals NaN.
    return repr(value) if isinstance(value, int | float | str) else value


def leaves(tree: Value) -> list[Value]:
    """What is in the tuples and records of `tree`, depth first."""
    if isinstance(tree, Tuple | Record):
        return [leaf for item in tree.items for leaf in leaves(item)]
    return [tree]


def with_leaves(tree: Value, replacements: Iterator[Value]) -> Value:
    if isinstance(tree, Tuple | Record):
        return tree.with_items([with_leaves(item, replacements) for item in tree.items])
    return next(replacements)


def is_run_time(value: Value) -> bool:
    """Whether `value` is a tensor or a tree of tensors."""
    return all(isinstance(leaf, Var) for leaf in leaves(value))


def name_tensors(value: Value, name: str) -> None:
    """Name the unnamed tensors of a tree, for the printed IR."""
    if isinstance(value, Var):
        value.name = value.name or name
    elif isinstance(value, Tuple | Record) and not all(var.name for var in value.vars):
        parts = value.fields if isinstance(value, Record) else range(len(value.items))
        for part, item in zip(parts, value.items, strict=True):
            name_tensors(item, f"{name}.{part}")
