"""MLIR's syntax for pass pipelines, which xDSL's parser lacks: nesting, and passes as flags."""

import re
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass, PassPipeline
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.utils.exceptions import ArgSpecParseError

from kina.errors import KinaError

_PASS = r'(?:\{(?:"(?:\\.|[^"])*"|[^"}])*\}|\[[^]]*\]|[^\s,()])+'
_TOKEN = re.compile(rf"(?P<anchor>[\w.]*)\s*\(|\)|{_PASS}")
_NESTINGS = (["builtin.module"], ["func.func"], ["builtin.module", "func.func"])


class Step(NamedTuple):
    module_pass: ModulePass
    is_on_functions: bool

    def apply(self, context: Context, module: ModuleOp) -> None:
        if not self.is_on_functions:
            self.module_pass.apply(context, module)
            return
        for op in list(module.ops):
            alone = ModuleOp([module.body.block.detach_op(op)])
            if isinstance(op, FuncOp):
                self.module_pass.apply(context, alone)
            Rewriter.inline_block(alone.body.block, InsertPoint.at_end(module.body.block))


def parse_pipeline(text: str, passes: dict[str, Callable[[], type[ModulePass]]]) -> list[Step]:
    steps: list[Step] = []
    anchors: list[str] = []
    try:
        for token in _TOKEN.finditer(text):
            if token["anchor"] is not None:
                anchors.append(token["anchor"])
                if anchors not in _NESTINGS:
                    raise ValueError("passes nest only as in `builtin.module(a,func.func(b))`")
            elif token[0] == ")" and anchors:
                anchors.pop()
            else:
                (module_pass,) = PassPipeline.parse_spec(passes, token[0]).passes
                steps.append(Step(module_pass, "func.func" in anchors))
        if anchors:
            raise ValueError(f"`{anchors[-1]}(` is not closed")
    except (ArgSpecParseError, ValueError) as error:
        raise KinaError(f"bad pass pipeline: {error}\n`kina-opt --help` lists the passes") from None
    return steps


def with_flags_as_pipelines(arguments: Sequence[str], passes: Container[str]) -> list[str]:
    """Turns each `--NAME` or `--NAME=OPTIONS` into a `--pass-pipeline` of that pass."""

    def rewritten(argument: str) -> str:
        name, _, options = argument.removeprefix("--").partition("=")
        is_pass = argument.startswith("--") and name in passes
        return f"--pass-pipeline={name}{{{options}}}" if is_pass else argument

    return [rewritten(argument) for argument in arguments]
