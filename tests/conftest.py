import os

import kit
import numpy as np
import pytest


@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    """Keeps the tests' builds out of the user's cache. Workers inherit the folder."""
    os.environ.setdefault("KINA_VERIFY_PASSES", "1")
    if "KINA_CACHE_DIR" not in os.environ and hasattr(config, "cache"):
        os.environ["KINA_CACHE_DIR"] = str(config.cache.mkdir("kina"))


@pytest.fixture(autouse=True)
def seeded():
    kit.normal.rng = np.random.default_rng(0)


@pytest.fixture
def checked_build(monkeypatch):
    monkeypatch.setenv("KINA_CHECKED", "1")
