"""Integers that go negative or wrap, where Triton would assume that they do not."""

from functools import cache

import numpy as np
import pytest
from kit import same
from sampling import long_case

import kina
from gpu import settings
from gpu.emulator import Program
from kina.targets.cuda.tile import product_tiles
from kina.targets.cuda.tile.builder import TileBuilder

CASES = {
    "quotient": "x + (iota(I32, [1024], 0) - 512) / 16",
    "wide_quotient": "x + ((i.cast(I64) - 512) / 64).cast(I32)",
    "quotient_after_wrapping": "x + (i + 2147483136) / 16",
    "quotient_of_a_byte": "x + (i.cast(I8) / 16).cast(I32)",
    "sign_of_a_remainder": "where((i - 512) % 16 < 0, x, -x)",
    "remainder_as_an_index": "x.gather((i - 512) % 16 + 16)",
    "order_of_bytes": "where(i.cast(I8) < 0, x, -x)",
    "order_of_widened_bytes": "where(i.cast(U8).cast(I32) >= 512, x, -x)",
    "byte_as_an_index": "x.gather((i + 2).cast(U8).cast(I32))",
    "descending": "where((1024 - i) / 16 + i < 512, x, -x)",
    "doubled": "where(i + i + i < 512, x, -x)",
}
SOURCE = "\n".join(
    f"let {name} = fn(x: tensor<I32, [1024]>) {{ let i = iota(I32, [1024], 0) in {body} }} in"
    for name, body in CASES.items()
)
X = np.arange(1, 1025, dtype=np.int32) * 1000

device, host = cache(lambda: Program(SOURCE)), cache(lambda: kina.compile_source(SOURCE))


@pytest.mark.parametrize("name", CASES)
def test_arithmetic_on_positions_matches_the_host(name):
    same(device().call(name, X), host()[name](X))


@long_case
def test_arithmetic_on_positions_in_the_scores_of_attention():
    source = """import nn in
    type Rows = tensor<F32, [128, 16]> in
    let f = fn(q: Rows, k: Rows, v: Rows) {
      let bucket = (iota(I32, [128, 128], 1) - iota(I32, [128, 128], 0) * 16) / 16 in
      nn.softmax(matmul(q, k.transpose()) + bucket.cast(F32)).matmul(v)
    } in"""
    program, zeros = Program(source), np.zeros((128, 16), np.float32)
    assert len(program.tiles) == 1
    given = zeros, zeros, np.eye(128, 16, -48, np.float32)
    same(program.call("f", *given), kina.compile_source(source).f(*given), 1e-4)


def test_triton_goes_wrong_if_it_sees_the_positions(monkeypatch):
    """Once no supported release of Triton fails here, they need not be hidden."""
    monkeypatch.setattr(TileBuilder, "opaque", lambda _, x: x)
    monkeypatch.delenv(settings.RECORDING_VARIABLE, raising=False)
    got = Program(SOURCE, exports=("quotient",)).call("quotient", X)
    assert (got != host().quotient(X)).any()


@long_case
def test_a_long_product_of_bytes_wraps(monkeypatch):
    """Each part of a far longer product is like this one, which is not cut."""
    monkeypatch.setattr(product_tiles, "_MOST_PARTS", 1)
    length = 2**17 + 512
    source = f"""let f = fn(a: tensor<I8, [16, {length}]>, b: tensor<I8, [16, {length}]>) {{
      matmul(a.cast(I32), b.cast(I32).transpose())
    }} in"""
    program, a = Program(source), np.full((16, length), -128, np.int8)
    assert any("mma" in code.ptx for code in program.tiles.values())
    same(program.call("f", a, a), np.full((16, 16), 128 * 128 * length).astype(np.int32))
