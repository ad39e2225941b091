"""Runs one kernel on every hosted rank."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from simparallel.bus import Bus, Shards
from simparallel.graph.dtypes import DType, computable, is_float, promote
from simparallel.host.buffers import Array, Buffers, frozen
from simparallel.host.threads import run_all
from simparallel.layout import Shape, extent, ways
from simparallel.layout.layout import coordinates
from simparallel.planner import cost
from simparallel.planner.program import Compute, Slot

# Multiply-adds in a matrix product cost about this many times less than visiting an element.
_DENSE_SPEEDUP = 16


class Call:
    """A Compute instruction, with what need not be worked out again at every step."""

    def __init__(self, instruction: Compute, bus: Bus) -> None:
        node, placement = instruction.node, instruction.placement
        self.op, self.bus = node.op, bus
        self.slots = instruction.reads + instruction.writes
        self.writes = instruction.writes
        ranks, hosted = placement.ranks, bus.hosted
        self.first = ranks.start
        self.ranks = range(max(ranks.start, hosted.start), min(ranks.stop, hosted.stop))
        # Ranks at one site have the same boxes.
        sites = coordinates(len(ranks), sum(placement.axes.values(), ()))
        self.sites = sites[self.ranks.start - self.first :][: len(self.ranks)]
        self.shapes = [_local_shapes(slot) for slot in self.writes]
        self.boxes: dict[int, Any] = {}
        touched = sum([math.prod(slot.shape) for slot in self.slots])
        self.work = touched + (cost.work(node) // _DENSE_SPEEDUP if self.op.linear else 0)
        self.kernel = self.op.kernel and _converting(self.op.kernel, instruction)

    def __call__(self, inputs: Sequence[Shards]) -> list[Shards]:
        """Ranks share a result only if they have the same boxes and the very same input objects."""
        ranks = self.ranks
        keys = list(zip(self.sites, *[map(id, x[ranks.start : ranks.stop]) for x in inputs]))
        leaders = dict(zip(keys, ranks))
        workers = list(leaders.values())
        columns = [[shards[rank] for rank in workers] for shards in inputs]
        if self.kernel is None:
            results = [list(map(self.op.view, *columns, self._shapes(0, workers)))]
        else:
            results = []
            for output, slot in enumerate(self.writes):
                shapes = self._shapes(output, workers)
                writable, readable = _allocate(shapes, slot.dtype, self.bus.buffers)
                columns.append(writable)
                results.append(readable)
            if self.op.positional:
                columns.append([_Site(self, rank - self.first) for rank in workers])
            run_all(self.kernel, list(zip(*columns)), self.work)
        if len(workers) < len(ranks):
            results = [list(map(dict(zip(leaders, x)).__getitem__, keys)) for x in results]
        if len(ranks) < self.bus.devices:
            everyone = range(self.bus.devices)
            results = [list(map(dict(zip(ranks, x)).get, everyone)) for x in results]
        return results

    def _shapes(self, output: int, workers: list[int]) -> list[Shape]:
        shapes = self.shapes[output]
        if len(shapes) == 1:
            return shapes * len(workers)
        return [shapes[rank - self.first] for rank in workers]


class _Site:
    __slots__ = ("call", "position")

    def __init__(self, call: Call, position: int) -> None:
        self.call, self.position = call, position

    def shape(self, operand: int) -> Shape:
        return self.call.slots[operand].shape

    def offset(self, operand: int) -> Shape:
        slot, boxes = self.call.slots[operand], self.call.boxes
        if operand not in boxes:
            boxes[operand] = slot.layout.boxes(slot.shape)
        return tuple([span.start for span in boxes[operand][slot.layout.blocks[self.position]]])


def _local_shapes(slot: Slot) -> list[Shape]:
    """One shape if all ranks have it; otherwise one per position."""
    layout = slot.layout
    shape = tuple([size // ways(axes) for size, axes in zip(slot.shape, layout.dims)])
    if not layout.ranges and math.prod(shape) * math.prod(layout.splits) == math.prod(slot.shape):
        return [shape]
    shapes = [extent(box) for box in layout.boxes(slot.shape)]
    return [shapes[block] for block in layout.blocks]


def _allocate(
    shapes: list[Shape], dtype: DType, buffers: Buffers
) -> tuple[list[Array], list[Array]]:
    """Writable arrays for the kernel, and read-only views of them for everything after it."""
    if shapes and shapes[0] and shapes.count(shapes[0]) == len(shapes):
        block = buffers.empty((len(shapes), *shapes[0]), dtype)
        return list(block), list(frozen(block.view()))
    arrays = [buffers.empty(shape, dtype) for shape in shapes]
    return arrays, [frozen(array.view()) for array in arrays]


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
