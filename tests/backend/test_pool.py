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
    flags = "-O2", "-DKINA_X86_LEVEL=1", "-frounding-math", "-pthread", "-Wl,--wrap=pthread_create"
    groups = '-DKINA_CGROUP_LIST="groups"', '-DKINA_CGROUP_ROOT="cgroup"'
    command("cc", *flags, *groups, *INCLUDES, *sources, "-lm", "-ldl", "-o", program)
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


UNSET = {"KINA_NUM_THREADS": ""}
V1_QUOTA = {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("groups", "files", "quota"),
    [
        ("0::/", {"cpu.max": "100000 100000"}, 1),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, CORES),
        ("0::/a/b", {"a/cpu.max": "20000 100000", "a/b/cpu.max": "max 100000"}, 1),
        ("0::/a/b", {"c/cpu.max": "20000 100000"}, CORES),
        ("5:cpuset:/\n4:cpu,cpuacct:/docker/1f\n0::/", V1_QUOTA, 1),
        ("4:cpu:/", {**V1_QUOTA, "cpu/cpu.cfs_quota_us": "-1"}, CORES),
        ("5:cpuset:/\nnonsense", V1_QUOTA, CORES),
    ],
)
def test_the_threads_keep_within_a_quota(cases, tmp_path, groups, files, quota):
    (tmp_path / "groups").write_text(groups + "\n")
    for name, text in files.items():
        (path := tmp_path / "cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert int(command(cases, "thread_count", cwd=tmp_path, env=UNSET).stdout) == min(quota, CORES)


@pytest.mark.parametrize("case", ["pinned_caller", "after_openmp"])
def test_a_pinned_caller_loses_no_cores(cases, case):
    counts = command(cases, case, env={**UNSET, "OMP_PROC_BIND": "true"}).stdout.split()
    assert counts == [str(CORES), str(len(os.sched_getaffinity(0)))]


def test_a_process_that_was_started_on_one_core_keeps_to_it(cases):
    core = min(os.sched_getaffinity(0))
    env = {**UNSET, "OMP_PROC_BIND": "true"}
    assert command("taskset", "-c", core, cases, "after_openmp", env=env).stdout == "1 1\n"
