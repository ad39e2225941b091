"""Checks each operator on the inputs that it actually had, so that tolerances never add up."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from simparallel import reference
from simparallel.checking import bands
from simparallel.checking.bands import Errors
from simparallel.checking.products import least_magnitudes
from simparallel.checking.shards import ShardCheck, Where
from simparallel.checking.tolerance import (
    could_hide_a_term,
    magnitudes,
    reduction_tolerance,
    tolerance,
)
from simparallel.checking.undecided import undecided
from simparallel.dtypes import FLOAT64, DType, is_float
from simparallel.graph import Node, Value
from simparallel.host.types import Array
from simparallel.judging import diagnosis
from simparallel.judging.compare import compare, identical, within
from simparallel.judging.tolerance import EXACT, Tolerance
from simparallel.layout import ways
from simparallel.planner.program import Finished, Slot
from simparallel.runtime.executor import Held


class LocalCheck(ShardCheck):
    """Judges nodes, and gathers what the end-to-end comparison needs."""

    def __init__(self, *, float64: bool) -> None:
        """`float64` says that the program has no narrower float."""
        super().__init__()
        self._float64 = float64
        self.worst = 0.0
        self.compared = 0
        # The sums of every relative tolerance and of every floor so far.
        self.budget = self.floor = 0.0
        self.tolerances: dict[Value, Tolerance] = {}
        # The size of the largest sum of terms behind each value, or for a large product less.
        self.scales: dict[Value, float] = {}
        # The elements of a value of which rounding decides whether they are NaN or infinite.
        self.undecided: dict[Value, Array] = {}
        # The first node in which rounding could hide a term, and the dtype that it rounds to.
        self.too_coarse: tuple[Node, DType] | None = None

    def finished(self, mark: Finished, held: Held) -> None:
        """Compare a node's outputs with the reference's, on the inputs that it had."""
        node, slots = mark.node, mark.outputs
        where = node, node.owner, node.phase
        inputs, pending = [], False
        for slot in mark.inputs:
            if slot in self.kept:
                inputs.append(self.kept[slot])
            else:
                inputs.append(self.assembled(slot, held[slot], where))
                pending = pending or bool(slot.layout.partial)
        if not self._float64:
            inputs = [reference.wide(x) for x in inputs]
        allowed, sizes, errors = self._tolerances(mark), None, None
        if pending:
            allowed, sizes = self._on_terms(mark, held, allowed, where)
        elif slots[0].size >= bands.LARGE * bands.BAND:
            errors = self._in_bands(mark, inputs, held, allowed, where)
        if errors is None:
            errors = self._at_once(node, inputs, slots, held, allowed, sizes, where)
        if not (self._float64 or self.too_coarse):
            self._note_coarseness(node, slots, held, allowed, errors, where)
        self._note(node, allowed, errors)

    def _in_bands(
        self,
        mark: Finished,
        inputs: list[Array],
        held: Held,
        allowed: list[Tolerance],
        where: Where,
    ) -> Errors | None:
        """None if the node cannot be judged a band at a time, or if anything is amiss."""
        banding = bands.banding(mark.node)
        if not banding:
            return None
        actuals = []
        for slot in mark.outputs:
            actual, dissent = self.gather(slot, held[slot], where)
            if dissent:
                return None
            actuals.append(actual)
        return bands.errors(mark.node, inputs, actuals, allowed, banding)

    def _note(self, node: Node, allowed: Sequence[Tolerance], errors: Errors) -> None:
        """Add a node's bounds to the step's. One that passes errors on inherits their scale."""
        op, scales, inherited = node.op, self.scales, 0.0
        if op.exact or op.additive or node.phase == "update":
            for value in node.inputs:
                if value in scales and scales[value] > inherited:
                    inherited = scales[value]
        for index, value in enumerate(node.outputs):
            bound, (error, scale) = allowed[index], errors[index]
            self.tolerances[value] = bound
            scales[value] = inherited if inherited > scale else scale
            self.budget += bound.relative
            self.floor += bound.floor
            self.record(error, scale)

    def record(self, error: float, scale: float) -> None:
        self.compared += 1
        if scale and error / scale > self.worst:
            self.worst = error / scale

    def _tolerances(self, mark: Finished) -> list[Tolerance]:
        if mark.node.op.exact:
            return [EXACT] * len(mark.outputs)
        terms, roundings, found = mark.node.rule.terms, mark.node.op.roundings, []
        dtypes = (FLOAT64,) if self._float64 else tuple([slot.dtype for slot in mark.reads])
        for slot in mark.outputs:
            bound = tolerance(terms, roundings, slot.dtype, dtypes, mark.placement.sharers)
            if could_hide_a_term(terms, bound):
                self.too_coarse = self.too_coarse or (mark.node, slot.dtype)
            found.append(bound)
        return found

    def _on_terms(
        self, mark: Finished, held: Held, allowed: list[Tolerance], where: Where
    ) -> tuple[list[Tolerance], Sequence[Array]]:
        """The tolerances and magnitudes of a linear operator that rounds every rank's term."""
        node, slots, last = mark.node, mark.inputs, mark.outputs[-1].dtype
        pending = max([ways(slot.layout.partial) for slot in slots])
        if not node.op.exact:
            allowed = [
                x if x is EXACT else Tolerance(x.relative * pending, x.floor * pending)
                for x in allowed
            ]
            for bound, slot in zip(allowed, mark.outputs):
                if could_hide_a_term(node.rule.terms, bound):
                    self.too_coarse = self.too_coarse or (node, slot.dtype)
        elif is_float(last):  # it is exact, but the sum may be carried out after it
            allowed = [reduction_tolerance(pending, last)] * len(allowed)
        sizes = [self.summed(slot, held[slot], where, np.abs) for slot in slots]
        return allowed, reference.evaluate(node, sizes)

    def _note_coarseness(
        self,
        node: Node,
        slots: list[Slot],
        held: Held,
        allowed: Sequence[Tolerance],
        errors: Errors,
        where: Where,
    ) -> None:
        """Notice where the values, in a dtype narrower than float64, let a fault hide."""
        if node.phase == "forward" and slots[0].dtype != FLOAT64 and allowed[0] is not EXACT:
            # Terms can cancel so far that the bound is as large as what is left of them.
            size = np.abs(reference.wide(self.assembled(slots[0], held[slots[0]], where))).max()
            if 0 < size <= 4 * allowed[0].relative * errors[0][1]:
                self.too_coarse = node, slots[0].dtype
        for slot, bound, (_, scale) in zip(slots, allowed, errors):
            # Among subnormal numbers the floor can hide a term, however small `relative` is.
            if 0 < scale <= bound.floor * node.rule.terms and slot.dtype != FLOAT64:
                self.too_coarse = self.too_coarse or (node, slot.dtype)

    def _at_once(
        self,
        node: Node,
        inputs: list[Array],
        slots: list[Slot],
        held: Held,
        allowed: Sequence[Tolerance],
        sizes: Sequence[Array] | None,
        where: Where,
    ) -> Errors:
        outputs, errors = reference.evaluate(node, inputs), []
        # In a narrower dtype the true sizes are needed, since they say whether it is too coarse.
        least = least_magnitudes(node, inputs, outputs) if self._float64 and not sizes else None
        for index, slot in enumerate(slots):
            shards, expected, bound = held[slot], outputs[index], allowed[index]
            stored, dissent = self.gather(slot, shards, where)
            actual = stored if self._float64 else reference.wide(stored)
            if least is not None and bound is not EXACT and not dissent:
                error, scale, difference = within(actual, expected, least, bound)
                if not difference:
                    return [(error, scale)]
            error, scale, difference = 0.0, 0.0, None
            if bound is not EXACT:
                sizes = sizes or magnitudes(node, inputs, outputs)
                error, scale, difference = within(actual, expected, sizes[index], bound, slot.dtype)
                if difference:
                    elements = undecided(node, inputs, index, difference, bound.relative)
                    if elements is not None:
                        value, difference = node.outputs[index], None
                        self.undecided[value] = elements | self.undecided.get(value, False)
            elif not identical(actual, expected):
                error, difference = compare(actual, expected, 0)
            if dissent:
                truth = expected, bound.of(np.abs(sizes[index])) if sizes else 0
                subject = self.subject(where)
                raise diagnosis.of_replicas(subject, stored, slot.layout, shards, dissent, truth)
            if difference:
                raise diagnosis.of_values(self.subject(where), difference, slot.layout)
            errors.append((error, scale))
        return errors
