"""`linalg` and `fft` through the stand-in."""

import numpy as np
from kit import close, normal

from gpu import recording
from gpu.emulator import Program

SOURCE = """import fft in import linalg in
let f = fn(a: tensor<F64, [2, 3, 3]>) {
  let (w, _) = linalg.eigh(a[0, :2, :2]) in
  (linalg.solve(a, a.transpose()), w, fft.rfft(a).re)
} in"""


def test_on_the_device():
    a = normal(2, 3, 3)
    w = np.linalg.eigvalsh((a + a.mT)[0, :2, :2] / 2)
    got = recording.leaves(Program(SOURCE).call("f", a))
    close(tuple(got), (np.linalg.solve(a, a.mT), w, np.fft.rfft(a).real))
