"""The same programs on the reference evaluator, the host, and the stand-in for a GPU."""

from functools import cache

import pytest
from gpu import recording
from gpu.emulator import Program
from kit import signature
from ops.oracles import compiled, interpreted


def on_device(source, tiles=True):
    program = Program(source.replace(", @host>", ">"), tiles=tiles)
    return lambda name, *leaves: recording.leaves(program.call(name, *leaves))


everywhere = pytest.mark.parametrize("engine", [interpreted, compiled, on_device])


class Cases:
    """Bodies with their arguments, by name. Each engine builds all of them at once."""

    def __init__(self, before, cases):
        self._cases = cases
        exports = (
            f"let case{number} = fn({signature(arguments)}) {{ {body} }} in"
            for number, (body, arguments) in enumerate(cases.values())
        )
        source = "\n".join([before, *exports])
        self._built = cache(lambda engine: engine(source))

    def run(self, engine, name):
        """The leaves of the result."""
        export, (_, arguments) = f"case{list(self._cases).index(name)}", self._cases[name]
        return tuple(self._built(engine)(export, *arguments.values()))
