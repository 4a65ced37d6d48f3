"""Runs a grid. Threads that part at a branch take turns, the earliest in the code first."""

from typing import NamedTuple

import numpy as np

from gpu.ptx.faults import Fault
from gpu.ptx.instructions import meaning_of
from gpu.ptx.memory import GlobalMemory
from gpu.ptx.parser import Module
from gpu.ptx.threads import ALL, WARP, Threads

_THREADS_AT_ONCE = 8192
_FINISHED = 1 << 30
_BRANCHES = ("bra", "brx", "ret")


class Launch(NamedTuple):
    arguments: list[int]
    memory: GlobalMemory
    blocks: int
    shared_bytes: int


class Kernel:
    def __init__(self, ptx):
        self.module = module = Module(ptx)
        self._meanings = [
            None if each.opcode in _BRANCHES else meaning_of(each) for each in module.instructions
        ]
        self._teams = [self._team(each) for each in module.instructions]
        self._joins = set(module.labels.values())
        self.instruction_names = {
            ".".join((each.opcode, *each.modifiers, *each.types)) for each in module.instructions
        }

    def _team(self, instruction):
        """How many neighbouring threads must all have reached it before it runs."""
        if instruction.opcode in ("bar", "barrier") and "warp" not in instruction.modifiers:
            return self.module.block_size
        if instruction.opcode == "wgmma":
            return 4 * WARP
        return WARP if "sync" in instruction.modifiers else 1

    def launch(self, operands, blocks, shared_bytes):
        """`operands` has a `Region` for each parameter."""
        launch = Launch(
            [each.start for each in operands], GlobalMemory(operands), blocks, shared_bytes
        )
        at_once = _THREADS_AT_ONCE // self.module.block_size
        with np.errstate(all="ignore"):
            for first in range(0, blocks, at_once):
                self._run(Threads(self.module, launch, range(first, min(first + at_once, blocks))))

    def _run(self, threads):
        places = np.zeros(threads.count, int)  # each thread's next instruction
        while places.min() < _FINISHED:
            place, ready = self._choose(places)
            running = ALL if ready.all() else np.flatnonzero(ready)
            self._run_to_a_branch(threads, running, place, places)

    def _choose(self, places):
        """The earliest instruction at which some threads need wait for no others, and those."""
        place = places.min()
        while place < _FINISHED:
            ready, team = places == place, self._teams[place]
            ready &= (ready | (places == _FINISHED)).reshape(-1, team).all(1).repeat(team)
            if ready.any():
                return int(place), ready
            place = places.min(where=places > place, initial=_FINISHED)
        raise Fault("threads wait for each other at different barriers")

    def _run_to_a_branch(self, threads, running, place, places):
        """Or, if they are not all of the threads, to where others may join them."""
        while True:
            instruction, threads.active = self.module.instructions[place], running
            is_any = not instruction.guard or _apply_guard(threads, instruction.guard)
            if instruction.opcode in _BRANCHES:
                places[running] = place + 1
                if is_any:
                    places[threads.active] = self._target(threads, instruction)
                return
            try:
                if is_any:
                    self._meanings[place](threads, instruction)
            except Fault as fault:
                raise Fault(f"{fault}, at `{' '.join(instruction.text.split())[:120]}`") from None
            place += 1
            if running is not ALL and (place in self._joins or self._teams[place] > 1):
                places[running] = place
                return

    def _target(self, threads, branch):
        labels = self.module.labels
        if branch.opcode == "brx":
            index, table = branch.operands
            targets = np.array([labels[each] for each in self.module.jump_tables[table]])
            return targets[threads.read(index, "u32")]
        return _FINISHED if branch.opcode == "ret" else labels[branch.operands[0]]


def _apply_guard(threads, guard):
    """Leaves active the threads for which it holds, and gives whether there are any."""
    holds = threads.read(guard, "pred")
    count = np.count_nonzero(holds)
    if count < len(holds):
        threads.active = np.flatnonzero(holds) if threads.active is ALL else threads.active[holds]
    return count > 0
