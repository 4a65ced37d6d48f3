"""What `hardware.py` and `scripts/check_ptx.py` tell the tests, through the environment."""

import os
from pathlib import Path

RECORDING_VARIABLE = "KINA_TEST_RECORDING"
ARCHITECTURE_VARIABLE = "KINA_TEST_GPU_ARCH"
PROGRAMS_VARIABLE = "KINA_TEST_GPU_PROGRAMS"

PORTABLE_CPU = "x86-64-v3" if os.uname().machine == "x86_64" else "native"
CPU = PORTABLE_CPU if RECORDING_VARIABLE in os.environ else "native"
"""A library that is recorded will run on another machine."""
GPU_ARCH = os.environ.get(ARCHITECTURE_VARIABLE, "sm_80")
"""That of tile kernels, where a test names none."""
PROGRAMS = int(os.environ.get(PROGRAMS_VARIABLE, 16))
"""How many random ones."""


def recording_folder():
    return Path(folder) if (folder := os.environ.get(RECORDING_VARIABLE)) else None
