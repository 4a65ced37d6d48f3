import pytest


@pytest.fixture(autouse=True)
def verified_passes(monkeypatch):
    """It makes a build half as long again, so the other tests go without."""
    monkeypatch.setenv("KINA_VERIFY_PASSES", "1")
