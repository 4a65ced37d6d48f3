"""The op that shows a value as the program runs."""

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Operation, SSAValue
from xdsl.irdl import IRDLOperation, irdl_op_definition, operand_def, prop_def

from kina.dialects.kina.base import require
from kina.dialects.kina.types import Placement, Shape, Tensor


@irdl_op_definition
class PrintOp(IRDLOperation):
    """Writes `label` and a short view of the host tensor `x` to standard error, as one line.

    Where the label spells the shape of `x`, as in `[n, 4]`, it shows the sizes of the call.

    It runs once each time that the program reaches it, in order. So no pass may drop, merge, move
    or repeat it, or let an index check that comes after it fail first.
    """

    name = "kina.print"
    x = operand_def()
    label = prop_def(StringAttr)
    assembly_format = "$label `,` $x attr-dict `:` type($x)"

    def __init__(self, x: SSAValue, label: str):
        super().__init__(operands=[x], properties={"label": StringAttr(label)})

    def verify_(self) -> None:
        require(Tensor.of(self.x).placement is Placement.HOST, "prints only a host tensor")


def around_shape(label: str, shape: Shape) -> tuple[str, str] | None:
    """The text before and after the last place where `label` spells `shape`, if it does."""
    before, found, after = label.rpartition(str(list(shape)))
    return (before, after) if found else None


def prints(op: Operation) -> bool:
    """Whether `op` is or holds a `kina.print`."""
    return any(isinstance(inner, PrintOp) for inner in op.walk())
