"""The examples of the manual's page on Python run as they are written."""

import re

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
