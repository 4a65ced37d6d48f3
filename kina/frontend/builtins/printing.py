"""`print`."""

from collections.abc import Iterator

from kina.dialects import kina as k
from kina.frontend import typed
from kina.frontend.builtins.compose import moved
from kina.frontend.builtins.site import Site
from kina.frontend.elaborate import values as v
from kina.frontend.elaborate.describe import require_run_time, wrong_kind
from kina.frontend.elaborate.values import Arg, Value
from kina.frontend.typed import Var


def print_(site: Site, label: Arg, x: Arg) -> Value:
    if not isinstance(label.value, str):
        raise wrong_kind(label, "a string", 'the label comes first: `print("loss", x)`')
    require_run_time(x, "what `print` shows")
    for path, var in _named_leaves(x.value, label.value):
        dtype, shape, placement = var.type
        shown = moved(site, var, k.Placement.HOST)
        where = "" if shown is var else f", {placement.value}"
        text = f"{path}: tensor<{dtype.name}, {list(shape)}{where}>"
        site.ctx.bind(
            typed.Primitive(site.span, [shown], k.PrintOp, {"label": _one_line(text)}), []
        )
    return x.value


def _named_leaves(tree: Value, path: str) -> Iterator[tuple[str, Var]]:
    if isinstance(tree, Var):
        yield path, tree
    elif isinstance(tree, v.Group):
        keys = tree.fields if isinstance(tree, v.Record) else range(len(tree.items))
        for key, item in zip(keys, tree.items, strict=True):
            yield from _named_leaves(item, f"{path}.{key}")


def _one_line(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


BUILTINS = {"print": print_}
