"""Takes a case to its verdict: runs it, and reduces, names and confirms what goes wrong."""

from __future__ import annotations

import contextlib
import tempfile
import threading
from collections.abc import Container
from pathlib import Path
from typing import Any, NamedTuple

from simparallel.frameworks import shrinking
from simparallel.frameworks.assessment import Outcome
from simparallel.frameworks.case import Case
from simparallel.frameworks.framework import Crashed, Framework, Refused, Sharded
from simparallel.frameworks.isolation import Isolated
from simparallel.host.types import Array

_ASSESS = "simparallel.frameworks.assessment:assess"
# The simpler cases that are tried before a failure is named, and before it is shown.
_NAMING_RUNS, _SHRINKING_RUNS = 20, 48


class Examined(NamedTuple):
    """The `case` of a failure is a simpler one. Its verdict is "known" if its `cause` is, and
    "unconfirmed" if a run without short cuts does not show it.
    """

    case: Case
    outcome: Outcome
    cause: str = ""


class SeparateRanks:
    """One process for each rank. They live on from hit to hit, and threads may share them."""

    def __init__(self, framework: Framework) -> None:
        self._runner = framework.module("runner")
        self._groups: dict[int, list[Isolated]] = {}
        self._lock, self._stores = threading.Lock(), contextlib.ExitStack()

    def run(self, case: Case) -> Sharded:
        """Raises Crashed."""
        with self._lock:
            ranks = self._group(case.mesh.size)
            pending = [rank.submit(f"{self._runner}:on_own_rank", case) for rank in ranks]
            try:
                return Sharded(list(zip(*[rank.result(x) for rank, x in zip(ranks, pending)])))
            except Crashed:
                for rank in self._groups.pop(case.mesh.size):
                    rank.close()
                raise

    def _group(self, count: int) -> list[Isolated]:
        if count not in self._groups:
            store = Path(self._stores.enter_context(tempfile.TemporaryDirectory()), "store")
            join = f"{self._runner}:join"
            self._groups[count] = [Isolated(join, store, rank, count) for rank in range(count)]
        return self._groups[count]

    def close(self) -> None:
        for group in self._groups.values():
            for rank in group:
                rank.close()
        self._groups.clear()
        self._stores.close()


class Examiner:
    """Has the framework in a process of its own, which can run meshes of up to `devices` ranks."""

    def __init__(self, framework: Framework, devices: int, separate: SeparateRanks) -> None:
        self.framework, self._separate = framework, separate
        self.process = Isolated(f"{framework.module('runner')}:prepare", devices)

    def examine(self, case: Case, known: Container[str]) -> Examined:
        outcome = self._assess(case)
        if outcome.verdict in ("refused", "too large") and case.upstream:
            # That may hold only of the backward pass, which must not hide a wrong forward one.
            forward = case.prefix(len(case.steps))
            if (alone := self._assess(forward)).verdict == "failed":
                case, outcome = forward, alone
        if outcome.verdict == "crashed":
            return Examined(case, outcome, f"{self.framework.name}: a crash in {case.operators}")
        if outcome.verdict != "failed":
            return Examined(case, outcome)
        reduced = shrinking.shrunk(
            case, shrinking.ESSENTIAL, self._fails, self._result, _NAMING_RUNS
        )
        cause = self._cause(reduced)
        if cause in known:
            return Examined(reduced, outcome._replace(verdict="known"), cause)
        confirmed = self._confirm(reduced)
        verdict = "failed" if confirmed.verdict == "failed" else "unconfirmed"
        return Examined(reduced, Outcome(verdict, confirmed.message, outcome.collectives), cause)

    def shrink(self, failure: Examined) -> Examined:
        """The simplest confirmed case that was found with the same cause."""

        def fails_alike(case: Case) -> bool:
            return self._fails(case) and self._cause(case) == failure.cause

        case = shrinking.shrunk(
            failure.case, shrinking.THOROUGH, fails_alike, self._result, _SHRINKING_RUNS
        )
        outcome = self._confirm(case)
        return Examined(case, outcome, failure.cause) if outcome.verdict == "failed" else failure

    def script(self, case: Case) -> str:
        return str(self._ask("script", case))

    def _ask(self, function: str, case: Case) -> Any:
        return self.process.call(f"{self.framework.module('runner')}:{function}", case)

    def _assess(self, case: Case, run: Sharded | None = None) -> Outcome:
        try:
            outcome: Outcome = self.process.call(_ASSESS, case, run)
        except Crashed as error:
            return Outcome("crashed", str(error))
        return outcome

    def _confirm(self, case: Case) -> Outcome:
        try:
            if self.framework.rank_processes:
                return self._assess(case, self._separate.run(case))
            return self._assess(case, self._ask("as_scripted", case))
        except (Crashed, Refused) as error:
            return Outcome("unconfirmed", str(error))

    def _fails(self, case: Case) -> bool:
        return self._assess(case).verdict == "failed"

    def _cause(self, case: Case) -> str:
        try:
            found = self._ask("cause", case)
        except Crashed:
            found = case.operators
        return f"{self.framework.name}: {found}"

    def _result(self, case: Case) -> Array | None:
        try:
            result: Array = self._ask("unsharded", case)[0]
        except Exception:  # whatever the framework raises for bad arguments
            return None
        return result
