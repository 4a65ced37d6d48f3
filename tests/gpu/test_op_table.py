"""The op table through the stand-in, held to the references and tolerances that the host meets."""

from functools import cache

import numpy as np
import pytest
from kit import signature
from ops import test_table as host
from ops.oracles import assert_near
from ops.table import OPS
from sampling import all_or_sample

from gpu import recording
from gpu.assembler import assemble
from gpu.emulator import Program

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, at the edge values


def one_dtype_of_each_op(turn):
    by_op = filter(None, ([case for case in host.CASES if case[0] == name] for name in OPS))
    return [cases[number % len(cases)] for number, cases in enumerate(by_op, turn)]


_SMOOTH = [name for name, dtype in host.SMOOTH if dtype == "F32"]
VALUES = {tiles: all_or_sample(host.CASES, one_dtype_of_each_op(tiles)) for tiles in (False, True)}
SMOOTH = {tiles: all_or_sample(_SMOOTH, _SMOOTH[tiles::3]) for tiles in (False, True)}
"""Both are by whether the tile generator is used."""


def by_generator(cases):
    return [
        pytest.param(tiles, case, id="-".join([label, *np.atleast_1d(case)]))
        for tiles, label in ((True, "tiles"), (False, "simt"))
        for case in cases[tiles]
    ]


@cache
def built(tiles):
    """Derivatives are made of the same ops, so they are taken in F32 and in reverse alone."""
    lines = []
    for name, dtype in VALUES[tiles]:
        parameters = signature(host.arguments(name, dtype))
        body = f"let T = {dtype} in {OPS[name].source}"
        lines.append(f"let value_{name}_{dtype} = fn({parameters}) {{ {body} }} in")
    for name in SMOOTH[tiles]:
        f = host.Smooth(name, "F32")
        xs = ", ".join(f.names)
        lines.append(
            f"let grad_{name} = fn({signature(f.given | {'ct': f.cotangent})}) {{ let T = F32 in "
            f"let f = fn({xs}) {{ {f.op.source} }} in handle f({xs}) with reverseMode(ct) }} in"
        )
    source = "\n".join(lines).replace(", @host>", ">")
    return Program(source.replace(".to(@host)", ".to(@host).to(@device)"), tiles=tiles)


@pytest.mark.parametrize("tiles, case", by_generator(VALUES))
def test_value(monkeypatch, tiles, case):
    program, (name, dtype) = built(tiles), case

    def call(export, *leaves):
        return recording.leaves(program.call(f"{export}_{dtype}", *leaves))

    monkeypatch.setattr(host, "program", lambda *_: call)
    host.test_value(None, name, dtype)


@pytest.mark.parametrize("tiles, name", by_generator(SMOOTH))
def test_gradients(tiles, name):
    f = host.Smooth(name, "F32")
    _, *gradients = built(tiles).call(f"grad_{name}", *f.given.values(), f.cotangent)
    first, _ = host.differences(name)
    for got, want in zip(gradients, first[:-1], strict=True):
        assert_near(got, want, host.TOLERANCE["F32"])


def test_every_simt_kernel_assembles(tmp_path):
    assert len(assemble(built(False).ptx, "sm_80", tmp_path, level=0)) > len(OPS)
