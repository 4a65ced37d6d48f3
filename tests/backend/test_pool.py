"""The thread pool. The cases are in `c/pool_cases.c`."""

import os
from pathlib import Path

import pytest
from kit import command

from kina.backend.native import C_FILES, INCLUDES

CORES = min(256, len(os.sched_getaffinity(0)))


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    program = tmp_path_factory.mktemp("pool") / "pool_cases"
    sources = Path(__file__).parent / "c" / "pool_cases.c", C_FILES["pool.c"]
    flags = "-O2", "-frounding-math", "-pthread", "-Wl,--wrap=pthread_create"
    command("cc", *flags, *INCLUDES, *sources, "-lm", "-o", program)
    return program


@pytest.mark.parametrize(
    "case",
    [
        "each_task_once",
        "concurrent_callers",
        "too_few_threads",
        "no_threads",
        "lazy_start",
        "rounding",
        "stealing",
        "sleep_and_wake",
        "fork_during_a_job",
        "very_many_tasks",
    ],
)
def test_the_pool(cases, case):
    result = command(cases, case, check=False)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("text", "count"),
    [("1", 1), ("7", 7), ("9" * 30, 256), *((bad, CORES) for bad in ["", "0", "-3", "x", "7x"])],
)
def test_the_number_of_threads(cases, text, count):
    assert int(command(cases, "thread_count", env={"KINA_NUM_THREADS": text}).stdout) == count
