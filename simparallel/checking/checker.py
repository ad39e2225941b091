"""Runs sharded steps under a LocalCheck, then compares each with an independent unsharded run."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from simparallel import reference
from simparallel.bus import Bus, Shards
from simparallel.checking import audit, chain
from simparallel.checking.batch import BatchedCheck
from simparallel.checking.data import Revealer, generator, is_constant, is_filler, replaceable
from simparallel.checking.result import Report
from simparallel.checking.shards import describe
from simparallel.checking.tolerance import magnitudes
from simparallel.checking.undecided import redrawn
from simparallel.errors import Inconclusive
from simparallel.graph import Graph, Leaf, Node, Result, Value
from simparallel.host.types import Array
from simparallel.judging import diagnosis
from simparallel.judging.compare import compare, within
from simparallel.judging.tolerance import EXACT, Tolerance
from simparallel.planner import PlannedPartition
from simparallel.report import Plan
from simparallel.runtime import Outcome, Stepper

# The reference and the comparisons need about this much memory again as the simulation.
_SPARE_MEMORY = 1.0
# A result that is further off than rounding explains is probed up to this many times. Where
# rounding tips a ReLU or a maximum, a probe tips it the same way about one time in three.
_PROBES, _MARGIN = 48, 8
# A probe that flushes noise to 0 keeps a second copy of the tensors up to this size.
_FLUSHED = 1 << 16
# The kinds of leaves whose values pass from one trace to the next.
_CARRIED = ("input", "state")
_ANY = Tolerance(0.0, np.inf)


class Checker:
    """Checks consecutive steps of one partition. Its caller holds BLAS at one thread.

    With `float64` both sides widen every float. `seed` is that of the random data.
    """

    def __init__(self, partition: PlannedPartition, bus: Bus, *, float64: bool, seed: int) -> None:
        self.stepper = Stepper(partition, bus, float64=float64, observed=True, spare=_SPARE_MEMORY)
        self.graph, self.settings, self.float64 = partition.graph, partition.settings, float64
        self.partition = partition
        self.rng = generator(seed)
        self.local = BatchedCheck(float64=float64)
        self.randomized: list[str] = []
        # The leaves of the first step, which are not widened until they are needed again.
        self.initial: dict[Value, Array] = {}
        # The reference's own leaves for the next step. It never sees a sharded value.
        self.leaves: dict[Value, Array] = {}
        # The shards that the last step wrote to each variable, from which the next must start.
        self._written: dict[Value, Shards] = {}
        # The results whose end-to-end comparison showed nothing, in order.
        self._unproven: dict[str, None] = {}
        # For each role of a result, whether all results so far were zero, infinite or NaN.
        self._silent: dict[str, bool] = {}
        self._evidence = _evidence(self.graph)
        # The steps committed with this graph, and with earlier traces.
        self._steps = self._steps_before = 0

    def load(self, *, randomize: bool | None, positive: bool = False) -> None:
        """Fetch the leaves. Replace all that can be (True), none (False) or the constant ones.

        With `positive`, replacements are positive wherever no operator asks for another range.
        """
        revealer = None
        for leaf in self.graph.leaves:
            array, replace = self._own_values(leaf, randomize)
            if replace:
                revealer = revealer or Revealer(self.graph, self.rng, positive=positive)
                if (drawn := revealer.draw(leaf)) is not None:
                    array = drawn
                    self.randomized.append(leaf.name)
            self._start(leaf.value, leaf.load() if array is None else array)

    def _own_values(self, leaf: Leaf, randomize: bool | None) -> tuple[Array | None, bool]:
        """A leaf's values, if they had to be fetched, and whether to replace them."""
        if leaf.kind == "upstream":
            return np.asarray(self.rng.standard_normal(leaf.value.shape)), False
        if leaf.kind == "copies":
            return audit.confirmed_copies(self.partition, leaf), False
        if randomize:
            return None, replaceable(leaf) or is_filler(leaf)
        array = leaf.load()
        return array, randomize is None and replaceable(leaf) and is_constant(array)

    def _start(self, value: Value, array: Array) -> None:
        self.leaves[value] = held = np.asarray(array, self.stepper.program.leaves[value].dtype)
        self.initial[value] = array if array.dtype == value.dtype else held

    def attempt(self) -> Outcome:
        """Run the next step, checking every leaf, every operator and every move."""
        slots = self.stepper.program.leaves
        due = {
            slots[x.value]: (x.name, self._written.get(x.value, self.leaves[x.value]))
            for x in self.graph.leaves
        }
        self.local.begin_step(due)
        if not self._steps:
            chain.require_faithful(self.stepper.program, self.graph, self.local.step)
            audit.require_as_asked(self.stepper.program, self.graph, self.settings, self.local.step)
        return self.stepper.attempt(self.leaves if self._steps == 0 else {}, self.local)

    def commit(self, outcome: Outcome) -> None:
        """Compare the step's results end to end, and make them the state of the next."""
        self._steps += 1
        with np.errstate(all="ignore"):
            expected = self._advance(self.leaves, None if self.float64 else reference.rounded)
            self._compare(outcome, expected)
        self.local.forget()
        self.stepper.commit(outcome)
        self._trace = outcome.trace

    def report(self) -> Report:
        """Raises Inconclusive if the steps do not show that the sharding is right."""
        reason = self._doubt()
        report = Report(
            verdict="inconclusive" if reason else "checked",
            reason=reason,
            worst_error=self.local.worst,
            steps=self.local.step,
            compared=self.local.compared,
            randomized=tuple(self.randomized),
            trace=self._trace,
            plan=Plan(self.partition),
            devices=self.settings.devices,
            unproven=tuple(self._unproven),
        )
        if reason:
            raise Inconclusive(reason, report=report)
        return report

    def _doubt(self) -> str:
        asked = self.settings.devices_asked
        if self.settings.devices < asked:
            return (
                f"In stand_alone mode the step ran on 1 of the {asked} ranks, so "
                "no sharding was checked."
            )
        silent = [role for role, nothing in self._silent.items() if nothing]
        if silent or not self._silent:
            what = " and ".join(silent) or "result"
            return f"Every {what} is zero, infinite or NaN on both sides, so nothing was shown."
        if self.local.too_coarse:
            node, dtype = self.local.too_coarse
            return f"In {dtype}, rounding could hide a missing term of {node}."
        return ""

    def _advance(self, leaves: dict[Value, Array], adjust: reference.Adjust | None) -> list[Array]:
        """One unsharded step. It writes the new state into `leaves`."""
        results = self.graph.results
        wanted = [result.value for result in results]
        arrays = reference.run(self.graph.nodes, leaves, wanted, adjust, small=self.stepper.small)
        for result, array in zip(results, arrays):
            if result.role == "state":
                leaves[self.graph.state[result.key].value] = array
        return arrays

    def _compare(self, outcome: Outcome, expected: list[Array]) -> None:
        """Allow the sum of all tolerances so far, and then what the step's conditioning adds."""
        local, slots = self.local, self.stepper.program.results
        # How far the probes so far have moved each result.
        spread, probes = [0.0] * len(expected), 0
        carried: dict[Value, float] = {}
        for index, (result, slot) in enumerate(zip(self.graph.results, slots)):
            node, shards = result.value.node, outcome.shards[index]
            where = (result, node.owner, node.phase) if node else (result, "", "forward")
            actual = reference.wide(local.assembled(slot, shards, where))
            error, size = _distance(actual, expected[index])
            scale = max(size, local.scales.get(result.value, 0.0))
            rounding = local.budget * scale + local.floor if actual.dtype.kind == "f" else 0.0
            while not error <= rounding + _MARGIN * spread[index]:
                if probes == _PROBES:
                    allowed = rounding + _MARGIN * spread[index]
                    _, difference = compare(actual, expected[index], allowed)
                    assert difference is not None
                    raise diagnosis.of_values(local.subject(where), difference, slot.layout)
                moved = self._probe(expected, flush=probes % 4 == 3)
                spread = [max(before, now) for before, now in zip(spread, moved)]
                probes += 1
            swamped = error > rounding and _MARGIN * spread[index] >= size
            local.record(0.0 if swamped else error, scale)
            if result.role == "state":
                leaf = self.graph.state[result.key].value
                carried[leaf], self._written[leaf] = scale, shards
            self._note_evidence(index, blank=size == 0, swamped=swamped)
        local.scales.update(carried)

    def _note_evidence(self, index: int, *, blank: bool, swamped: bool) -> None:
        """Note what a result has shown: nothing if it is `blank`, or `swamped` by rounding."""
        result = self.graph.results[index]
        if (blank or swamped) and not _is_incidental(result):
            self._unproven[f"t{describe(result)[1:]}"] = None
        if role := self._evidence.get(index):
            self._silent[role] = blank and self._silent.get(role, True)

    def _probe(self, expected: list[Array], *, flush: bool) -> list[float]:
        """How far each result moves when every operator errs at random within its tolerance.

        With `flush`, elements that are nothing but rounding error become exactly 0. A correct run
        can give that too, random errors never do, and a test such as `norm > 0` tells them apart.
        """
        noise = iter(self._noise() if flush else ())

        def adjust(node: Node, inputs: Sequence[Array], outputs: Sequence[Array]) -> list[Array]:
            found = self._disturbed(node, inputs, outputs)
            return [np.where(next(noise), 0, x).astype(x.dtype) for x in found] if flush else found

        return [_distance(a, b)[0] for a, b in zip(self._repeat(adjust), expected)]

    def _noise(self) -> list[Any]:
        """For each output of each node in turn, the floats that errors move by their own size."""
        calm: deque[Array | None] = deque()
        masks: list[Any] = []

        def note(node: Node, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[Array]:
            outputs = outputs if self.float64 else reference.rounded(node, inputs, outputs)
            calm.extend([x if x.size <= _FLUSHED and not node.op.exact else None for x in outputs])
            return outputs

        def mark(node: Node, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[Array]:
            outputs = self._disturbed(node, inputs, outputs)
            for x in outputs:
                was = calm.popleft()
                masks.append(was is not None and x.dtype.kind == "f" and abs(x - was) > abs(was))
            return outputs

        self._repeat(note)
        self._repeat(mark)
        return masks

    def _repeat(self, adjust: reference.Adjust) -> list[Array]:
        """The results of all unsharded steps so far, run again."""
        leaves = dict(self.initial)
        for _ in range(self._steps):
            found = self._advance(leaves, adjust)
        return found

    def _disturbed(
        self, node: Node, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> list[Array]:
        tolerances = [self.local.tolerances[value] for value in node.outputs]
        if all(allowed is EXACT for allowed in tolerances):
            return list(outputs)
        found = []
        for x, allowed, size in zip(outputs, tolerances, magnitudes(node, inputs, outputs)):
            if allowed is not EXACT:
                # A sum of no terms is exactly 0 in any order.
                bound = np.nan_to_num(allowed.of(np.abs(size)), posinf=0) * (size != 0)
                x = np.asarray(x + bound * self.rng.uniform(-1, 1, x.shape))
            found.append(x)
        for index, value in enumerate(node.outputs):
            if value in self.local.undecided:
                found[index] = redrawn(found[index], self.local.undecided[value], self.rng)
        return found if self.float64 else reference.rounded(node, inputs, found)

    def verified(self) -> dict[tuple[str, str], Array]:
        """The inputs and the state as the last committed step left them, by (kind, name)."""
        found = {x.key: self.leaves[x.value] for x in self.graph.leaves if x.kind in _CARRIED}
        for kind in _CARRIED:
            found |= {(kind, name): x.full() for name, x in self.stepper.held(kind).items()}
        return found

    def resume(self, other: Checker, known: Mapping[tuple[str, str], Array]) -> None:
        """Take over from another trace of the same network, from its last committed step."""
        for leaf in self.graph.leaves:
            self._start(leaf.value, known.get(leaf.key, self.initial[leaf.value]))
        self.randomized, self._silent = other.randomized, other._silent
        self._unproven, self.local.too_coarse = other._unproven, other.local.too_coarse
        self.local.step = self._steps_before = other._steps_before + other._steps
        self.local.worst, self.local.compared = other.local.worst, other.local.compared


def _is_incidental(result: Result) -> bool:
    node = result.value.node
    return result.role in ("guard", "print") or bool(node and not node.inputs)


def _evidence(graph: Graph) -> dict[int, str]:
    """By position, the role of each result that can show that a step computed something.

    A constant cannot. An output that reports on the state, such as a loss scale, must not vouch for
    a loss that is NaN, so it counts only if no other output does, and new state if nothing does.
    """
    kinds = {leaf.value: leaf.kind for leaf in graph.leaves}
    outputs, reports, gradients, state = {}, {}, {}, {}
    for index, result in enumerate(graph.results):
        node, kind = result.value.node, kinds.get(result.value)
        if _is_incidental(result) or (result.role == "output" and kind == "constant"):
            continue
        if result.role == "state":
            state[index] = "new value"
        elif result.role != "output":
            gradients[index] = "gradient"
        elif kind == "state" or (node and node.phase == "update"):
            reports[index] = "output"
        else:
            outputs[index] = "output"
    return (outputs or reports) | gradients or state


def _distance(actual: Array, expected: Array) -> tuple[float, float]:
    """The largest error, infinite where NaN or infinity is not matched, and the largest value."""
    if expected.dtype.kind != "f":
        error = np.abs(actual.astype(float) - expected).max()
        return max(float(error), float((actual != expected).any())), float(expected.any())
    error, size, difference = within(actual, expected, expected, _ANY)
    return np.inf if difference else error, size
