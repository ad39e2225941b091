"""Runs a Program's instructions in order."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from simparallel.bus import Bus, Shards
from simparallel.host import memory
from simparallel.host.threads import single_threaded_blas
from simparallel.planner.program import Compute, Finished, Moved, Program, Slot, Transfer, is_small
from simparallel.runtime import turns
from simparallel.runtime.calls import KernelCall

Held = Mapping[Slot, Shards]


class Observer(Protocol):
    """Is shown each mark of an observed program in its turn, with the shards that are held."""

    def moved(self, mark: Moved, held: Held) -> None: ...

    def finished(self, mark: Finished, held: Held) -> None: ...


class Executor:
    def __init__(self, program: Program, bus: Bus) -> None:
        self.program, self.bus = program, bus
        self._calls: dict[Compute, KernelCall] = {}
        self.small = is_small(program.sizes(), bus.devices)

    def require_memory(self, what: str, times: float = 1) -> None:
        """Raise TooLarge unless a step's memory is available so many times."""
        if not self.small:
            memory.require(int(self.program.peak_bytes() * times), what)

    def run(self, leaves: Held, observer: Observer | None = None) -> list[Shards]:
        """One step's results. It changes nothing but the bus's trace."""
        held, program, bus = dict(leaves), self.program, self.bus
        # A small program keeps all its slots, which is quicker than finding their last uses.
        releases = None if self.small else program.releases
        with single_threaded_blas, np.errstate(all="ignore"):
            for index, instruction in enumerate(program.instructions):
                if type(instruction) is Compute:
                    if not turns.run(instruction, held, bus.buffers):
                        self._call(instruction).run(held)
                elif type(instruction) is Transfer:
                    (source,), (target,) = instruction.reads, instruction.writes
                    held[target] = bus.run(instruction.collective, held[source], instruction.cause)
                elif observer and type(instruction) is Moved:
                    observer.moved(instruction, held)
                elif observer and type(instruction) is Finished:
                    observer.finished(instruction, held)
                if releases:
                    for slot in releases[index]:
                        del held[slot]
        return [held[slot] for slot in program.results]

    def _call(self, instruction: Compute) -> KernelCall:
        if instruction not in self._calls:
            self._calls[instruction] = KernelCall(instruction, self.bus)
        return self._calls[instruction]
