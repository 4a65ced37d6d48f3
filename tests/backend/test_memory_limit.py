"""How much memory a call with run-time sizes may ask for."""

from pathlib import Path

import pytest
from kit import command

from kina.backend.native import C_FILES, INCLUDES


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    program = tmp_path_factory.mktemp("memory") / "cases"
    sources = Path(__file__).parent / "c" / "memory_limit_cases.c", C_FILES["memory_limit.c"]
    groups = '-DKINA_CGROUP_LIST="groups"', '-DKINA_CGROUP_ROOT="cgroup"'
    command("cc", *groups, *INCLUDES, *sources, "-o", program)
    return program


@pytest.mark.parametrize(
    ("groups", "file", "limit", "fits"),
    [
        ("0::/a/b", "a/memory.max", 32 << 20, "001"),
        ("0::/a/b", "a/memory.max", 65 << 20, "111"),
        ("0::/a/b", "a/b/memory.max", "max", "111"),
        ("0::/a/b", "c/memory.max", 32 << 20, "111"),
        ("4:memory:/a", "memory/memory.limit_in_bytes", 32 << 20, "001"),
    ],
)
def test_the_limit_of_a_control_group_counts(cases, tmp_path, groups, file, limit, fits):
    (tmp_path / "groups").write_text(f"{groups}\n")
    (path := tmp_path / "cgroup" / file).parent.mkdir(parents=True)
    path.write_text(f"{limit}\n")
    assert command(cases, cwd=tmp_path).stdout == fits
