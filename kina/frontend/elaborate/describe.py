"""Values and their differences, in words."""

from collections.abc import Iterator

from kina.dialects.kina import DType, Placement, Shape, Tensor, broadcasts
from kina.frontend.diagnostics import Code, Failure, Label, listing
from kina.frontend.elaborate import values as v
from kina.frontend.elaborate.values import Arg, Value
from kina.frontend.source import Span
from kina.frontend.typed import Var
from kina.symbolic import Polynomial

_KINDS: dict[type, str] = {
    int: "the integer",
    float: "the double",
    Polynomial: "the run-time size",
    v.Formula: "the run-time value",
    str: "the string",
    DType: "the dtype",
    Placement: "the placement",
    v.List: "the list",
    v.Tuple: "the tuple",
    v.Record: "the record",
    Var: "a",
}
# A fix that may cast either operand casts towards the end, so that following it loses least.
_WIDENING = [
    DType[name] for name in ("Bool", "U8", "I8", "U32", "I32", "I64", "F16", "BF16", "F32", "F64")
]


def show(value: Value, width: int = 160) -> str:
    """A compile-time value as it is written, with its type in place of each tensor."""
    text = ""
    for fragment in _fragments(value):
        text += fragment
        if len(text) > width:
            return text[:width] + "..."
    return text


def _fragments(value: Value) -> Iterator[str]:
    match value:
        case v.Group():
            is_record = isinstance(value, v.Record)
            brackets = "{}" if is_record else "[]" if isinstance(value, v.List) else "()"
            prefixes = (f"{name}: " for name in (value.fields if is_record else ()))
            yield brackets[0]
            for index, item in enumerate(value.items):
                yield (", " if index else "") + next(prefixes, "")
                yield from _fragments(item)
            yield brackets[1]
        case v.Type():
            yield "type "
            yield from _fragments(value.example)
        case v.Module():
            yield f"module {value.name}"
        case v.GenericAlias():
            yield f"type {value.name}<{', '.join(name.text for name in value.node.generics)}>"
        case v.Closure():
            yield f"fn({', '.join(' '.join(p.span.text.split()) for p in value.node.parameters)})"
        case v.Capturing() | v.Builtin():
            yield f"built-in {value.name}"
        case Var():
            yield str(value.type)
        case DType():
            yield value.name
        case Placement() | v.Nothing():
            yield value.value
        case str():
            yield f'"{value}"'
        case Polynomial() | v.Formula():
            yield str(value)
        case _:
            yield str(value).lower()


def describe(value: Value) -> str:
    """`value` as a noun phrase."""
    if isinstance(value, v.FUNCTIONS):
        return "a function"
    return f"{_KINDS.get(type(value), '')} `{show(value)}`".lstrip()


def quoted(span: Span) -> str:
    """The source of an operand, fit to have a method call put after it in a fix."""
    text = span.text
    return text if len(text) <= 30 and text.replace(".", "_").isidentifier() else "(...)"


def type_labels(*args: Arg) -> list[Label]:
    """Labels for the types of `args`, and then for where the tensors among them came from."""
    labels = [Label(span, show(value)) for value, span in args]
    for value, span in args:
        if isinstance(value, Var) and not span.contains(value.origin):
            labels.append(Label(value.origin, f"{list(value.type.shape)} comes from here"))
    return labels


def blame(arg: Arg, code: Code, message: str, help: str = "", *others: Arg) -> Failure:
    """An error at `arg` that shows its type, and those of `others`."""
    first, *rest = type_labels(arg, *others)
    return Failure.at(first, code, message, help, rest)


def wrong_kind(arg: Arg, wanted: str, help: str = "") -> Failure:
    message = f"expected {wanted}, but found {describe(arg.value)}"
    return Failure.at(arg.span, Code.WRONG_KIND, message, help)


def known_too_late(arg: Arg, what: str, help: str) -> Failure:
    """`what` is needed to build the program, and `arg` depends on a run-time size."""
    message = f"{what} cannot depend on `{show(arg.value)}`, which is known only at run time"
    return Failure.at(arg.span, Code.RUN_TIME_SIZE, message, f"{help}; or drop the `?` mark")


NUMBER_HELP = "a number exists only at compile time: make a tensor, as in `full(F32, [], 0)`"


def require_run_time(arg: Arg, what: str) -> None:
    for leaf in v.leaves(arg.value):
        if not isinstance(leaf, Var):
            verb = "is" if leaf is arg.value else "holds"
            message = f"{what} must be a tensor or a tree of tensors, but {verb} {describe(leaf)}"
            help = NUMBER_HELP if v.is_number(leaf) else "a tree is made of tuples and records"
            raise Failure.at(arg.span, Code.WRONG_KIND, message, help)


def require_same(found: Arg, expected: Arg, subject: str, *, fix_either: bool = False) -> None:
    """Fail unless the two have one type. `subject` says which two, as in "the branches".

    The fix changes `found`, unless `expected` is an expression too and `fix_either` says so.
    """
    if v.key_of(found.value) == v.key_of(expected.value):
        return
    path, got, wanted = _first_difference(found.value, expected.value)
    where = f" at `{path}`" if path else ""
    labels = type_labels(Arg(got, found.span), Arg(wanted, expected.span))
    if isinstance(got, Var) and isinstance(wanted, Var):
        a_text, b_text = ("(...)",) * 2 if path else (quoted(found.span), quoted(expected.span))
        b_text = b_text if fix_either else ""
        code, aspect, note, help = _tensor_difference(got.type, wanted.type, a_text, b_text)
        message = f"{subject} differ in {aspect}{where}: {note[0]}"
        raise Failure.at(labels[0], code, message, help, labels[1:], note[1:])
    help = "give both the same structure; compile-time values in them must be equal"
    if isinstance(got, v.Record) and isinstance(wanted, v.Record):
        missing = listing(name for name in wanted.fields if name not in got.fields)
        extra = listing(name for name in got.fields if name not in wanted.fields)
        help = f"missing fields: {missing}; extra fields: {extra}"
    elif v.is_number(got) or v.is_number(wanted):
        help = NUMBER_HELP
    message = f"{subject} differ{where}: {describe(got)} against {describe(wanted)}"
    raise Failure.at(labels[0], Code.STRUCTURE_MISMATCH, message, help, labels[1:])


def _first_difference(a: Value, b: Value) -> tuple[str, Value, Value]:
    path = ""
    while isinstance(a, v.Tuple | v.Record) and isinstance(b, v.Group) and a.layout == b.layout:
        same = [v.key_of(x) == v.key_of(y) for x, y in zip(a.items, b.items, strict=True)]
        index = same.index(False)
        path += f".{list(a.fields)[index]}" if isinstance(a, v.Record) else f"(component {index})"
        a, b = a.items[index], b.items[index]
    return path, a, b


def _tensor_difference(
    a: Tensor, b: Tensor, a_text: str, b_text: str
) -> tuple[Code, str, list[str], str]:
    """The code, the aspect that differs, its two values followed by notes, and the fix."""
    if a.shape != b.shape:
        values = f"{list(a.shape)} against {list(b.shape)}"
        help = _shape_fix(a.shape, b.shape, a_text, b_text)
        return Code.SHAPE_MISMATCH, "shape", [values, differing_axes(a.shape, b.shape)], help
    if a.dtype is not b.dtype:
        is_lossy = b_text and _WIDENING.index(b.dtype) < _WIDENING.index(a.dtype)
        text, dtype = (b_text, a.dtype) if is_lossy else (a_text, b.dtype)
        help = f"no dtype is converted implicitly: write `{text}.cast({dtype.name})`"
        return Code.DTYPE_MISMATCH, "dtype", [f"{a.dtype.name} against {b.dtype.name}"], help
    values = f"{a.placement.value} against {b.placement.value}"
    help = f"no tensor is moved implicitly: write `{a_text}.to({b.placement.value})`"
    return Code.PLACEMENT_MISMATCH, "placement", [values], help


def differing_axes(a: Shape, b: Shape) -> str:
    if len(a) != len(b):
        return f"the ranks differ: {len(a)} against {len(b)}"
    pairs = enumerate(zip(a, b, strict=True))
    return "; ".join(f"axis {axis} differs: {x} against {y}" for axis, (x, y) in pairs if x != y)


def lacks_an_axis(small: Shape, large: Shape) -> bool:
    """Whether `small` is what a reduction of one axis leaves of `large`."""
    return any(large[:axis] + large[axis + 1 :] == small for axis in range(1, len(large)))


def _shape_fix(a: Shape, b: Shape, a_text: str, b_text: str) -> str:
    for small, large, text in [(a, b, a_text), (b, a, b_text)] if b_text else [(a, b, a_text)]:
        fix = f"`{text}.broadcast({list(large)})`"
        if lacks_an_axis(small, large):
            return f"if a reduction dropped the axis, give it `keepdims = true`; then write {fix}"
        if broadcasts(small, large):
            return f"nothing is broadcast implicitly: write {fix}"
    if len(a) >= 2 and (*a[:-2], a[-1], a[-2]) == b:
        return f"the last two axes are swapped: write `{a_text}.transpose()`"
    pairs = [(x, y) for x, y in zip(a, b, strict=False) if x != y]
    if len(a) == len(b) and pairs and all(isinstance(x - y, Polynomial) for x, y in pairs):
        equal = " && ".join(f"{x} == {y}" for x, y in pairs)
        return f'if they are equal in every call, say so first: `static_assert({equal}, "...")`'
    return "make the shapes agree, with `reshape`, `transpose`, `slice` or `broadcast`"
