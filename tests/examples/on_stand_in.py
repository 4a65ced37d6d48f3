"""Runs a script with the stand-in driver as its GPU. Usage: on_stand_in.py SCRIPT [ARGUMENT...]"""

import os
import runpy
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from gpu.emulator import emulating

from kina.targets.cuda.description import wants_tiles

# A library for the stand-in refers to files of the process that built it, so none is kept.
with tempfile.TemporaryDirectory() as os.environ["KINA_CACHE_DIR"], emulating(wants_tiles("sm_80")):
    sys.argv = sys.argv[1:]
    runpy.run_path(sys.argv[0], run_name="__main__")
