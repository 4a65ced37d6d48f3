"""The op table through the stand-in, held to the references and tolerances that the host meets."""

from functools import cache

import pytest
from kit import signature
from ops import test_table as host
from ops.oracles import assert_near
from ops.table import OPS

from gpu import recording
from gpu.assembler import assemble, compile_tiles, covering
from gpu.emulator import Program

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, at the edge values

SMOOTH = [name for name, dtype in host.SMOOTH if dtype == "F32"]


@cache
def built(tiles):
    """Derivatives are made of the same ops, so they are taken in F32 and in reverse alone."""
    lines = []
    for name, dtype in host.CASES:
        parameters = signature(host.arguments(name, dtype))
        body = f"let T = {dtype} in {OPS[name].source}"
        lines.append(f"let value_{name}_{dtype} = fn({parameters}) {{ {body} }} in")
    for name in SMOOTH:
        f = host.Smooth(name, "F32")
        xs = ", ".join(f.names)
        lines.append(
            f"let grad_{name} = fn({signature(f.given | {'ct': f.cotangent})}) {{ let T = F32 in "
            f"let f = fn({xs}) {{ {f.op.source} }} in handle f({xs}) with reverseMode(ct) }} in"
        )
    source = "\n".join(lines).replace(", @host>", ">")
    return Program(source.replace(".to(@host)", ".to(@host).to(@device)"), tiles=tiles)


@pytest.fixture(params=[False, True], ids=["simt", "tiles"])
def program(request):
    return built(request.param)


@pytest.mark.parametrize("name, dtype", host.CASES)
def test_value(program, monkeypatch, name, dtype):
    def call(export, *leaves):
        return recording.leaves(program.call(f"{export}_{dtype}", *leaves))

    monkeypatch.setattr(host, "program", lambda *_: call)
    host.test_value(None, name, dtype)


@pytest.mark.parametrize("name", SMOOTH)
def test_gradients(program, name):
    f = host.Smooth(name, "F32")
    _, *gradients = program.call(f"grad_{name}", *f.given.values(), f.cotangent)
    first, _ = host.differences(name)
    for got, want in zip(gradients, first[:-1], strict=True):
        assert_near(got, want, host.TOLERANCE["F32"])


def test_every_kernel_assembles(tmp_path):
    assert len(assemble(built(False).ptx, "sm_80", tmp_path, level=0)) > len(OPS)


def test_triton_compiles_every_op_in_every_type(tmp_path):
    kernels = covering(built(True).tiles)
    assert len(kernels) > 10 and all(c.cubin for c in compile_tiles(kernels, "sm_80", tmp_path))
