"""Clears the settings that would hold a peer back. A benchmark imports it before any peer."""

import os

# Some machines set these, which keep OpenBLAS to older instructions than the processor has.
for name in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE":
    os.environ.pop(name, None)
