"""Runs sharded steps under a LocalCheck, then compares each with an independent unsharded run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from simparallel import reference
from simparallel.bus import Bus
from simparallel.checking import diagnosis
from simparallel.checking.compare import compare
from simparallel.checking.data import Revealer, is_constant, replaceable
from simparallel.checking.diagnosis import Subject
from simparallel.checking.local import LocalCheck
from simparallel.checking.tolerance import EXACT, largest_finite, magnitudes
from simparallel.checking.verdict import Report
from simparallel.errors import Inconclusive
from simparallel.graph import Node, Result, Value
from simparallel.graph.dtypes import is_float
from simparallel.host.buffers import Array
from simparallel.host.threads import single_threaded_blas
from simparallel.planner import Plan
from simparallel.runtime import Outcome, Stepper

# The reference and the comparisons need about this much memory again as the simulation.
_SPARE_MEMORY = 1.0
# An ill-conditioned step is probed up to this many times. One probe's effect on an element is
# about normal, so the chance that all of them fall under 1/_MARGIN of a typical one is 1e-8.
_PROBES, _MARGIN = 8, 8


class Checker:
    """Checks consecutive steps of one plan."""

    def __init__(self, plan: Plan, bus: Bus, *, float64: bool, seed: int) -> None:
        self.stepper = Stepper(plan, bus, float64=float64, observed=True, spare=_SPARE_MEMORY)
        self.graph, self.float64 = self.stepper.graph, float64
        self.rng = np.random.default_rng(seed)
        self.local = LocalCheck()
        self.randomized: list[str] = []
        self.initial: dict[Value, Array] = {}
        # The reference's own leaves for the next step. It never sees a sharded value.
        self.leaves: dict[Value, Array] = {}
        self._silent: dict[str, bool] = {}
        self._steps = 0

    def load(self, randomize: bool | None, positive: bool = False) -> None:
        """Fetch the leaves. Replace all that can be (True), none (False) or the constant ones."""
        revealer = None
        for leaf in self.graph.leaves:
            array = None
            if leaf.kind == "upstream":
                array = np.asarray(self.rng.standard_normal(leaf.value.shape))
            elif randomize is not False and replaceable(leaf):
                array = None if randomize else leaf.load()
                if array is None or is_constant(array):
                    revealer = revealer or Revealer(self.graph, self.rng, positive)
                    if (drawn := revealer.draw(leaf)) is not None:
                        array = drawn
                        self.randomized.append(leaf.name)
            array = leaf.load() if array is None else array
            self.initial[leaf.value] = (
                array if self.float64 else array.astype(leaf.value.dtype, copy=False)
            )
        self.leaves = dict(self.initial)

    def attempt(self) -> Outcome:
        """Run the next step, checking every operator and every move."""
        self.local.begin_step()
        with np.errstate(all="ignore"):
            return self.stepper.attempt(self.initial if self._steps == 0 else {}, self.local)

    def commit(self, outcome: Outcome) -> None:
        """Compare the step's results end to end, and make them the state of the next."""
        self.stepper.bus.buffers.release()
        self._steps += 1
        with np.errstate(all="ignore"), single_threaded_blas:
            expected = self._advance(self.leaves, None if self.float64 else reference.rounded)
            self._compare(outcome, expected)
        self.stepper.commit(outcome)
        self._trace = outcome.trace

    def report(self) -> Report:
        """Raises Inconclusive if the steps proved nothing."""
        silent = [role for role, nothing in self._silent.items() if nothing]
        reason = ""
        if silent or not self._silent:
            what = " and ".join(silent) or "result"
            reason = f"Every {what} is zero, infinite or NaN on both sides, so nothing was shown."
        elif node := self.local.too_coarse:
            reason = f"In 16 bits, rounding could hide a missing term of {node}."
        report = Report(
            "inconclusive" if reason else "checked",
            reason,
            self.local.worst,
            self.local.step,
            self.local.compared,
            tuple(self.randomized),
            self._trace,
            self.stepper.plan,
        )
        if silent or not self._silent:
            raise Inconclusive(reason, report=report)
        return report

    def _advance(self, leaves: dict[Value, Array], adjust: reference.Adjust | None) -> list[Array]:
        """One unsharded step. It writes the new state into `leaves`."""
        results = self.graph.results
        arrays = reference.run(self.graph.nodes, leaves, [x.value for x in results], adjust)
        for result, array in zip(results, arrays):
            if result.role == "state":
                leaves[self.graph.state[result.key].value] = array
        return arrays

    def _compare(self, outcome: Outcome, expected: list[Array]) -> None:
        """Allow the sum of all tolerances so far, and then what the step's conditioning adds."""
        local = self.local
        spread, probes = [0.0] * len(expected), 0
        carried: dict[Value, float] = {}
        for index, (result, slot) in enumerate(
            zip(self.graph.results, self.stepper.program.results)
        ):
            subject = _subject(result, local.step)
            actual = reference.wide(local.whole(slot, outcome.results[index]._shards, *subject[:3]))
            size = largest_finite(np.abs(expected[index]))
            scale = max(size, local.scales.get(result.value, 0.0))
            while True:
                allowed = local.budget * scale + _MARGIN * spread[index]
                error, difference = compare(actual, expected[index], allowed)
                if difference is None:
                    break
                if probes == _PROBES:
                    raise diagnosis.of_values(subject, difference, slot.layout)
                spread, probes = list(map(max, spread, self._probe(expected))), probes + 1
            local.record(error, scale)
            if result.role == "state":
                carried[self.graph.state[result.key].value] = scale
            elif result.role != "guard":
                self._note_silence(result, expected[index], size)
        local.scales.update(carried)

    def _note_silence(self, result: Result, expected: Array, size: float) -> None:
        """Outputs must show something, and so must gradients, unless zero by definition."""
        node = result.value.node
        if node is None or node.inputs:
            role = "output" if result.role == "output" else "gradient"
            self._silent[role] = self._silent.get(role, True) and size == 0

    def _probe(self, expected: list[Array]) -> list[float]:
        """How far each result moves when every operator errs at random within its tolerance."""

        def disturb(
            node: Node, inputs: Sequence[Array], outputs: Sequence[Array]
        ) -> Sequence[Array]:
            tolerances = [self.local.tolerances[value] for value in node.outputs]
            if all(allowed is EXACT for allowed in tolerances):
                return outputs
            return [
                x
                if allowed is EXACT
                else x
                + np.nan_to_num(allowed.of(size), posinf=0) * self.rng.uniform(-1, 1, x.shape)
                for x, allowed, size in zip(outputs, tolerances, magnitudes(node, inputs, outputs))
            ]

        leaves = dict(self.initial)
        for _ in range(self._steps):
            found = self._advance(leaves, disturb)
        return [
            largest_finite(np.abs(a - b)) if is_float(a.dtype) else 0.0
            for a, b in zip(found, expected)
        ]

    def verified(self) -> dict[tuple[str, str], Array]:
        """The inputs and the state as the last committed step left them, by (kind, name)."""
        held = [
            (x, self.stepper.holds(x)) for x in self.graph.leaves if x.kind in ("input", "state")
        ]
        return {x[:2]: array.full() if array else self.initial[x.value] for x, array in held}

    def resume(self, other: Checker, known: Mapping[tuple[str, str], Array]) -> None:
        """Take over from another trace of the same network, whose last attempt is dropped."""
        for leaf in self.graph.leaves:
            self.initial[leaf.value] = known.get(leaf[:2], self.initial[leaf.value])
        self.leaves = dict(self.initial)
        self.randomized, self._silent = other.randomized, other._silent
        self.local.step = other.local.step - 1
        self.local.worst, self.local.compared = other.local.worst, other.local.compared


def _subject(result: Result, step: int) -> Subject:
    node = result.value.node
    what = {
        "grad": f"The gradient of {result.key}",
        "input_grad": f"The gradient of input {result.key}",
        "state": f"The new value of {result.key}",
    }.get(result.role, f"The {result.role} {result.key}")
    return Subject(what, node.owner if node else "", node.phase if node else "forward", step)
