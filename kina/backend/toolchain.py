"""Finding the upstream tools, and running them."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, NamedTuple, cast

from kina.backend import cache
from kina.errors import CompileError

LLVM_TOOLS = ("mlir-opt", "mlir-translate", "opt", "llc", "llvm-objcopy", "llvm-ar")
PREFERRED_VERSION = 22
OLDEST_VERSION = 21
OLDEST_GCC = 11

# Each reads what an earlier one wrote, so none may be older than one before it.
_READERS = ("mlir-opt", "mlir-translate", "opt", "llc")
# The first to know the levels of x86-64, by the macro of its version. Clang also defines GCC's.
_OLDEST_C_COMPILERS = {"__clang_major__": ("Clang", 12), "__GNUC__": ("GCC", OLDEST_GCC)}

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
        """MLIR's major version, unless some tool is too old."""
        needed, reason = OLDEST_VERSION, f"Kina needs LLVM {OLDEST_VERSION} or later"
        for tool in _READERS:
            if (version := self._version_of(tool)) < needed:
                has = f"of LLVM {version}" if version else "not LLVM's"
                raise CompileError(
                    f"error: {self.tools[tool]} is {has}, and {reason}\n{INSTALL_HELP}"
                )
            needed, reason = version, f"must read what {tool} of LLVM {version} writes"
        return self._version_of(_READERS[0])

    def _version_of(self, tool: str) -> int:
        try:
            found = re.search(r"LLVM version (\d+)", self.ask(tool, "--version"))
        except ToolError as error:
            raise CompileError(f"error: {error}\n{INSTALL_HELP}") from None
        return int(found[1]) if found else 0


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
    """A search path and a suffix for the tools' names, with the best tested first."""
    folder = folder and os.path.expanduser(folder)
    if folder:
        yield folder, ""
    for version in PREFERRED_VERSION, OLDEST_VERSION:
        yield folder or None, f"-{version}"
        if not folder:
            yield f"/usr/lib/llvm-{version}/bin", ""
    places = [folder] if folder else os.get_exec_path()
    suffixes = {path.name.rpartition("-")[2] for p in places for path in Path(p).glob("mlir-opt-*")}
    versions = sorted(map(int, filter(str.isdecimal, suffixes)), reverse=True)
    yield from ((folder or None, f"-{v}") for v in versions if v > PREFERRED_VERSION)
    if not folder:
        yield None, ""
    # Only so that the error can say that they are too old.
    yield from ((folder or None, f"-{v}") for v in versions if v < OLDEST_VERSION)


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


def check_c_compiler(architecture: str) -> str:
    """Its name and major version, unless it is too old."""
    compiler = find_c_compiler(architecture)
    key = cache.key_of("macros", compiler, identity_of(compiler[0]))
    try:
        command = [*compiler, "-E", "-dM", "-x", "c", "-"]
        macros = cache.remembered(key, lambda: run_tool(command).encode()).decode()
    except ToolError as error:
        raise CompileError(f"error: the C compiler does not work: {error}{INSTALL_HELP}") from None
    for macro, (name, oldest) in _OLDEST_C_COMPILERS.items():
        if found := re.search(rf"#define {macro} (\d+)", macros):
            if int(found[1]) < oldest and architecture == "x86_64":
                raise CompileError(
                    f"error: {compiler[0]} is {name} {found[1]}, and Kina needs {name} {oldest} or "
                    "later\nhelp: install a newer C compiler, and name it in the variable CC"
                )
            return f"{name} {found[1]}"
    raise CompileError(f"error: {compiler[0]} is neither GCC nor Clang\n{INSTALL_HELP}")


def run_tool(command: Sequence[str], folder: Path | None = None, text: str = "") -> str:
    """Runs `command` in `folder` with `text` as its input, and gives what it prints."""
    return run_pipeline([command], folder, text)


def run_pipeline(commands: Sequence[Sequence[str]], folder: Path | None, text: str = "") -> str:
    """Each command reads what the one before it prints, and loads while that one works."""
    with ExitStack() as stack:
        source, errors = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
        source.write(text.encode())
        source.seek(0)
        processes: list[subprocess.Popen[bytes]] = []
        for command in commands:
            try:
                with source:
                    process = subprocess.Popen(
                        command, cwd=folder, stdin=source, stdout=subprocess.PIPE, stderr=errors
                    )
            except OSError as error:
                raise ToolError(f"cannot run {command[0]}: {error.strerror}") from None
            processes.append(stack.enter_context(process))
            source = cast(IO[bytes], process.stdout)
        output = source.read()
        for command, process in zip(commands, processes, strict=True):
            if status := process.wait():
                errors.seek(0)
                failure = f"{os.path.basename(command[0])} failed with status {status}"
                line = " | ".join(map(shlex.join, commands))
                raise ToolError(f"{failure}\n{line}\n{errors.read().decode(errors='replace')}")
    return output.decode(errors="replace")
