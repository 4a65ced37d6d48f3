"""The comparison that `hardware.py` times on a real GPU agrees with PyTorch on the stand-in."""

import runpy

import pytest
from kit import ROOT

from gpu.emulator import Program

SIZE = {"vocab": 17, "context": 16, "width": 32, "heads": 2, "layers": 1, "batch": 1}


def test_mixed_precision_agrees_with_pytorch(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.syspath_prepend(ROOT / "benchmarks/steps")
    compare = runpy.run_path(ROOT / "benchmarks/gpu.py")["compare"]
    monkeypatch.setitem(compare.__globals__, "SECONDS", 0)
    source = (ROOT / "benchmarks/steps/gpt.kina").read_text()
    library = tmp_path / "gpt.so"
    library.write_bytes(Program(source, dict(SIZE, bits=16), ("train_step",), tiles=False).binary)
    assert compare("tiny", 16, library, SIZE, device="cpu")
