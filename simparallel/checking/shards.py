"""Checks what the ranks hold: leaves and moves bit for bit, replicas, and each reduction."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from simparallel import reference
from simparallel.bus import Shards
from simparallel.checking import stacks
from simparallel.checking.tolerance import reduction_tolerance
from simparallel.dtypes import is_float
from simparallel.graph import Node, Result
from simparallel.host.types import Array
from simparallel.judging import diagnosis, patterns
from simparallel.judging.compare import (
    Difference,
    Dissent,
    assemble,
    compare,
    identical,
    misplaced,
    pending,
)
from simparallel.judging.diagnosis import Subject
from simparallel.layout import part
from simparallel.planner.program import Moved, Slot
from simparallel.runtime.executor import Held

# Assembled arrays up to this many elements are kept for the step. Of larger ones, the last few.
_KEPT, _RECENT = 1 << 14, 3
# The checker's own table: it judges the bus, so it takes nothing from there.
_COMBINE = {"sum": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}

# What is being looked at (a description, or a node or a result), its operator and its phase.
Where = tuple["str | Node | Result", str, str]


def describe(what: str | Node | Result) -> str:
    if not isinstance(what, Result):
        return what if isinstance(what, str) else f"The result of {what}"
    return {
        "grad": f"The gradient of {what.key}",
        "input_grad": f"The gradient of input {what.key}",
        "state": f"The new value of {what.key}",
    }.get(what.role, f"The {what.role} {what.key}")


class ShardCheck:
    """Assembles slots into global arrays. `step` counts from 1."""

    def __init__(self) -> None:
        self.step = 0
        # The global arrays of the small slots that this step has assembled and found in order.
        self.kept: dict[Slot, Array] = {}
        self._recent: dict[Slot, Array] = {}
        self._leaves: dict[Slot, tuple[str, Any]] = {}

    def begin_step(self, leaves: dict[Slot, tuple[str, Any]]) -> None:
        """`leaves` has each leaf's name, and the array or the shards that it must hold."""
        self.step += 1
        self._leaves = leaves
        self.forget()

    def forget(self) -> None:
        self.kept.clear()
        self._recent.clear()

    def subject(self, where: Where) -> Subject:
        what, operator, phase = where
        return Subject(describe(what), operator, phase, self.step)

    def assembled(self, slot: Slot, shards: Shards, where: Where) -> Array:
        """A slot's global array, whose replicas all agree. A pending sum is carried out."""
        if slot in self.kept:
            return self.kept[slot]
        array, dissent = self.gather(slot, shards, where)
        if dissent:
            raise diagnosis.of_replicas(self.subject(where), array, slot.layout, shards, dissent)
        return array

    def gather(self, slot: Slot, shards: Shards, where: Where) -> tuple[Array, Dissent | None]:
        """`assembled`, for a caller that can say more about replicas that differ."""
        if slot in self.kept:
            return self.kept[slot], None
        if slot in self._recent:
            return self._recent[slot], None
        if (array := self._quickly(slot, shards)) is not None:
            return array, None
        if slot.layout.partial:
            return self.summed(slot, shards, where, np.asarray), None
        if slot in self._leaves and (array := self._leaf(slot, shards, where)) is not None:
            self.kept[slot] = array
            return array, None
        try:
            array, dissent = assemble(slot.shape, slot.dtype, slot.layout, shards)
        except ValueError as error:
            raise diagnosis.of_form(self.subject(where), str(error)) from None
        if not dissent:
            self._keep(slot, array)
        return array, dissent

    def summed(self, slot: Slot, shards: Shards, where: Where, of: Callable[..., Array]) -> Array:
        """The sum of a function `of` each of a slot's `terms`."""
        if slot.size > _KEPT and (total := stacks.summed(slot, shards, of)) is not None:
            return total
        return np.asarray(sum(of(self.terms(slot, shards, where))))

    def terms(self, slot: Slot, shards: Shards, where: Where) -> Array:
        """The terms of a slot's pending sum, stacked. There is one if no sum is pending."""
        layout = slot.layout
        stacked = layout.with_dims((layout.partial, *layout.dims))
        if layout.ranges:
            stacked = dataclasses.replace(stacked, ranges=(None, *layout.ranges))
        stack = Slot((stacked.splits[0], *slot.shape), slot.dtype, stacked)
        shards = [None if shard is None else shard[None] for shard in shards]
        return reference.wide(self.assembled(stack, shards, where))

    def moved(self, mark: Moved, held: Held) -> None:
        source, target = mark.reads
        if source.layout.partial:
            whole = stacks.total(source, held[source], _COMBINE[source.layout.reduction])
        else:
            whole = self.kept.get(source)
            if whole is None:
                whole = self._quickly(source, held[source])
        if whole is not None and stacks.holds(target, held[target], whole):
            self._keep(target, whole)
        elif source.layout.partial:
            self._reduced(mark, list(held[source]), held[target])
        else:
            self._copied(mark, held[source], held[target])

    def _copied(self, mark: Moved, before: Shards, after: Shards) -> None:
        source, target = mark.reads
        where = f"A tensor moved for '{mark.cause[0]}'", *mark.cause
        whole = self.assembled(source, before, where)
        if ranks := misplaced(whole, target.layout, after):
            raise diagnosis.of_movement(self.subject(where), whole, target.layout, after, ranks)
        self._keep(target, whole)

    def _quickly(self, slot: Slot, shards: Shards) -> Array | None:
        """`assembled`, if the shards are stacked and plainly in order."""
        if slot.layout.partial:
            return None
        due = self._leaves[slot][1] if slot in self._leaves else shards
        if due is shards:
            array = stacks.whole(slot, shards)
        else:
            array = due if type(due) is np.ndarray and stacks.holds(slot, shards, due) else None
        # A large one is a view, which costs nothing to make again but would pin its buffer.
        if array is not None and array.size <= stacks.MOST_ELEMENTS:
            self._keep(slot, array)
        return array

    def _keep(self, slot: Slot, array: Array) -> None:
        if array.size <= _KEPT:
            self.kept[slot] = array
        else:
            self._recent[slot] = array
            if len(self._recent) > _RECENT:
                del self._recent[next(iter(self._recent))]

    def _leaf(self, slot: Slot, shards: Shards, where: Where) -> Array | None:
        """A leaf's global array, if it is at hand."""
        name, due = self._leaves[slot]
        if due is shards:  # the very result of the last step, which was checked then
            return None
        if not isinstance(due, np.ndarray):
            due = assemble(slot.shape, slot.dtype, slot.layout, due)[0]
        if ranks := misplaced(due, slot.layout, shards):
            subject = self.subject((f"The value of {name} as the step begins", *where[1:]))
            raise diagnosis.of_movement(subject, due, slot.layout, shards, ranks)
        array: Array = due
        return array

    def _reduced(self, mark: Moved, terms: Shards, results: Shards) -> None:
        """A reduction in the order of its groups is exact. Any other must be within rounding."""
        source, target = mark.reads
        where = f"A tensor reduced for '{mark.cause[0]}'", *mark.cause
        layout, boxes = source.layout, source.layout.boxes(source.shape)
        total, combine = np.empty(source.shape, source.dtype), _COMBINE[layout.reduction]
        groups: dict[int, tuple[int, ...]] = {}
        for block, group in pending(layout, terms):
            if (first := groups.setdefault(block, group)) is group:
                place = part(total, boxes[block])
                combine(terms[group[0]], terms[group[1]], out=place)
                for rank in group[2:]:
                    combine(place, terms[rank], out=place)
            elif not all(identical(terms[a], terms[b]) for a, b in zip(first, group)):
                self.terms(source, terms, where)  # which says whose replicas differ
        if not misplaced(total, target.layout, results):
            self._keep(target, total)
            return
        expected, allowed = reference.wide(total), np.zeros(source.shape)
        if is_float(source.dtype) and layout.reduction in ("sum", "prod"):
            sizes = combine.reduce(np.abs(self.terms(source, terms, where)))
            allowed = allowed + reduction_tolerance(len(group), source.dtype).of(sizes)
        actual, dissent = self.gather(target, results, where)
        subject = self.subject(where)
        if dissent:
            truth = expected, allowed
            raise diagnosis.of_replicas(subject, actual, target.layout, results, dissent, truth)
        if difference := compare(reference.wide(actual), expected, allowed)[1]:
            why = _fate_of_terms(difference, source, terms) if layout.reduction == "sum" else ""
            raise diagnosis.of_values(subject, difference, target.layout, why)


def _fate_of_terms(difference: Difference, source: Slot, terms: Shards) -> str:
    """What became of the terms of the first block that is wrong."""
    boxes = source.layout.boxes(source.shape)
    for block, group in pending(source.layout, terms):
        actual, _, allowed, wrong = (
            part(np.broadcast_to(x, source.shape), boxes[block]) for x in difference
        )
        if wrong.any():
            held = {rank: terms[rank][wrong] for rank in group}
            return patterns.cause_among_terms(actual[wrong], held, allowed[wrong])
    return ""
