"""Checks each move bit for bit, and each operator on the inputs that it actually had."""

from __future__ import annotations

import numpy as np

from simparallel import reference
from simparallel.bus import Shards
from simparallel.checking import diagnosis
from simparallel.checking.compare import assemble, compare, misplaced
from simparallel.checking.diagnosis import Subject
from simparallel.checking.tolerance import (
    EXACT,
    Tolerance,
    could_hide_a_term,
    largest_finite,
    magnitudes,
    tolerance,
)
from simparallel.graph import Node, Value
from simparallel.host.buffers import Array
from simparallel.layout import ways
from simparallel.planner.program import Finished, Moved, Slot

# Assembled arrays up to this many elements are kept for the step; larger ones are rebuilt.
_KEPT = 1 << 14


class LocalCheck:
    """The observer of a run. It also gathers what the end-to-end comparison needs."""

    def __init__(self) -> None:
        self.step = 0
        self.worst = 0.0
        self.compared = 0
        # The sum of every relative tolerance so far.
        self.budget = 0.0
        self.tolerances: dict[Value, Tolerance] = {}
        # The size of the largest sum of terms behind each value.
        self.scales: dict[Value, float] = {}
        self.too_coarse: Node | None = None
        self._whole: dict[Slot, Array] = {}

    def begin_step(self) -> None:
        self.step += 1
        self._whole.clear()

    def whole(
        self, slot: Slot, shards: Shards, what: str | Node, operator: str, phase: str
    ) -> Array:
        """A slot's global array, whose replicas all agree."""
        array = self._whole.get(slot)
        if array is None and slot.layout.partial:
            return np.asarray(sum(self.terms(slot, shards, what, operator, phase)))
        if array is None:
            array, dissent = assemble(slot.shape, slot.dtype, slot.layout, shards)
            if dissent:
                subject = Subject(_describe(what), operator, phase, self.step)
                raise diagnosis.of_replicas(subject, array, slot.layout, shards, dissent)
            if array.size <= _KEPT:
                self._whole[slot] = array
        return array

    def terms(
        self, slot: Slot, shards: Shards, what: str | Node, operator: str, phase: str
    ) -> Array:
        """The terms of a slot's pending sum, stacked. There is one if no sum is pending."""
        layout = slot.layout
        stacked = layout.with_dims((layout.partial, *layout.dims))
        stack = Slot((stacked.splits[0], *slot.shape), slot.dtype, stacked)
        shards = [None if shard is None else shard[None] for shard in shards]
        return reference.wide(self.whole(stack, shards, what, operator, phase))

    def moved(self, mark: Moved, shards: list[Shards]) -> None:
        (source, target), what = mark.reads, f"A tensor moved for '{mark.cause.operator}'"
        whole = self.whole(source, shards[0], what, *mark.cause)
        if ranks := misplaced(whole, target.layout, shards[1]):
            subject = Subject(what, *mark.cause, self.step)
            raise diagnosis.of_movement(subject, whole, target.layout, shards[1], ranks)
        if whole.size <= _KEPT:
            self._whole[target] = whole

    def finished(self, mark: Finished, shards: list[Shards]) -> None:
        node, count = mark.node, len(mark.node.inputs)
        owner, dtypes = node.owner, [slot.dtype for slot in mark.reads]
        arrays = [
            reference.wide(self.whole(*held, node, owner, node.phase))
            for held in zip(mark.reads, shards)
        ]
        inputs = arrays[:count]
        outputs = reference.evaluate(node, inputs)
        sizes = None if node.op.exact else magnitudes(node, inputs, outputs)
        # A linear operator that works on pending sums rounds every rank's term.
        pending = max([ways(slot.layout.partial) for slot in mark.reads[:count]], default=1)
        if pending > 1 and sizes is not None:
            terms = [
                self.terms(*x, node, owner, node.phase) for x in zip(mark.reads[:count], shards)
            ]
            sizes = reference.evaluate(node, [np.abs(stack).sum(0) for stack in terms])
        inherited = 0.0
        if node.op.exact or node.op.additive or node.phase == "update":
            inherited = max([self.scales.get(value, 0.0) for value in node.inputs], default=0.0)
        for index, (value, slot) in enumerate(zip(node.outputs, mark.reads[count:])):
            allowed = tolerance(node, slot.dtype, dtypes, mark.placement.workers)
            if pending > 1 and allowed is not EXACT:
                allowed = Tolerance(allowed.relative * pending, allowed.floor * pending)
            self.tolerances[value] = allowed
            size = 0.0 if sizes is None or allowed is EXACT else sizes[index]
            error, difference = compare(arrays[count + index], outputs[index], allowed.of(size))
            if difference:
                subject = Subject(_describe(node), owner, node.phase, self.step)
                raise diagnosis.of_values(subject, difference, slot.layout)
            scale = 0.0 if allowed is EXACT else largest_finite(size)
            self.scales[value] = max(scale, inherited)
            self.record(error, scale)
            self.budget += allowed.relative
            if could_hide_a_term(node, slot.dtype, allowed):
                self.too_coarse = self.too_coarse or node

    def record(self, error: float, scale: float) -> None:
        self.compared += 1
        if scale:
            self.worst = max(self.worst, error / scale)


def _describe(what: str | Node) -> str:
    return what if isinstance(what, str) else f"The result of {what}"
