"""Runs a Program's instructions in order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from simparallel.bus import Bus, Shards
from simparallel.bus.stack import Stack
from simparallel.errors import Mismatch
from simparallel.host import memory
from simparallel.host.threads import single_threaded_blas
from simparallel.planner.program import Compute, Mark, Moved, Program, Slot, Transfer, is_small
from simparallel.runtime import turns
from simparallel.runtime.calls import KernelCall

Held = Mapping[Slot, Shards]
# In a small program of slots up to this many elements, so many marks are shown at a time.
BATCHED, BATCH = 1 << 14, 64


class Observer(Protocol):
    def see(self, marks: Sequence[Mark], held: Held) -> None:
        """Look at the next marks of an observed program, and the shards that their slots hold."""


class Executor:
    def __init__(self, program: Program, bus: Bus) -> None:
        self.program, self.bus = program, bus
        self._calls: dict[Compute, KernelCall] = {}
        sizes = program.sizes()
        self.small = is_small(sizes, bus.devices)
        self._batch = BATCH if self.small and not bus.spread and max([0, *sizes]) <= BATCHED else 1

    def require_memory(self, what: str, times: float = 1) -> None:
        """Raise TooLarge unless a step's memory is available so many times."""
        if not self.small:
            memory.require(int(self.program.peak_bytes() * times), what)

    def run(self, leaves: Held, observer: Observer | None = None) -> list[Shards]:
        """One step's results. It changes nothing but the bus's trace."""
        held, program, bus = dict(leaves), self.program, self.bus
        releases = [] if self.small else program.releases[::-1]
        marks: list[Mark] = []
        with single_threaded_blas, np.errstate(all="ignore"):
            try:
                for step in program.instructions:
                    if type(step) is Compute:
                        if not turns.run(step, held, bus.buffers):
                            if observer and marks and step.node.op.custom:
                                due, marks = marks, []
                                observer.see(due, held)
                            self._call(step).run(held)
                    elif type(step) is Transfer:
                        (source,), (target,) = step.reads, step.writes
                        held[target] = bus.run(step.collective, held[source], step.cause)
                    elif observer:
                        marks.append(step)  # type: ignore[arg-type]
                        if len(marks) == self._batch or (type(step) is Moved and _odd(step, held)):
                            due, marks = marks, []
                            observer.see(due, held)
                    if releases:
                        for slot in releases.pop():
                            del held[slot]
            finally:  # after an error too, which may follow from a fault that they show
                try:
                    if observer and marks:
                        observer.see(marks, held)
                except Mismatch as fault:
                    raise fault from fault.__cause__  # which hides the error that followed
        return list(map(held.__getitem__, program.results))

    def _call(self, step: Compute) -> KernelCall:
        call = self._calls.get(step)
        if call is None:
            call = self._calls[step] = KernelCall(step, self.bus)
        return call


def _odd(mark: Moved, held: Held) -> bool:
    """Whether a move may have left shards of a form that no kernel must be given unseen."""
    slot = mark.reads[1]
    shards, tiling = held[slot], slot.tiling
    if tiling is None or type(shards) is not Stack:
        return True
    shape = shards.block.shape
    if shape == tiling.stacked and shards.rows == slot.layout.blocks:
        return False
    return shape[1:] != tiling.local or max(shards.rows) >= shape[0]
