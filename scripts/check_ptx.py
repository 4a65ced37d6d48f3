"""Runs every case of `tests/gpu` on the stand-in and its PTX emulator, where CI runs a sample.

It installs each release of Triton in a folder of its own, so it needs `uv`. Run it as
`scripts/run python scripts/check_ptx.py`. Other arguments go to pytest, as `-k "not simt"` does.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from gpu import hardware, settings  # noqa: E402
from sampling import EVERYTHING_VARIABLE  # noqa: E402

from kina.targets.cuda.description import TRITON_RELEASES  # noqa: E402


def install_triton(release, folder):
    install = "uv", "pip", "install", "--quiet", "--no-deps", "--python", sys.executable
    if subprocess.run([*install, "--target", folder, f"triton=={release}.*"]).returncode:
        sys.exit(f"error: could not install Triton {release}")


def passes(tests, triton_folder, gpu_arch, programs):
    variables = {
        "PYTHONPATH": os.pathsep.join([triton_folder, str(ROOT)]),
        settings.ARCHITECTURE_VARIABLE: gpu_arch,
        EVERYTHING_VARIABLE: "1",
        settings.PROGRAMS_VARIABLE: str(programs),
    }
    return not hardware.python("-m", "pytest", "-q", *tests, env=os.environ | variables).returncode


def main():
    releases = [f"{major}.{minor}" for major, minor in TRITON_RELEASES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--triton", action="append", help=f"a release; by default {releases}")
    parser.add_argument("--gpu-arch", action="append", help="by default sm_80 and sm_90a")
    parser.add_argument("--programs", type=int, default=500, help="how many random ones")
    options, for_pytest = parser.parse_known_args()
    tests, has_failed = [*hardware.files_of_cases(), *for_pytest], False
    for release in options.triton or releases:
        with tempfile.TemporaryDirectory(prefix="kina-triton-") as folder:
            install_triton(release, folder)
            for gpu_arch in options.gpu_arch or ["sm_80", "sm_90a"]:
                start = time.monotonic()
                has_passed = passes(tests, folder, gpu_arch, options.programs)
                verdict = (
                    f"{'passed' if has_passed else 'FAILED'} in {time.monotonic() - start:.0f} s"
                )
                print(f"Triton {release}, {gpu_arch}: {verdict}", flush=True)
                has_failed |= not has_passed
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
