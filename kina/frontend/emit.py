"""The typed tree to the `kina` dialect."""

import re
from collections import Counter
from collections.abc import Sequence

from xdsl.dialects import func
from xdsl.dialects.builtin import FileLineColLoc, ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from kina.dialects import kina as k
from kina.dialects.kina.module import attach_run_time_sizes, new_module, source_location
from kina.frontend import typed
from kina.frontend.source import Span
from kina.frontend.stack import recursive

# The printer tells equal hints apart by a suffix like these, so a hint must not end in one.
_NUMBERED = re.compile(r"(_[0-9]+)+$")

_UNPRINTABLE = re.compile(r"[^\w.]", re.ASCII)  # a record from Python may have any keys

_Values = dict[typed.Var, SSAValue]


def emit(exports: Sequence[typed.Export]) -> ModuleOp:
    """A module with a public function for each export, and a private one for each they reach."""
    return _ModuleWriter(exports).module()


class _ModuleWriter:
    def __init__(self, exports: Sequence[typed.Export]):
        self.functions: dict[typed.Function, func.FuncOp] = {}
        self.unfilled: list[typed.Function] = []
        self.locations: dict[Span, FileLineColLoc] = {}
        self.name_uses = Counter(export.name for export in exports)
        for export in exports:
            function = self.declare(export.function, export.name, None)
            export.signature.attach(function)
            if export.sizes:
                attach_run_time_sizes(function, export.sizes)

    def module(self) -> ModuleOp:
        while self.unfilled:
            function, values = self.unfilled.pop(), _Values()
            block = self.functions[function].body.block
            _define(function.parameters, block.args, values)
            results = self.fill(block, function.body, values)
            self.append(block, func.ReturnOp(*results), function.span)
        return new_module(list(self.functions.values()))

    def declare(self, function: typed.Function, symbol: str, visibility: str | None) -> func.FuncOp:
        inputs = [parameter.type.ir for parameter in function.parameters]
        outputs = [tensor.ir for tensor in function.result_type]
        op = self.functions[function] = func.FuncOp(
            symbol, (inputs, outputs), visibility=visibility
        )
        op.location = self.location(function.span)
        self.unfilled.append(function)
        return op

    def callee(self, function: typed.Function) -> func.FuncOp:
        if function not in self.functions:
            earlier = self.name_uses[function.name]
            self.name_uses[function.name] += 1
            # No source name has a point, so this symbol is nobody else's.
            self.declare(function, function.name + (f".{earlier}" if earlier else ""), "private")
        return self.functions[function]

    def location(self, span: Span) -> FileLineColLoc:
        if span not in self.locations:
            line, column = span.source.position(span.start)
            self.locations[span] = source_location(span.source.name, line, column)
        return self.locations[span]

    def append(self, block: Block, op: Operation, span: Span) -> None:
        op.location = self.location(span)
        block.add_op(op)

    def fill(self, block: Block, term: typed.Term, values: _Values) -> list[SSAValue]:
        """Append the ops of `term` to `block`, and give its results."""
        while not isinstance(term, typed.Result):
            op = self.operation(term.rhs, values)
            self.append(block, op, term.rhs.span)
            _define([term.name] if isinstance(term, typed.Let) else term.names, op.results, values)
            term = term.body
        return [values[var] for var in term.values]

    @recursive
    def region(self, parameters: typed.Vars, body: typed.Term, values: _Values, at: Span) -> Block:
        block = Block(arg_types=[parameter.type.ir for parameter in parameters])
        _define(parameters, block.args, values)
        self.append(block, k.YieldOp(*self.fill(block, body, values)), at)
        return block

    def operation(self, rhs: typed.Computation, values: _Values) -> Operation:
        operands = [values[var] for var in rhs.operands]
        match rhs:
            case typed.Primitive():
                return rhs.make(*operands, **rhs.parameters)
            case typed.Call():
                callee = self.callee(rhs.callee)
                return func.CallOp(callee.sym_name, operands, callee.function_type.outputs.data)
            case typed.Handle():
                count = len(rhs.callee.parameters)
                callee = self.callee(rhs.callee)
                return rhs.handler(callee, operands[:count], rhs.wrt, operands[count:])
            case typed.Structured():
                blocks = [self.region(*region, values, rhs.span) for region in rhs.regions]
                return rhs.op.of(operands, blocks, **rhs.parameters)
            case _:
                assert isinstance(rhs, typed.Components)
                return k.DestructureOp(operands)


def _define(names: typed.Vars, results: Sequence[SSAValue], values: _Values) -> None:
    for var, result in zip(names, results, strict=True):
        values[var] = result
        if var.name:
            result.name_hint = _NUMBERED.sub("", _UNPRINTABLE.sub("_", var.name[:80])) or None
