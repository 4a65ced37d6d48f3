"""The replay that `hardware.py` makes on a real GPU passes on the stand-in, and can fail."""

import signal

import numpy as np
import pytest
from kit import normal

import kina
from gpu import recording, settings
from gpu.driver import stand_in
from gpu.emulator import checked_call
from gpu.hardware import check_apart
from gpu.replay import replay
from gpu.small_library import program


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    """A library with three calls: a plain one, one in place, and one that fails."""
    axpy, x, y = program().library.axpy, *normal(2, 2, 3, dtype="f")
    monkeypatch.setenv(settings.RECORDING_VARIABLE, str(tmp_path))
    program().call("axpy", 2, x, y)
    checked_call(axpy, program().binary, (2, x, y), y)
    with pytest.raises(kina.RunError):
        program().call("every_call", x, x, 2)
    (library,) = tmp_path.glob("*.so")
    return library


def test_recorded_calls_agree(recorded):
    assert [call.overwritten for call in recording.calls_of(recorded)] == [{}, {0: 2}, {}]
    assert replay(recorded) == {"agree": 3}


def test_a_graph_that_does_nothing_is_noticed(recorded, capsys):
    with stand_in().having("runs_graphs", 0):
        assert replay(recorded) == {"differ": 3}
    assert capsys.readouterr().out.count("as a new graph, it gave other bits") == 2


def test_it_goes_on_after_a_wrong_result(recorded, capsys):
    x = normal(2, 3, dtype="f")
    recording.prepare(program().binary, "pair", [x])((x + 1, np.nextafter(x + 2, 9)))
    program().call("pair", -x)
    assert replay(recorded) == {"agree": 4, "differ": 1}
    assert "test_it_goes_on_after_a_wrong_result: pair" in capsys.readouterr().out


def test_a_library_that_hangs_counts_as_a_difference(recorded, monkeypatch, capsys):
    monkeypatch.setattr("gpu.hardware.SECONDS_FOR_A_LIBRARY", 0.01)
    monkeypatch.setattr(kina, "load", lambda _: signal.pause())
    assert check_apart(recorded) == {"differ": 1}
    assert "crashed or hung" in capsys.readouterr().out
