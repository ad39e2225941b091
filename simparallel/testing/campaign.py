"""A fuzzing campaign: numbered cases that depend on nothing but their seed, and their tally."""

from __future__ import annotations

import math
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from simparallel.checking import Report
from simparallel.errors import Mismatch, StrategyError
from simparallel.graph import Graph
from simparallel.host import collector
from simparallel.host.threads import single_threaded_blas
from simparallel.testing import coverage
from simparallel.testing.cases import Case, build, catalogue, products, scales, setting
from simparallel.testing.cases.case import attempt
from simparallel.testing.cases.draws import Replayed, Seeded, Source, Tape
from simparallel.testing.derivatives import compare_with_differences
from simparallel.testing.tally import Counts

KINDS = ("operator", "network", "illegal")
_CYCLE = (*KINDS[:2] * 10, *[KINDS[1]] * 4, KINDS[2])
# One network in a cycle is left to the search, which can take seconds on more operators than this.
_SEARCHED = 3
# One case in a cycle is a large product, which costs as much as several others.
_PRODUCT = 3
# One network in a cycle shares a weight, unless the options would have that refused or searched.
_SHARED_WEIGHT, _HARMLESS = 5, {"rules", "devices", "precision"}
# An operator comes up about once in 500 cases, too seldom to leave its kind of data to chance.
_DATA_IN_TURN = (setting.DATA, ("tied",), ("not finite", "masked"), ("magnitude", "integers"))
# Finite differences judge gradient rules, which are alike at every size. On larger tensors than
# this they took a third of a campaign's time.
_DIFFERENCED = 1 << 13


@dataclass(frozen=True)
class Failure:
    """A case that went wrong. `script` is empty if the case could not even be built."""

    index: int
    error: str
    message: str
    operator: str
    script: str


@dataclass
class Tally(Counts):
    """What cases did, and those that went wrong."""

    failures: list[Failure] = field(default_factory=list)
    # Of the small cases that have gradients, whether finite differences could confirm them.
    confirmed: Counter[bool] = field(default_factory=Counter)

    def count(self, case: Case, report: Report) -> None:
        self.verdicts[report.verdict] += 1
        self.communicating += bool(report.trace)
        self.collectives.update({event.kind for event in report.trace})
        self.operators.update({node.kind for node in report.plan.partition.graph.nodes})
        self.splits.update(coverage.split_kinds(report))
        self.features.update(coverage.features(case, report))


@dataclass(frozen=True)
class Campaign:
    """Case `index` is the same in any process. `options` are keywords of `sp.check`."""

    seed: int = 0
    operators: tuple[str, ...] | None = None
    kinds: tuple[str, ...] = KINDS
    dtype: Any = None
    options: Mapping[str, Any] = field(default_factory=dict)

    def case(self, index: int) -> Case:
        return self._build(index, self._source(index))

    def run(self, indices: Iterable[int], stop_early: bool = False) -> Tally:
        """Check these cases. With `stop_early` the first failure is the last case."""
        tally = Tally()
        for index in indices:
            with collector.paused(), single_threaded_blas:
                failure = self._attempt(index, self._source(index), tally)
            if failure:
                tally.verdicts["failed"] += 1
                tally.failures.append(failure)
                if stop_early:
                    break
        return tally

    def shrink(self, failure: Failure, attempts: int = 600) -> Failure:
        """A simpler case that fails with the same kind of error."""
        source = self._source(failure.index)
        self._attempt(failure.index, source, Tally())
        tape, improved = source.tape, True
        tried = set()
        while improved and attempts > 0:
            improved = False
            edits = _edits(tape)
            while attempts > 0 and (edit := next(edits, None)) is not None:
                if (key := repr(edit)) in tried:
                    continue
                tried.add(key)
                attempts -= 1
                replay = Replayed(edit)
                found = self._attempt(failure.index, replay, Tally())
                if found and found.error == failure.error and _size(replay.tape) < _size(tape):
                    failure, tape[:], improved = found, replay.tape, True
        return failure

    def _source(self, index: int) -> Seeded:
        return Seeded(f"{self.seed}/{index}")

    def _build(self, index: int, draw: Source) -> Case:
        kinds = catalogue.enrolled(self.operators)
        cycle = [kind for kind in _CYCLE if kind in self.kinds]
        if all(kind.follows for kind in kinds):
            cycle = [kind for kind in cycle if kind != "illegal"] or cycle
        rounds, place = divmod(index, len(cycle))
        if cycle[place] == "network":
            if place == 1 and not self.options.keys() & {"mode", "strategies"}:
                searched = {"mode": "auto_parallel", **self.options}
                return build.network(draw, kinds, searched, self.dtype, _SEARCHED)
            large = [kind for kind in products.SAMPLES if kind in kinds]
            if place == _PRODUCT and large and "operator" in self.kinds:
                return build.product(
                    draw, draw.choice([large[0], *large]), self.options, self.dtype
                )
            free = self.operators is None and self.options.get("rules", "any") == "any"
            if place == _SHARED_WEIGHT and free and self.options.keys() <= _HARMLESS:
                return build.shared_weight(draw, self.options, self.dtype)
            return build.network(draw, kinds, self.options, self.dtype, max_elements=scales.LARGEST)
        if cycle[place] == "illegal":
            return build.illegal(draw, kinds, self.options)
        # Single operators take turns, so that a short campaign reaches them all.
        turn = rounds * cycle.count("operator") + cycle[:place].count("operator")
        visit, number = divmod(turn, len(kinds))
        data = _DATA_IN_TURN[(visit + number) % len(_DATA_IN_TURN)]
        kind = kinds[-1 - number]
        return build.single(draw, (kind,), self.options, self.dtype, scales.LARGEST, data)

    def _attempt(self, index: int, draw: Source, tally: Tally) -> Failure | None:
        case = None
        try:
            case = self._build(index, draw)
            if not case.illegal:
                report = attempt(case)
                graph = report.plan.partition.graph
                confirmed = compare_with_differences(graph) if _is_small(graph) else None
                tally.count(case, report)
                if confirmed is not None:
                    tally.confirmed[confirmed] += 1
                return None
            try:
                attempt(case)
            except StrategyError:
                tally.verdicts["refused"] += 1
                return None
            raise AssertionError(f"An illegal strategy was accepted: {case.illegal}.")
        except Exception as error:
            told = isinstance(error, AssertionError | StrategyError) and error.args
            message = str(error) if told else "".join(traceback.format_exception(error, limit=-4))
            operator = error.operator if isinstance(error, Mismatch) else ""
            script = case.script() if case else ""
            return Failure(index, type(error).__name__, message, operator, script)


def _is_small(graph: Graph) -> bool:
    values = [x for node in graph.nodes for x in (*node.inputs, *node.outputs)]
    return all(math.prod(x.shape) <= _DIFFERENCED for x in values)


def _size(tape: Tape) -> tuple[int, int, int]:
    return len(tape), sum(choice > 0 for part in tape for choice in part), sum(map(sum, tape))


def _edits(tape: Tape) -> Iterator[Tape]:
    """Simpler tapes: fewer operators, then smaller choices. The tape may change in between."""
    for length in range(2, len(tape)):
        yield tape[:length]
    for start in reversed(range(2, len(tape))):
        yield tape[:1] + tape[start:]
    for section in reversed(range(1, len(tape))):
        yield tape[:section] + tape[section + 1 :]
    for section in range(len(tape)):
        for place in range(len(tape[section]) if section < len(tape) else 0):
            for simpler in (lambda _: 0, lambda x: (x - 1) // 2, lambda x: x - 1):
                if section < len(tape) and place < len(tape[section]) and tape[section][place]:
                    edit = [list(part) for part in tape]
                    edit[section][place] = simpler(edit[section][place])
                    yield edit
