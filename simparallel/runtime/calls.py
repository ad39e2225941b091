"""Calls one kernel for each hosted rank."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from simparallel.bus import Bus, Shards
from simparallel.bus.stack import Rows, Stack, numbered, views
from simparallel.dtypes import FLOAT32, FLOAT64, computable, is_float, promote
from simparallel.host import threads
from simparallel.host.buffers import frozen
from simparallel.host.types import Array, Shape
from simparallel.layout import extent
from simparallel.planner.program import Compute, Slot
from simparallel.runtime.turns import DENSE_SPEEDUP, shared_rows


class KernelCall:
    """A Compute instruction, with what need not be worked out again at every step."""

    def __init__(self, instruction: Compute, bus: Bus) -> None:
        node, placement = instruction.node, instruction.placement
        self.op = op = node.op
        self.bus, self.reads, self.writes = bus, instruction.reads, instruction.writes
        self.slots = slots = instruction.reads + instruction.writes
        # The hosted ranks that run it, and the position of the first among all that do.
        self.ranks, self.skipped, self.sites = placement.ranks, 0, placement.sites
        if bus.spread:
            ranks, hosted = placement.ranks, bus.hosted
            self.ranks = range(max(ranks.start, hosted.start), min(ranks.stop, hosted.stop))
            self.skipped = self.ranks.start - ranks.start
            self.sites = self.sites[self.skipped :][: len(self.ranks)]
        self.everywhere = len(self.ranks) == bus.devices
        self.boxes: dict[int, Any] = {}
        self.work = sum([slot.size for slot in slots])
        if op.linear:
            self.work += self.writes[0].size * node.rule.terms // DENSE_SPEEDUP
        self.kernel = op.kernel
        if op.kernel and {slot.dtype for slot in slots} not in ({FLOAT64}, {FLOAT32}):
            self.kernel = _converting(op.kernel, instruction)

    def run(self, held: dict[Slot, Shards]) -> None:
        """Run the kernel on one worker of each set of ranks that would get the same result.

        Those have the same boxes and the very same input objects. `rows` gives each rank's worker.
        """
        operands = [held[slot] for slot in self.reads]
        stacks = [shards for shards in operands if type(shards) is Stack]
        columns: list[Iterable[Any]] = []
        if self.everywhere and len(stacks) == len(operands):
            rows, workers, picks = shared_rows(self.sites, *[stack.rows for stack in stacks])
            for stack, picked in zip(stacks, picks.T.tolist()):
                columns.append(views(stack.block, picked))
        else:
            hosted = [shards[self.ranks.start : self.ranks.stop] for shards in operands]
            identities = [map(id, shards) for shards in hosted]
            rows, workers = numbered(list(zip(self.sites, *identities)))
            for shards in hosted:
                columns.append([shards[worker] for worker in workers])
        self._one_by_one(columns, rows, workers, held)

    def _one_by_one(
        self, columns: list[Iterable[Any]], rows: Rows, workers: Rows, held: dict[Slot, Shards]
    ) -> None:
        """Call the kernel for each worker. `columns` has each input's shards, one per worker."""
        if self.kernel is None:
            shapes = self._shapes(self.writes[0], workers)
            found = [self.op.view(*arguments) for arguments in zip(*columns, shapes)]
            held[self.writes[0]] = self._by_rank(found, rows)
            return
        empty = self.bus.buffers.empty
        results: list[Any] = []
        for slot in self.writes:
            if slot.tiling:
                results.append(block := empty((len(workers), *slot.tiling.local), slot.dtype))
                columns.append(views(block, range(len(workers))))
            else:
                results.append([empty(shape, slot.dtype) for shape in self._shapes(slot, workers)])
                columns.append(results[-1])
        if self.op.positional:
            columns.append([_Site(self, self.skipped + worker) for worker in workers])
        threads.run_all(self.kernel, list(zip(*columns)), self.work)
        for slot, result in zip(self.writes, results):
            if type(result) is list:
                held[slot] = self._by_rank([frozen(shard) for shard in result], rows)
            else:
                stack = Stack(result, rows)
                held[slot] = stack if self.everywhere else self._padded(stack)

    def _shapes(self, slot: Slot, workers: Rows) -> list[Shape]:
        if slot.tiling:
            return [slot.tiling.local] * len(workers)
        shapes = [extent(box) for box in slot.layout.boxes(slot.shape)]
        blocks = slot.layout.blocks
        return [shapes[blocks[self.skipped + worker]] for worker in workers]

    def _by_rank(self, distinct: list[Array], rows: Rows) -> Shards:
        return self._padded([distinct[row] for row in rows])

    def _padded(self, arrays: Iterable[Array]) -> Shards:
        """With None for the ranks that do not run it here."""
        shards: list[Array | None] = [None] * self.bus.devices
        shards[self.ranks.start : self.ranks.stop] = arrays
        return shards


class _Site:
    """The `Site` that a positional kernel is given."""

    __slots__ = ("call", "position")

    def __init__(self, call: KernelCall, position: int) -> None:
        self.call, self.position = call, position

    def shape(self, operand: int) -> Shape:
        return self.call.slots[operand].shape

    def offset(self, operand: int) -> Shape:
        slot, boxes = self.call.slots[operand], self.call.boxes
        if operand not in boxes:
            boxes[operand] = slot.layout.boxes(slot.shape)
        return tuple([span.start for span in boxes[operand][slot.layout.blocks[self.position]]])


def _converting(kernel: Callable[..., None], instruction: Compute) -> Callable[..., None]:
    """Kernels see floats of one dtype, float32 or float64. Outputs are rounded to their own."""
    reads, writes = instruction.reads, instruction.writes
    floats = {slot.dtype for slot in reads + writes if is_float(slot.dtype)}
    if not floats or floats == {computable(promote(*floats))}:
        return kernel
    # A 0-d input, such as a learning rate, does not widen the tensors beside it.
    deciding = [s.dtype for s in reads + writes if is_float(s.dtype) and (s.shape or s in writes)]
    dtype = computable(promote(*deciding or floats))
    count = len(reads)

    def differs(array: Array) -> bool:
        return array.dtype != dtype and is_float(array.dtype)

    def converted(*operands: Any) -> None:
        outputs, site = operands[count : count + len(writes)], operands[count + len(writes) :]
        with np.errstate(over="ignore"):
            inputs = [frozen(x.astype(dtype)) if differs(x) else x for x in operands[:count]]
            scratch = [np.empty(x.shape, dtype) if differs(x) else x for x in outputs]
            kernel(*inputs, *scratch, *site)
            for output, result in zip(outputs, scratch):
                if output is not result:
                    output[...] = result

    return converted
