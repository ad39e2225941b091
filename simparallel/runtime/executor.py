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
        batched = self.small and not bus.spread and max(sizes, default=0) <= BATCHED
        self._batch = BATCH if batched else 1

    def require_memory(self, what: str, times: float = 1) -> None:
        """Raise TooLarge unless a step's memory is available so many times."""
        if not self.small:
            memory.require(int(self.program.peak_bytes() * times), what)

    def run(self, leaves: Held, observer: Observer | None = None) -> list[Shards]:
        """One step's results. It changes nothing but the bus's trace."""
        held, program, bus = dict(leaves), self.program, self.bus
        # A small program keeps all its slots, which is quicker than finding their last uses.
        releases = [] if self.small else program.releases[::-1]
        waiting: list[Mark] = []
        with single_threaded_blas, np.errstate(all="ignore"):
            try:
                for instruction in program.instructions:
                    if type(instruction) is Compute:
                        if not turns.run(instruction, held, bus.buffers):
                            if instruction.node.op.custom:  # it must meet no unchecked value
                                _show(waiting, observer, held)
                            self._call(instruction).run(held)
                    elif type(instruction) is Transfer:
                        (source,), (target,) = instruction.reads, instruction.writes
                        held[target] = bus.run(
                            instruction.collective, held[source], instruction.cause
                        )
                    else:
                        waiting.append(instruction)  # type: ignore[arg-type]
                        odd = type(instruction) is Moved and _odd(instruction, held)
                        if odd or len(waiting) == self._batch:
                            _show(waiting, observer, held)
                    if releases:
                        for slot in releases.pop():
                            del held[slot]
            finally:  # after an error too, which may follow from a fault that the marks show
                try:
                    _show(waiting, observer, held)
                except Mismatch as fault:
                    raise fault from fault.__cause__  # which hides the error that followed
        return [held[slot] for slot in program.results]

    def _call(self, instruction: Compute) -> KernelCall:
        if instruction not in self._calls:
            self._calls[instruction] = KernelCall(instruction, self.bus)
        return self._calls[instruction]


def _show(waiting: list[Mark], observer: Observer | None, held: Held) -> None:
    """Show the waiting marks once, even if the observer raises."""
    if observer and waiting:
        marks = waiting.copy()
        waiting.clear()
        observer.see(marks, held)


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
