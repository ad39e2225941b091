"""Runs a Program's instructions in order."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import repeat
from typing import Protocol

import numpy as np

from simparallel.bus import Bus, Shards
from simparallel.host import memory
from simparallel.host.threads import single_threaded_blas
from simparallel.planner.program import Compute, Finished, Moved, Program, Slot, Transfer
from simparallel.runtime.calls import Call

Held = Mapping[Slot, Shards]


class Observer(Protocol):
    """Sees the marks of an observed program, and the shards that slots hold at that point."""

    def moved(self, mark: Moved, held: Held) -> None: ...

    def finished(self, mark: Finished, held: Held) -> None: ...


class Executor:
    def __init__(self, program: Program, bus: Bus) -> None:
        self.program, self.bus = program, bus
        self._calls = {x: Call(x, bus) for x in program.instructions if type(x) is Compute}
        self.small = program.is_small(bus.devices)

    def require_memory(self, what: str, times: float = 1) -> None:
        """Raise TooLarge unless a step's memory is available so many times."""
        if not self.small:
            memory.require(int(self.program.peak_bytes() * times), what)

    def run(self, leaves: Held, observer: Observer | None = None) -> list[Shards]:
        """One step's results. It changes nothing but the bus's trace."""
        held, program, bus = dict(leaves), self.program, self.bus
        releases = repeat(()) if self.small else program.releases
        bus.begin_step()
        with single_threaded_blas, np.errstate(all="ignore"):
            for step, released in zip(program.instructions, releases):
                if type(step) is Compute:
                    self._calls[step].run(held)
                elif type(step) is Transfer:
                    held[step.writes[0]] = bus.run(step.collective, held[step.reads[0]], step.cause)
                elif observer and type(step) is Moved:
                    observer.moved(step, held)
                elif observer and type(step) is Finished:
                    observer.finished(step, held)
                for slot in released:
                    del held[slot]
        return [held[slot] for slot in program.results]
