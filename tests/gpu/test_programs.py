"""Whole programs through the stand-in: the SGD examples, mixed ones and StoryLM."""

import numpy as np
import pytest
from kit import ROOT, f32, normal, same
from sampling import long_case

import kina
from gpu.assembler import assemble
from gpu.driver import stand_in
from gpu.emulator import Program, checked_call, same_bits
from gpu.test_kernels import both_generators
from kina.runtime.arrays import numpy_dtype

STORYLM = ROOT / "examples/storylm/model.kina"
TINY = {"vocab": 11, "context": 8, "window": 8, "width": 16, "heads": 2, "layers": 2, "batch": 3}


def example(name):
    source = (ROOT / "examples" / name).read_text()
    return Program(source.replace("@host", "@device"), tiles=False)


def test_sgd_step():
    program, w, g, lr = (
        example("sgd_step.kina"),
        normal(4, 8, dtype="f"),
        normal(4, 8, dtype="f"),
        f32([[0.1]]),
    )
    same(program.call("step", w, g, lr), w - lr * g)
    same(program.call("main", w, g, lr), w - lr * g)
    # Without a rounding mode, the assembler would be free to fuse the two.
    assert "mul.rn.f32" in program.ptx and "sub.rn.f32" in program.ptx and "fma" not in program.ptx


def test_ad_sgd_step():
    w, lr = normal(4, 8, dtype="f"), f32([[0.1]])
    same(example("ad_sgd_step.kina").call("main", w, lr), w + lr)


MIXED = """
type On<at> = tensor<F32, [5, 7], at> in
let chain = fn(x: On<@host>, y: On<@device>) {
  let z = (exp(x).transpose().to(@device) * y.transpose()).transpose() in
  (concat((z.to(@host), x), 1), z, max(z.slice(1, 2, 3).to(@host), 0))
} in
let derivative = fn(x: On<@host>, y: On<@device>) {
  let f = fn(x, y) { (x.to(@device) * y).to(@host) * x } in
  handle f(x, y) with reverseMode
} in
let loop = fn(x: On<@host>, y: On<@device>) {
  scan(fn(c, (a, b)) { ((c + a.to(@device) * b), c.to(@host)) }, zeros(F32, [7], @device), (x, y))
} in
let inside = fn(x: On<@host>) { (x.to(@device).cast(I32) > 0).to(@host) } in
"""


@both_generators
def test_a_program_mixes_placements(tiles):
    program, host = (
        Program(MIXED, tiles=tiles),
        kina.compile_source(MIXED.replace("@device", "@host")),
    )
    x, y = normal(5, 7, dtype="f"), normal(5, 7, dtype="f")
    for name in "chain", "derivative", "loop":
        same_bits(program.call(name, x, y), host[name](x, y))
    same(program.library.inside(x), host.inside(x))
    before = stand_in()["launches"]
    on_host, on_device, _ = program.library.chain(x, kina.to_device(y))
    assert (type(on_host), type(on_device)) == (np.ndarray, kina.DeviceArray)
    assert "kina_exp" not in program.ptx and stand_in()["launches"] > before


def filled(types, fill):
    if isinstance(types, dict):
        return {name: filled(type, fill) for name, type in types.items()}
    return np.array(fill(types.shape), numpy_dtype(types.dtype))


@long_case
@pytest.mark.parametrize("tiles", [False, True], ids=["simt", "tiles"])
def test_three_training_steps_of_storylm_match_the_host(tmp_path, tiles):
    exports = ("train_step",)
    program = Program(STORYLM, TINY, exports, tiles)
    host = kina.compile(STORYLM, defines=TINY, exports=exports)
    types, rng = host.train_step.parameters, np.random.default_rng(0)
    params = filled(types["p"], lambda shape: 0.3 * normal(*shape))
    schedule = {"peak": 1e-2, "warmup": 1, "steps": 10}
    got = want = params, filled(types["state"], np.zeros)
    for _ in range(3):
        tokens, targets = rng.integers(
            0, TINY["vocab"], (2, TINY["batch"], TINY["window"]), np.int32
        )
        arguments = (*got[:2], tokens, targets, schedule)
        got = checked_call(
            program.library.train_step, program.binary, arguments, (*got[:2], f32(0))
        )
        want = host.train_step(*want[:2], tokens, targets, schedule)
        same(got[2], want[2], 1e-5)
        same(got[1], want[1], 1e-3, 1e-7)
    # AdamW magnifies the rounding of a gradient that should be 0, as that of the keys' bias is.
    for tree in got, want:
        tree[0]["blocks"]["qkv"]["b"][:, TINY["width"] : 2 * TINY["width"]] = 0
    same(got[0], want[0], 0, 2e-5)
    assert abs(got[0]["tokens"] - params["tokens"]).max() > 1e-2
    assert not any(assemble(program.ptx, "sm_90", tmp_path).values())
