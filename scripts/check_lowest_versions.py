"""Runs the interface tests on the oldest version of everything that Kina says it supports.

It makes an environment of its own, with each Python package at its lower bound in pyproject.toml.
The oldest LLVM and GCC come from conda-forge, so it needs `micromamba`. Run it as
`scripts/run python scripts/check_lowest_versions.py`. Arguments go to pytest in place of the tests.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from kina.backend.toolchain import OLDEST_GCC, OLDEST_VERSION

ROOT = Path(__file__).resolve().parents[1]
TESTS = ["tests/interfaces", "tests/tools"]
# Those tests of the examples that use their packages and build no model.
EXAMPLES = "pieces held_back templates sentencepiece only_replies cameras does_not_fit every_layout"


def at_lower_bound(requirement: str) -> str:
    """`name>=1.2,<2` becomes `name==1.2`. One with no lower bound stays as it is."""
    return re.sub(r">=([\w.]+)[^;]*", r"==\1", requirement)


def run(*command: object, **variables: str) -> None:
    words = list(map(str, command))
    print("+", *words, flush=True)
    if status := subprocess.run(words, cwd=ROOT, env=os.environ | variables).returncode:
        sys.exit(status)


def main() -> None:
    for tool in "uv", "micromamba":
        if not shutil.which(tool):
            sys.exit(f"error: this needs `{tool}` on the path")
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    project = settings["project"]
    extras = [name for group in project["optional-dependencies"].values() for name in group]
    pins = sorted(set(map(at_lower_bound, [*project["dependencies"], *extras])))
    python = project["requires-python"].removeprefix(">=")
    # pip installs PyTorch, since its settings can choose a build without CUDA.
    torch = [pin for pin in pins if pin.startswith("torch")]
    others = [pin for pin in pins if pin not in torch]
    with tempfile.TemporaryDirectory(prefix="kina-lowest-") as folder:
        tools, environment = Path(folder, "tools"), Path(folder, "environment")
        llvm = f"mlir={OLDEST_VERSION}", f"llvm-tools={OLDEST_VERSION}"
        run(
            "micromamba",
            "create",
            "-qy",
            "-p",
            tools,
            "-c",
            "conda-forge",
            *llvm,
            f"gcc={OLDEST_GCC}",
        )
        run("uv", "venv", "--quiet", "--seed", "--python", python, environment)
        install = "uv", "pip", "install", "--quiet", "--python", environment
        run(*install, "--editable", ".", "--group", "dev", *others)
        run(environment / "bin/pip", "install", "--quiet", "--no-compile", *torch)
        variables = {
            "KINA_LLVM_BIN": str(tools / "bin"),
            "CC": str(tools / "bin/gcc"),
            "KINA_CACHE_DIR": str(Path(folder, "cache")),
            "VIRTUAL_ENV": str(environment),
            "PATH": f"{environment / 'bin'}{os.pathsep}{os.environ['PATH']}",
        }
        run(environment / "bin/kinac", "--doctor", **variables)
        examples = ["tests/examples", "-k", " or ".join(EXAMPLES.split())]
        for arguments in [sys.argv[1:]] if sys.argv[1:] else [examples, TESTS]:
            run(environment / "bin/pytest", "-q", *arguments, **variables)


if __name__ == "__main__":
    main()
