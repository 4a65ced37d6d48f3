"""Blockings of attention, sorts and running sums fit their scratch, and cover the result once."""

from pathlib import Path

import pytest
from kit import command

from kina.backend.native import INCLUDES
from kina.backend.toolchain import find_toolchain
from kina.targets.cpu import processors
from kina.targets.cpu.objects import machine_of

CASES = 500_000
SOURCE = Path(__file__).parent / "c" / "attention_blocking.c"


@pytest.mark.parametrize("cpu", processors.CPUS[1:])
def test_blocking(cpu, tmp_path):
    toolchain = find_toolchain()
    machine = machine_of(processors.find_processor(cpu, toolchain), toolchain)
    (tmp_path / "tables.h").write_text(machine.tables)
    defines = (f"-D{name}={value}" for name, value in machine.defines.items())
    command("cc", "-O1", "-I.", *INCLUDES, *defines, SOURCE, "-lm", "-o", "check", cwd=tmp_path)
    command(tmp_path / "check", CASES)
