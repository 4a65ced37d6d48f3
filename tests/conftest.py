import gc
import os
from pathlib import Path

import kit
import numpy as np
import pytest

from kina.compiler import cached
from kina.targets.cpu.description import Processor


def pytest_addoption(parser):
    parser.addoption("--list-skipped", type=Path, help="a file for `pytest @FILE` to run later")


def pytest_terminal_summary(terminalreporter, config):
    if path := config.getoption("list_skipped"):
        tests = {report.nodeid for report in terminalreporter.stats.get("skipped", [])}
        path.write_text("".join(f"{test}\n" for test in sorted(tests)), "utf-8")


@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    """Keeps the tests' builds out of the user's cache. Workers inherit the folder."""
    if "KINA_CACHE_DIR" not in os.environ and hasattr(config, "cache"):
        os.environ["KINA_CACHE_DIR"] = str(config.cache.mkdir("kina"))


def pytest_collection_finish():
    gc.freeze()  # Each build leaves garbage, and a search for it need not cover the tests too.


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(autouse=True)
def seeded():
    kit.normal.rng = np.random.default_rng(0)


@pytest.fixture
def checked_build(monkeypatch):
    monkeypatch.setenv("KINA_CHECKED", "1")


@pytest.fixture
def fresh_builds(monkeypatch):
    """For a test that watches or alters the compiler, which a cached library would skip."""
    monkeypatch.setattr(
        cached, "_remembered", lambda request, _, make: cached._compiled(request, make)
    )


@pytest.fixture
def tiles_of_avx512(monkeypatch):
    """On any processor, since the compilers split the vectors that it has no registers for."""
    monkeypatch.setattr(Processor, "vector_bytes", 64)
    monkeypatch.setattr(Processor, "vector_registers", 32)
