"""Checks each operator on the inputs that it actually had, so that tolerances never add up."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from simparallel import reference
from simparallel.bus import Shards
from simparallel.checking import diagnosis
from simparallel.checking.compare import compare, identical, within
from simparallel.checking.shards import ShardCheck, Where
from simparallel.checking.tolerance import (
    EXACT,
    Tolerance,
    could_hide_a_term,
    magnitudes,
    reduction_tolerance,
    tolerance,
)
from simparallel.graph import Node, Value
from simparallel.graph.dtypes import FLOAT64, DType, is_float
from simparallel.host.buffers import Array, Buffers
from simparallel.layout import ways
from simparallel.planner.program import Finished, Slot

# A large result is judged in bands of about this many elements, whose temporaries stay in cache.
_BAND = 1 << 14

# For each output, the largest error and the largest sum of terms.
Errors = list[tuple[float, float]]


class LocalCheck(ShardCheck):
    """The observer of a run. It also gathers what the end-to-end comparison needs."""

    def __init__(self, buffers: Buffers) -> None:
        super().__init__(buffers)
        self.worst = 0.0
        self.compared = 0
        # The sums of every relative tolerance and of every floor so far.
        self.budget = self.floor = 0.0
        self.tolerances: dict[Value, Tolerance] = {}
        # The size of the largest sum of terms behind each value.
        self.scales: dict[Value, float] = {}
        # The first node in which rounding could hide a term, and the dtype that it rounds to.
        self.too_coarse: tuple[Node, DType] | None = None

    def finished(self, mark: Finished, shards: list[Shards]) -> None:
        node, slots = mark.node, mark.reads
        op, count, where = node.op, len(node.inputs), (node, node.owner, node.phase)
        inputs = [reference.wide(self.whole(*x, where)) for x in zip(slots[:count], shards)]
        # A linear operator that works on pending sums rounds every rank's term.
        pending = max([ways(slot.layout.partial) for slot in slots[:count]], default=1)
        allowed = [EXACT] * len(node.outputs) if op.exact else self._tolerances(mark, pending)
        sizes = None
        if pending > 1:
            if op.exact and is_float(slots[-1].dtype):  # but the sum may be carried out after it
                allowed = [reduction_tolerance(pending, slots[-1].dtype)] * len(allowed)
            terms = [self.terms(*x, where) for x in zip(slots[:count], shards)]
            sizes = reference.evaluate(node, [np.abs(stack).sum(0) for stack in terms])
        held = list(zip(slots[count:], shards[count:]))
        errors = None
        if sizes is None and (rows := _band_rows(node)):
            errors = self._in_bands(node, inputs, held, allowed, rows, where)
        errors = errors or self._at_once(node, inputs, held, allowed, sizes, where)
        if node.phase == "forward" and held[0][0].dtype != FLOAT64 and allowed[0] is not EXACT:
            # Terms can cancel so far that the bound is as large as what is left of them.
            size = np.abs(reference.wide(self.whole(*held[0], where))).max()
            if 0 < size <= 4 * allowed[0].relative * errors[0][1]:
                self.too_coarse = self.too_coarse or (node, held[0][0].dtype)
        inherited = 0.0
        if op.exact or op.additive or node.phase == "update":
            inherited = max([self.scales.get(value, 0.0) for value in node.inputs], default=0.0)
        for value, (slot, _), bound, (error, scale) in zip(node.outputs, held, allowed, errors):
            # Among subnormal numbers the floor can hide a term, however small `relative` is.
            if 0 < scale <= bound.floor * node.rule.terms and slot.dtype != FLOAT64:
                self.too_coarse = self.too_coarse or (node, slot.dtype)
            self.tolerances[value], self.scales[value] = bound, max(scale, inherited)
            self.budget, self.floor = self.budget + bound.relative, self.floor + bound.floor
            self.record(error, scale)

    def record(self, error: float, scale: float) -> None:
        self.compared += 1
        if scale:
            self.worst = max(self.worst, error / scale)

    def _tolerances(self, mark: Finished, pending: int) -> list[Tolerance]:
        node, rule = mark.node, mark.node.rule
        terms, dtypes = rule.terms, tuple([slot.dtype for slot in mark.reads])
        summed = rule.reduced + rule.coupled
        workers = math.prod([ways(x) for f, x in mark.placement.axes.items() if f in summed])
        found = []
        for dtype in dtypes[len(node.inputs) :]:
            bound = tolerance(terms, node.op.roundings, dtype, dtypes, workers)
            if pending > 1 and bound is not EXACT:
                bound = Tolerance(bound.relative * pending, bound.floor * pending)
            if not self.too_coarse and could_hide_a_term(terms, bound):
                self.too_coarse = node, dtype
            found.append(bound)
        return found

    def _at_once(
        self,
        node: Node,
        inputs: list[Array],
        held: list[tuple[Slot, Shards]],
        allowed: list[Tolerance],
        sizes: Sequence[Array] | None,
        where: Where,
    ) -> Errors:
        outputs, errors = reference.evaluate(node, inputs), []
        for index, ((slot, shards), expected, bound) in enumerate(zip(held, outputs, allowed)):
            stored, dissent = self.gather(slot, shards, where)
            actual, error, scale, difference = reference.wide(stored), 0.0, 0.0, None
            if bound is not EXACT:
                sizes = sizes or magnitudes(node, inputs, outputs)
                error, scale, difference = within(actual, expected, sizes[index], bound, slot.dtype)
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

    def _in_bands(
        self,
        node: Node,
        inputs: list[Array],
        held: list[tuple[Slot, Shards]],
        allowed: list[Tolerance],
        rows: int,
        where: Where,
    ) -> Errors | None:
        """`_at_once` without large temporaries. None leaves anything amiss to be found there."""
        actuals, dissents = zip(*[self.gather(*pair, where) for pair in held])
        if any(dissents) or any(bound is EXACT for bound in allowed):
            return None
        lead, errors = node.rule.outputs[0][0], [(0.0, 0.0)] * len(held)
        cut = [dims[:1] == lead for dims in node.rule.inputs]
        for start in range(0, len(actuals[0]), rows):
            band = slice(start, start + rows)
            given = [x[band] if leads else x for x, leads in zip(inputs, cut)]
            found = node.op.reference(*given)
            outputs = [
                np.asarray(x, float) for x in (found if isinstance(found, tuple) else [found])
            ]
            if [x.shape for x in outputs] != [x[band].shape for x in actuals]:
                return None
            for index, size in enumerate(magnitudes(node, given, outputs)):
                actual, dtype = reference.wide(actuals[index][band]), held[index][0].dtype
                error, scale, wrong = within(actual, outputs[index], size, allowed[index], dtype)
                if wrong:
                    return None
                errors[index] = max(errors[index][0], error), max(errors[index][1], scale)
        return errors


def _band_rows(node: Node) -> int:
    """How many rows of a large result make a band; 0 unless each row depends on its own alone."""
    shape, op, rule = node.outputs[0].shape, node.op, node.rule
    if math.prod(shape) < 8 * _BAND or op.exact or op.linear or op.positional or rule.tied:
        return 0
    lead = rule.outputs[0][0]
    free = lead not in "1" + rule.reduced + rule.coupled + rule.whole
    leads = all(dims[:1] == lead for dims in rule.outputs)
    if not (free and leads) or any(lead in dims[1:] for dims in rule.inputs):
        return 0
    fed = any(dims[:1] == lead for dims in rule.inputs)
    return fed and max(1, _BAND // math.prod(shape[1:]))
