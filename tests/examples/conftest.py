import sys
from pathlib import Path

import pytest
from kit import ROOT

sys.path += [str(Path(__file__).parent), str(ROOT / "examples")]

from story_kit import RECIPE, TEXT, script

from common import command


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "story.txt"
    path.write_text(TEXT, "utf-8")
    return path


@pytest.fixture(scope="session")
def trained(text, tmp_path_factory):
    """The folder and the output of a run that was never stopped."""
    folder = tmp_path_factory.mktemp("trained")
    return folder, script("train.py", "--text", text, "--out", folder, *RECIPE)


@pytest.fixture
def call(monkeypatch, capsys):
    """Runs a command's `main` in this process, and gives its status, output and errors."""

    def call(main, *words):
        monkeypatch.setattr(sys, "argv", ["command", *map(str, words)])
        return command.run(main), *capsys.readouterr()

    return call
