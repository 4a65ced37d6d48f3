"""From the name of a processor to a `Processor`, and to the tools' flags for it.

A library uses the instructions of one x86-64 level and no others, even on a processor that has
more, so that `support/cpu.h` can tell exactly where it runs.
"""

import os
import re
import sys
from contextlib import suppress
from functools import cache

from kina.backend.toolchain import Toolchain
from kina.errors import CompileError
from kina.targets.cpu.description import Processor

CPUS = ("native", "x86-64-v2", "x86-64-v3", "x86-64-v4", "aarch64")

_X86_TRIPLE = "x86_64-unknown-linux-gnu"
_ARM = Processor("aarch64-unknown-linux-gnu", "generic", frozenset({"neon"}))

_V1 = frozenset({"64bit", "cmov", "cx8", "fxsr", "mmx", "sse", "sse2"})
_V2 = _V1 | {"crc32", "cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3"}
_V3 = _V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave"}
_V4 = _V3 | {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"}
_X86_LEVELS = {"x86-64": _V1, "x86-64-v2": _V2, "x86-64-v3": _V3, "x86-64-v4": _V4}


def architecture_of(cpu: str) -> str:
    if cpu not in CPUS:
        raise CompileError(f"error: unknown CPU {cpu!r}\nhelp: choose one of {', '.join(CPUS)}")
    machine = os.uname().machine
    if sys.platform != "linux" or machine not in ("x86_64", "aarch64"):
        raise CompileError("error: Kina builds on Linux only, for x86-64 and aarch64")
    return {"native": machine, "aarch64": "aarch64"}.get(cpu, "x86_64")


def find_processor(cpu: str, toolchain: Toolchain) -> Processor:
    if architecture_of(cpu) == "aarch64":
        return _ARM
    if cpu != "native":
        return Processor(_X86_TRIPLE, cpu, _X86_LEVELS[cpu])
    name, features = _probe_host(toolchain)
    present = {feature for feature, is_present in features.items() if is_present}
    return Processor(
        _X86_TRIPLE, name, max((v for v in (_V2, _V3, _V4) if v <= present), default=_V1)
    )


def llvm_flags(target: Processor, toolchain: Toolchain) -> list[str]:
    flags = [f"-mtriple={target.triple}", f"-mcpu={target.cpu}"]
    if target == _ARM or target.cpu in _X86_LEVELS:
        return flags
    # The processor's name tunes the code, but would also turn on all that such a model can have.
    # LLVM 21 counts 512-bit registers as a feature of their own, which goes with AVX-512.
    unused = sorted(_probe_host(toolchain)[1].keys() - target.features - {"evex512"})
    switches = [f"-{name}" for name in unused] + [f"+{name}" for name in sorted(target.features)]
    return [*flags, f"-mattr={','.join(switches)}"]


def c_flags(target: Processor, *, baseline: bool) -> list[str]:
    """With `baseline`, for code that runs before the processor has been checked."""
    if target == _ARM:
        return ["-march=armv8-a"]
    level, name = _x86_level(target)
    return [f"-march={'x86-64' if baseline else name}", f"-DKINA_X86_LEVEL={level}"]


def instruction_set(target: Processor) -> str:
    return "aarch64" if target == _ARM else _x86_level(target)[1]


@cache
def host_identity() -> str:
    """What tells this processor from another model, without starting a tool."""
    telling = re.compile(r"(vendor_id|cpu family|model|stepping|flags|Features|CPU \w+)\s*:")
    with suppress(OSError), open("/proc/cpuinfo") as file:
        first_core = iter(lambda: file.readline().strip(), "")
        return "\n".join(filter(telling.match, first_core))
    return os.uname().nodename


def _x86_level(target: Processor) -> tuple[int, str]:
    levels = enumerate(_X86_LEVELS.items(), start=1)
    return max((level, name) for level, (name, features) in levels if features <= target.features)


def _probe_host(toolchain: Toolchain) -> tuple[str, dict[str, bool]]:
    """This processor's name, and whether it has each extension that LLVM knows."""
    answer = toolchain.ask(
        "opt",
        f"-mtriple={_X86_TRIPLE}",
        "-mcpu=native",
        "-S",
        text="define void @probe() { ret void }",
        depends_on=host_identity(),
    )
    attributes = dict(re.findall(r'"(target-\w+)"="([^"]*)"', answer))
    switches = attributes["target-features"].split(",")
    return attributes["target-cpu"], {switch[1:]: switch[0] == "+" for switch in switches}
