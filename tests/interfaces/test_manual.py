"""The Python of the README and the manual runs as it is written."""

import math
import re

import numpy as np
import pytest
from kit import ROOT


def kina_and_python(page):
    """The page's one Kina program, and all of its Python."""
    text = (ROOT / page).read_text("utf-8")
    (source,), scripts = (re.findall(rf"```{x}\n(.*?)```", text, re.S) for x in ("kina", "python"))
    return source, "".join(scripts)


def test_the_examples_run(tmp_path, monkeypatch):
    source, script = kina_and_python("docs/python.md")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.kina").write_text(source)
    exec(script, names := {})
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
    source, script = kina_and_python("docs/bind.md")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.kina").write_text(source)
    exec(script, names := {})
    assert (names["y"] == 64 * 64).all()


def test_the_readme_gets_to_both_results(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    source, script = kina_and_python("README.md")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "step.kina").write_text(source)
    exec(script, names := {})
    want = names["model"](names["images"][:5])
    torch.testing.assert_close(torch.as_tensor(names["logits"]), want)
    assert names["loss"] == pytest.approx(math.log(10))


def test_the_page_on_converting_trains_its_model(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    source, script = kina_and_python("docs/convert.md")
    monkeypatch.chdir(tmp_path)
    exec(script, names := {})
    (tmp_path / "step.kina").write_text(source)
    step, batch = names["kina"].compile("step.kina").step, (names["x"], np.arange(4))
    before, weights = step(names["weights"], *batch)
    assert step(weights, *batch)[0] < before
