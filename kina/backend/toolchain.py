"""Finding the upstream tools, and running them."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kina.backend import cache
from kina.errors import CompileError

LLVM_TOOLS = ("mlir-opt", "mlir-translate", "opt", "llc", "llvm-link", "llvm-objcopy", "llvm-ar")
PREFERRED_VERSION = 22
OLDEST_VERSION = 21

INSTALL_HELP = """\
help: on Debian, run
    sudo apt-get install --no-install-recommends mlir-22-tools llvm-22 gcc libc6-dev
  or, without apt or root,
    micromamba create -p ~/kina-llvm -c conda-forge mlir=21 llvm-tools=21
    export KINA_LLVM_BIN=~/kina-llvm/bin"""


class ToolError(Exception):
    """An upstream tool refused what Kina gave it, which is Kina's fault."""


class Toolchain(NamedTuple):
    tools: dict[str, str]
    """The path of each of `LLVM_TOOLS`."""

    def identity(self) -> str:
        return cache.key_of(*map(identity_of, self.tools.values()))

    def ask(self, tool: str, *arguments: str, text: str = "", depends_on: str = "") -> str:
        """What `tool` prints. The answer is cached, since starting a tool is slow."""
        key = cache.key_of(self.identity(), tool, arguments, text, depends_on)
        command = [self.tools[tool], *arguments]
        return cache.remembered(key, lambda: run_tool(command, text=text).encode()).decode()

    def check_version(self) -> int:
        """LLVM's major version, unless that is too old."""
        try:
            found = re.search(r"LLVM version (\d+)", self.ask("mlir-opt", "--version"))
        except ToolError as error:
            raise CompileError(f"error: {error}\n{INSTALL_HELP}") from None
        if found is None or int(found[1]) < OLDEST_VERSION:
            has = f"of LLVM {found[1]}" if found else "not LLVM's"
            raise CompileError(
                f"error: {self.tools['mlir-opt']} is {has}, and Kina needs LLVM {OLDEST_VERSION} "
                f"or later\n{INSTALL_HELP}"
            )
        return int(found[1])


def identity_of(path: str) -> tuple[str, int, int]:
    """What changes when the program at `path` is replaced."""
    status = os.stat(path)
    return os.path.realpath(path), status.st_size, status.st_mtime_ns


def find_toolchain() -> Toolchain:
    """Looks only at files, so that it costs a cache hit nothing."""
    folder = os.environ.get("KINA_LLVM_BIN")
    for search_path, suffix in _candidates(folder):
        found = {name: shutil.which(name + suffix, path=search_path) for name in LLVM_TOOLS}
        tools = {name: os.path.abspath(path) for name, path in found.items() if path}
        if len(tools) == len(LLVM_TOOLS):
            return Toolchain(tools)
    where = f" in {folder}, which KINA_LLVM_BIN names" if folder else ""
    raise CompileError(f"error: cannot find {', '.join(LLVM_TOOLS)}{where}\n{INSTALL_HELP}")


def _candidates(folder: str | None) -> Iterator[tuple[str | None, str]]:
    if folder:
        yield os.path.expanduser(folder), ""
    for version in PREFERRED_VERSION, OLDEST_VERSION:
        yield folder and os.path.expanduser(folder), f"-{version}"
        if not folder:
            yield f"/usr/lib/llvm-{version}/bin", ""
    if not folder:
        yield None, ""


def find_c_compiler(architecture: str) -> tuple[str, ...]:
    """The command that compiles and links C for `architecture`. `CC` overrides the host's."""
    if architecture != os.uname().machine:
        name = f"{architecture}-linux-gnu"
        command = [f"{name}-gcc"]
        debian = {"aarch64": "arm64", "x86_64": "amd64"}[architecture]
        packages = f"gcc-{name.replace('_', '-')} libc6-dev-{debian}-cross"
        fix = f"help: on Debian, run\n    sudo apt-get install {packages}"
    else:
        default = next(filter(shutil.which, ("cc", "gcc", "clang")), "cc")
        command = shlex.split(os.environ.get("CC", "")) or [default]
        fix = INSTALL_HELP
    path = shutil.which(command[0])
    if path is None:
        raise CompileError(f"error: cannot find the C compiler `{command[0]}`\n{fix}")
    return (os.path.abspath(path), *command[1:])


def run_tool(command: Sequence[str], folder: Path | None = None, text: str = "") -> str:
    """Runs `command` in `folder` with `text` as its input, and gives what it prints."""
    try:
        result = subprocess.run(
            command, cwd=folder, input=text, capture_output=True, encoding="utf-8", errors="replace"
        )
    except OSError as error:
        raise ToolError(f"cannot run {command[0]}: {error.strerror}") from None
    if result.returncode != 0:
        failure = f"{os.path.basename(command[0])} failed with status {result.returncode}"
        raise ToolError(f"{failure}\n{shlex.join(command)}\n{result.stderr}")
    return result.stdout
