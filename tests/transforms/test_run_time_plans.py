"""Run-time sizes cost no fusion and no copy: the plan has the steps that fixed sizes give."""

import pytest

from kina.compiler import pipeline
from kina.dialects import plan
from kina.frontend import Source, emit_module
from kina.symbolic import product, typical
from kina.targets.cpu.description import Processor
from kina.transforms.plan.memory.elide_copies import ElideCopiesPass
from kina.transforms.plan.rewriting import steps_in

HEADER = """import nn in
type Layers = {
  square: tensor<F32, [3, 4, 384, 384]>, norm: tensor<F32, [3, 4, 384]>,
  up: tensor<F32, [3, 384, 1536]>, down: tensor<F32, [3, 1536, 384]>,
} in
let _encode = fn<b, t>(p, x: tensor<F32, [b, t, 384]>) {
  let layer = fn(x, w) {
    let heads = fn(n) { x.matmul(w.square[n]).reshape([b, t, 12, 32]).transpose([0, 2, 1, 3]) } in
    let mixed = nn.attention(heads(0), heads(1), heads(2)).transpose([0, 2, 1, 3]) in
    let x = nn.layer_norm(x + mixed.reshape(shape(x)).matmul(w.square[3]), w.norm[0], w.norm[1]) in
    nn.layer_norm(x + nn.gelu(x.matmul(w.up)).matmul(w.down), w.norm[2], w.norm[3])
  } in
  mean(fold(layer, x, p), 1)
} in
"""
BODIES = {
    "encoder": "_encode(p, x)",
    "gradient": "handle (fn(p) { _encode(p, x) })(p) with reverseMode",
    "slices": "concat((tanh(x[:, 1:]) - x[:, :-1], exp(x[:, -1:])), 1)",
    "convolution": "nn.conv2d(x[none], p.square[0, :3, none], stride = 2, padding = 1)",
    "recurrence": """
      let step = fn(h, r) { let h = tanh(h.matmul(p.square[0, 0]) + r) in (h, h) } in
      scan(step, x[:, 0], x.transpose([1, 0, 2]))""",
}


def steps(source):
    module = emit_module(Source("test.kina", source, None)).module
    targets = pipeline._targets(Processor("", "", frozenset()), None, with_device=False)
    passes = [*pipeline._differentiation_passes(targets), *pipeline._restating_passes(targets)]
    passes += pipeline.plan_passes(targets)
    pipeline._run(module, passes[: [*map(type, passes)].index(ElideCopiesPass) + 1])
    (function,) = module.ops
    work = (op for op in steps_in(function) if isinstance(op, plan.AccessOp | plan.KernelOp))
    stages = ((op.name, *large_outputs(op)) for op in work)
    return [step for step in stages if step != ("plan.kernel",)]


def large_outputs(op):
    """For each loop over the activations. Work on their sums is split by how long those are."""
    nests = op.nests if isinstance(op, plan.KernelOp) else []
    return [len(nest.outputs) for nest in nests if typical(product(nest.shape)) > 64 * 384]


@pytest.mark.parametrize("name", BODIES)
def test_marked_sizes_give_the_steps_of_fixed_ones(name):
    function = f"(p: Layers, x: tensor<F32, [b, t, 384]>) {{ {BODIES[name]} }} in"
    marked = steps(f"{HEADER} let f = fn<?b, ?t>{function}")
    assert marked == steps(f"{HEADER} let (b, t) = (8, 160) in let f = fn{function}")
