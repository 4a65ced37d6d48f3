"""Every blocking of a product fits its scratch, and covers the result once. Nothing is multiplied,
so the blocking for any processor can be checked on this one.
"""

import os

import pytest
from kit import command

from kina.backend.native import INCLUDES
from kina.backend.toolchain import find_toolchain
from kina.targets.cpu import gemm, processors
from kina.targets.cpu.gemm import chunks
from kina.targets.cpu.objects import machine_of

pytestmark = pytest.mark.skipif(os.uname().machine != "x86_64", reason="includes x86-64 headers")

CASES = 150_000
KINDS = ["f32", "f64", "i32", "bf16", "i16", gemm.BYTES]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("cpu", processors.CPUS[1:])
def test_blocking(cpu, kind, tmp_path):
    toolchain = find_toolchain()
    processor = processors.find_processor(cpu, toolchain)
    machine = machine_of(processor, toolchain)
    (tmp_path / "tables.h").write_text(machine.tables)
    itemsize = 8 if kind == "f64" else 4
    defines = machine.defines | {
        "LONG_PITCH": chunks.pitch(itemsize, is_strip=False),
        "STRIP_PITCH": chunks.pitch(itemsize, is_strip=True),
    }
    own = [each for each in gemm.c_objects(processor, [kind]) if each.name.endswith(kind)]
    flags = [*own[0].flags, *(f"-D{name}={value}" for name, value in defines.items())]
    source = "byte_blocking.c" if kind == gemm.BYTES else "gemm_blocking.c"
    source = os.path.join(os.path.dirname(__file__), "c", source)
    command("cc", "-O1", "-w", "-I.", *INCLUDES, *flags, source, "-lm", "-o", "check", cwd=tmp_path)
    command(tmp_path / "check", CASES)
