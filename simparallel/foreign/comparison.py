"""Runs the ranks of check_spmd, and holds each of their results against the reference's."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from simparallel.bus import Bus
from simparallel.checking import Report
from simparallel.dtypes import FLOAT32, FLOAT64, is_float, limits
from simparallel.errors import Inconclusive, Mismatch
from simparallel.foreign.narrow import lenient
from simparallel.foreign.problem import Key, Problem, settled
from simparallel.foreign.shards import as_shards
from simparallel.foreign.sides import deal_out, run_rank, run_reference, run_reference_as_given
from simparallel.host.types import Array
from simparallel.judging.copies import Held
from simparallel.judging.diagnosis import Subject
from simparallel.judging.expectation import Disturb, Expectation, Results, coarsest
from simparallel.judging.judge import Finding, Judge
from simparallel.judging.verdicts import decide, require
from simparallel.layout import Layout
from simparallel.layout.mesh import Mesh
from simparallel.layout.names import show_ranks
from simparallel.sharded.array import ShardedArray
from simparallel.tracing.comm import run_ranks

_PHASES = {"output": "forward", "gradient": "backward", "state": "update"}
_REMEDY = 'To tell, let all work follow the dtypes of the inputs, and leave out precision="native".'

ByRank = Mapping[int, Mapping[Key, Any]]


class _Result(NamedTuple):
    held: Held
    layout: Layout
    subject: Subject


class Comparison:
    """One call of check_spmd. `randomized` names the operands whose values were replaced."""

    def __init__(self, problem: Problem, mesh: Mesh, randomized: tuple[str, ...]) -> None:
        self.problem, self.mesh, self.randomized = problem, mesh, randomized
        self.reference = run_reference(problem, float64=True)
        arrays = [operand.array for operand in problem.operands]
        self.expectation = Expectation(self.reference.values, self._rerun, arrays)
        self.narrowest = coarsest(self.reference.dtypes) or FLOAT64

    def check(self, bus: Bus, *, float64: bool) -> Report:
        """Run the ranks, and hold them to the full tolerance of the dtypes they run in."""
        __tracebackhide__ = True
        results = self._run(bus, float64=float64)
        findings: dict[Key, Finding] = {}
        # Parameters whose gradient is rounding noise. Adam divides that by its own size.
        noisy = set()
        # What one result leaves open must not hide what a later one shows.
        doubts = []
        for key in self.reference.values:
            magnified = key.role == "state" and key.name in noisy
            if not float64:
                dtypes = list(self.reference.dtypes)
            elif magnified:
                dtypes = [FLOAT32]
            else:
                dtypes = []
            judge, result = Judge(self.expectation, key, dtypes), self._result(key, results)
            try:
                findings[key] = found = decide(judge, *result, _REMEDY)
            except Inconclusive as doubt:
                doubts.append(str(doubt))
                if key.role == "state" or self.problem.steps > 1:
                    break  # what follows is computed from it
                continue
            except Mismatch as error:
                if float64 or not magnified:
                    raise
                doubts.append(
                    f"{error} But its gradient is only rounding noise, which an optimizer such as "
                    f"Adam magnifies. {_REMEDY}"
                )
                break
            if key.role == "gradient" and found.error and not found.shown:
                noisy.add(key.name)
        report = self._report(findings, bus)
        if reason := doubts[0] if doubts else self._unshown(findings):
            _give_up(report, reason)
        return report

    @np.errstate(all="ignore")
    def check_as_given(self, bus: Bus, report: Report) -> None:
        """Run the ranks in the given dtypes, after the check in float64 that made `report`."""
        __tracebackhide__ = True
        try:
            results = self._run(bus, float64=False)
            gathered = {key: self._result(key, results) for key in self.reference.values}
        except Exception as error:
            note = f"This is the run in the given dtypes ({self.narrowest}). In float64 it passes."
            error.__notes__ = [*getattr(error, "__notes__", ()), note]
            raise
        judges = {key: Judge(self.expectation, key, [self.narrowest]) for key in gathered}
        apart = [
            key
            for key, (held, layout, _) in gathered.items()
            if not judges[key].agrees(held, layout)
        ]
        if not apart:
            return
        try:
            unsharded = run_reference_as_given(self.problem).values
        except Exception:  # as np.linalg does in 16 bits; the reference then excuses nothing
            unsharded = {}
        for key in apart:
            held, layout, subject = gathered[key]
            judge = lenient(judges[key], self.narrowest, unsharded.get(key), len(held))
            what = f"{subject.what}, which is right in float64 but is run in {self.narrowest},"
            require(judge, held, layout, subject._replace(what=what))
        for key in apart:
            if _overflows(gathered[key], self.reference.values[key]):
                _give_up(
                    report,
                    f"{gathered[key].subject.what} is right in float64, but in {self.narrowest} it "
                    "is infinite or NaN, and so is the reference. Use smaller inputs, or check "
                    'with precision="float64".',
                )

    def _rerun(self, disturb: Disturb, *, float64: bool) -> Results:
        return run_reference(self.problem, disturb, float64=float64).values

    def _run(self, bus: Bus, *, float64: bool) -> ByRank:
        deal = deal_out(self.problem, self.reference, float64=float64)
        results = run_ranks(partial(run_rank, self.problem, deal), self.mesh, bus)
        return dict(zip(sorted(self.mesh.ranks), results))

    def _name(self, key: Key) -> str:
        if key.role == "gradient":
            return f"The gradient of {key.name}"
        if key.role == "state":
            return f"The new value of {key.name}"
        return "The output" if list(self.reference.layouts) == [0] else f"Output {key.name!r}"

    def _result(self, key: Key, results: ByRank) -> _Result:
        """One result's shards. Raises Mismatch if one is missing or has too coarse a dtype."""
        __tracebackhide__ = True
        step, what = key.step, self._name(key)
        if self.problem.steps > 1:
            what += f" at step {step}"
        layout = self._layout(key, results)
        if absent := sorted(rank for rank in layout.ranks if key not in results[rank]):
            raise Mismatch(
                f"{what} is missing on {show_ranks(absent)}.", ranks=tuple(absent), step=step
            )
        held = as_shards({rank: results[rank][key] for rank in sorted(layout.ranks)}, what)
        given = coarsest([self.narrowest, self.reference.values[key].dtype])
        found = coarsest([shard.dtype for shard in held.values()])
        if given and found and limits(found)[0] > limits(given)[0]:
            raise Mismatch(
                f"{what} is {found}, but the reference and its inputs are at least {given}.",
                ranks=tuple(held),
                step=step,
                cause="dtype",
            )
        return _Result(held, layout, Subject(what, phase=_PHASES[key.role], step=step))

    def _layout(self, key: Key, results: ByRank) -> Layout:
        reference = self.reference
        if key.role == "output":
            return reference.layouts[key.name]
        shape = reference.values[key].shape
        for x in self.problem.operands:
            if x.name in (key.name, reference.follows.get(key.name)) and x.array.shape == shape:
                return settled(x.layout)
        # Such state as a step counter is whole, on the ranks that have an optimizer.
        holders = [rank for rank, found in results.items() if key in found] or list(results)
        return Layout(tuple(holders), ((),) * len(shape))

    def _report(self, findings: Mapping[Key, Finding], bus: Bus) -> Report:
        names = [self._name(key) for key, finding in findings.items() if not finding.shown]
        return Report(
            verdict="checked",
            reason="",
            worst_error=max([finding.error for finding in findings.values()], default=0.0),
            steps=self.problem.steps,
            compared=len(findings),
            randomized=self.randomized,
            trace=tuple(bus.trace),
            devices=self.mesh.size,
            unproven=tuple(dict.fromkeys(name[0].lower() + name[1:] for name in names)),
        )

    def _unshown(self, findings: Mapping[Key, Finding]) -> str:
        """Why results that all agree prove nothing, or ""."""
        shown = {"output": False}
        for key, finding in findings.items():
            if key.role != "state":
                shown[key.role] = shown.get(key.role, False) or finding.shown
        if silent := " and ".join(role for role, any_shown in shown.items() if not any_shown):
            return (
                f"Every {silent} is zero, infinite, NaN or lost in rounding, so nothing was shown."
            )
        for key, finding in findings.items():
            expected = self.reference.values[key]
            if not finding.shown and np.isnan(expected).any():
                return f"{self._name(key)} is NaN in the reference too, so it was not checked."
            if finding.coarse:
                return (
                    f"In 16 bits, rounding could hide one rank's share of {key.role} "
                    f"{key.name!r}. {_REMEDY}"
                )
        return ""


def _overflows(result: _Result, expected: Array) -> bool:
    """Whether a result is infinite or NaN where its dtype could hold the right value."""
    dtype = next(iter(result.held.values())).dtype
    if not is_float(dtype):
        return False
    shards = [result.held.get(rank) for rank in range(max(result.held) + 1)]
    actual = ShardedArray(expected.shape, FLOAT64, result.layout, shards).full()
    return bool(np.any(~np.isfinite(actual) & (np.abs(expected) <= limits(dtype)[2])))


def _give_up(report: Report, reason: str) -> NoReturn:
    __tracebackhide__ = True
    report = dataclasses.replace(report, verdict="inconclusive", reason=reason)
    raise Inconclusive(reason, report=report)
