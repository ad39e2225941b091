"""A campaign against a framework: numbered cases that depend only on the seed, and their tally."""

from __future__ import annotations

import contextlib
import functools
import queue
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from simparallel.frameworks import isolation
from simparallel.frameworks.case import Case
from simparallel.frameworks.drawing import DEVICES, Invalid, Scope, draw_case, selected
from simparallel.frameworks.examiner import Examined, Examiner, SeparateRanks
from simparallel.frameworks.framework import FRAMEWORKS, Crashed
from simparallel.testing.cases.draws import Seeded
from simparallel.testing.tally import Counts


@dataclass(frozen=True)
class Failure:
    """A case that gave a wrong result, or that ended the framework's process."""

    index: int
    examined: Examined
    script: str

    @functools.cached_property
    def record(self) -> dict[str, object]:
        case, outcome, cause = self.examined
        return {
            "index": self.index,
            "error": "Mismatch" if outcome.verdict == "failed" else "Crashed",
            "message": outcome.message,
            "operator": case.operators,
            "arguments": case.arguments(),
            "cause": cause,
            "script": self.script,
        }


@dataclass
class Tally(Counts):
    """What cases did, and those that failed or crashed."""

    failures: list[Failure] = field(default_factory=list)
    crashes: list[Failure] = field(default_factory=list)

    def by_cause(self) -> dict[str, list[Failure]]:
        groups: dict[str, list[Failure]] = {}
        for failure in self.failures:
            groups.setdefault(failure.examined.cause, []).append(failure)
        return groups

    def count(self, case: Case, collectives: frozenset[str]) -> None:
        """A case whose results were compared."""
        self.operators.update(sorted({step.operator for step in case.steps}))
        self.collectives.update(sorted(collectives))
        self.communicating += bool(collectives)
        self.splits.update(sorted(set(_splits(case))))
        self.features.update(_features(case))


def _splits(case: Case) -> Iterator[str]:
    for operand in case.operands.values():
        placing = operand.placing
        shapes = placing.on(case.mesh).shapes(operand.array.shape)
        if len(set(shapes)) > 1:
            yield "uneven shards"
        if operand.array.size and any(0 in shape for shape in shapes):
            yield "empty shards"
        if placing != placing.unstrided(case.mesh):
            yield "strided or reordered shards"
        if placing.partial:
            yield f"pending {placing.reduction}"


def _features(case: Case) -> Iterator[str]:
    if case.upstream:
        yield "backward pass"
    if len(case.steps) > 1:
        yield "chain"
    if len(case.mesh.shape) > 1:
        yield "several mesh axes"
    if any(step.in_place for step in case.steps):
        yield "in place"
    if any(step.earlier for step in case.steps):
        yield "after a call with other arguments"


def numbered(scope: Scope, seed: int, index: int) -> Case:
    """Raises Invalid."""
    return draw_case(Seeded(f"{seed}/{index}"), scope, FRAMEWORKS[scope.against].catalogue())


def all_numbered(scope: Scope, seed: int, indices: Sequence[int]) -> dict[int, Case]:
    """Those that are valid."""
    cases = {}
    for index in indices:
        with contextlib.suppress(Invalid):
            cases[index] = numbered(scope, seed, index)
    return cases


def require_operators(scope: Scope) -> None:
    selected(FRAMEWORKS[scope.against].catalogue(), scope.operators)


class Campaign(contextlib.ExitStack):
    """Up to `jobs` threads may call it at once. It owns processes, so use it in a `with`."""

    def __init__(self, scope: Scope, seed: int, known: frozenset[str], jobs: int) -> None:
        super().__init__()
        self.scope, self.seed, self.known = scope, seed, known
        self.framework = framework = FRAMEWORKS[scope.against]
        framework.require_installed()
        isolation.preload([__name__, framework.module("runner"), framework.module("catalogue")])
        separate = self.enter_context(contextlib.closing(SeparateRanks(framework)))
        self._idle: queue.SimpleQueue[Examiner] = queue.SimpleQueue()
        for _ in range(jobs):
            examiner = Examiner(framework, scope.devices or max(DEVICES), separate)
            self.callback(examiner.process.close)
            self._idle.put(examiner)

    def require_operators(self) -> None:
        """Also finds out whether the framework starts at all."""
        with self._examiner() as examiner:
            try:
                examiner.process.call(f"{__name__}:require_operators", self.scope)
            except Crashed as error:
                raise OSError(f"{self.framework.version()} does not start: {error}") from None

    def run(self, indices: Sequence[int], *, stop_early: bool = False) -> Tally:
        """Examine these cases. With `stop_early` the first failure is the last case."""
        tally = Tally()
        with self._examiner() as examiner:
            cases = self._drawn(examiner, indices)
            for index in indices:
                case = cases.get(index)
                verdict = self._attempt(examiner, index, case, tally) if case else "invalid"
                tally.verdicts[verdict] += 1
                if stop_early and tally.failures:
                    break
        return tally

    def shrink(self, failures: list[Failure]) -> Failure:
        """The simplest of some failures of one cause, made simpler still."""
        failure = min(failures, key=lambda x: (len(x.examined.case.steps), len(x.script)))
        with self._examiner() as examiner:
            examined = examiner.shrink(failure.examined)
            return Failure(failure.index, examined, examiner.script(examined.case))

    def _drawn(self, examiner: Examiner, indices: Sequence[int]) -> dict[int, Case]:
        """Drawing runs operators unsharded. If one of them ends the process, only its case goes."""
        cases: dict[int, Case] = {}
        try:
            cases = examiner.process.call(
                f"{__name__}:all_numbered", self.scope, self.seed, indices
            )
        except Crashed:
            for index in indices if len(indices) > 1 else ():
                cases |= self._drawn(examiner, [index])
        return cases

    def _attempt(self, examiner: Examiner, index: int, case: Case, tally: Tally) -> str:
        examined = examiner.examine(case, self.known)
        verdict = examined.outcome.verdict
        if verdict in ("checked", "failed", "known"):
            tally.count(case, examined.outcome.collectives)
        if verdict in ("failed", "crashed"):
            listed = tally.failures if verdict == "failed" else tally.crashes
            listed.append(Failure(index, examined, examiner.script(examined.case)))
        return verdict

    @contextlib.contextmanager
    def _examiner(self) -> Iterator[Examiner]:
        examiner = self._idle.get()
        try:
            yield examiner
        finally:
            self._idle.put(examiner)
