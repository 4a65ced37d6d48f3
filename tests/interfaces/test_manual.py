"""The examples of the manual's pages on Python and on science run as they are written."""

import re

import pytest
from kit import ROOT


def test_the_examples_run(tmp_path, monkeypatch):
    page = (ROOT / "docs/python.md").read_text("utf-8")
    (source,), scripts = (re.findall(rf"```{x}\n(.*?)```", page, re.S) for x in ("kina", "python"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.kina").write_text(source)
    names = {}
    for script in scripts:
        exec(script, names)
    assert names["weights"]["layers"].sum() == 48


def test_the_page_on_science_finds_the_pendulum(tmp_path, monkeypatch):
    page = (ROOT / "docs/science.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    for name, source in re.findall(r"Save this as `(.*?)`.*?```kina\n(.*?)```", page, re.S):
        (tmp_path / name).write_text(source)
    fit, plot = re.findall(r"```python\n(.*?)```", page, re.S)
    exec(fit, names := {})
    swing = names["pendulum"].swing(names["truth"])
    assert abs(names["found"] - names["truth"]).max() < 0.1
    assert (abs(names["mean"] - swing) < 4 * names["deviation"]).all()
    assert names["deviation"].mean() < 0.15
    pytest.importorskip("matplotlib")
    exec(plot, names)
    assert "Gaussian process" in (tmp_path / "science.svg").read_text("utf-8")


def test_the_page_on_binding_keeps_its_own_copy(tmp_path, monkeypatch):
    page = (ROOT / "docs/bind.md").read_text("utf-8")
    (source,), (script,) = (
        re.findall(rf"```{x}\n(.*?)```", page, re.S) for x in ("kina", "python")
    )
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.kina").write_text(source)
    exec(script, names := {})
    assert (names["y"] == 64 * 64).all()
