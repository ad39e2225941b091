"""Runs a Program's instructions in order."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

from simparallel.bus import Bus, Shards
from simparallel.host.threads import single_threaded_blas
from simparallel.planner.program import Compute, Finished, Moved, Program, Slot, Transfer
from simparallel.runtime.calls import Call


class Observer(Protocol):
    """Sees the marks of an observed program, with the shards of the slots that they read."""

    def moved(self, mark: Moved, shards: list[Shards]) -> None: ...

    def finished(self, mark: Finished, shards: list[Shards]) -> None: ...


class Executor:
    def __init__(self, program: Program, bus: Bus) -> None:
        self.program, self.bus = program, bus
        self._calls = {x: Call(x, bus) for x in program.instructions if isinstance(x, Compute)}

    def run(self, leaves: Mapping[Slot, Shards], observer: Observer | None = None) -> list[Shards]:
        """One step's results. It changes nothing but the bus's trace."""
        held = dict(leaves)
        self.bus.begin_step()
        with single_threaded_blas:
            for step, released in zip(self.program.instructions, self.program.releases):
                shards = [held[slot] for slot in step.reads]
                if isinstance(step, Compute):
                    held.update(zip(step.writes, self._calls[step](shards)))
                elif isinstance(step, Transfer):
                    held[step.writes[0]] = self.bus.run(step.collective, shards[0], step.cause)
                elif observer and isinstance(step, Moved):
                    observer.moved(step, shards)
                elif observer and isinstance(step, Finished):
                    observer.finished(step, shards)
                for slot in released:
                    del held[slot]
                del shards
        return [held[slot] for slot in self.program.results]
