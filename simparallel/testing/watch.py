"""Checks every job that unmodified MindSpore code compiles or trains, and keeps the verdicts."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from simparallel import driver
from simparallel.arguments import one_of
from simparallel.checking import Report
from simparallel.driver import Seen
from simparallel.errors import Inconclusive, Mismatch, StrategyError, TooLarge, Unsupported
from simparallel.graph import Graph
from simparallel.operators.adaptive import ScheduleEnded
from simparallel.tracing import release, stepping
from simparallel.tracing.job import Job
from simparallel.tracing.tensor import traced
from simparallel.tracing.tracer import active

Record = dict[str, Any]
# When one test has several jobs, the earliest of these is its verdict. "none" is a job whose
# check was inconclusive, so it comes before those that it could otherwise hide behind.
VERDICTS = ("mismatch", "unsupported", "refused", "none", "planned", "checked")
PLANS = ("none", "oversized", "all")
STEPS = 2
# A job that raises one of these is invalid, as a test may expect. Any other error hides a job.
_REJECTIONS = (ValueError, TypeError, RuntimeError)


class Watch(driver.Watcher):
    """While it is entered, each job also runs in float64 on seeded random data, and is checked.

    `plan` names the jobs that are only planned, and not run even on their own data: "none", "all",
    or the "oversized" ones, whose check would not fit in memory. `unchecked` says why each other
    job that was neither checked nor rejected was not.
    """

    def __init__(self, notify: Callable[[Record], None] | None = None, plan: str = "none") -> None:
        one_of("plan", plan, PLANS)
        self.records: list[Record] = []
        self.unchecked: list[str] = []
        # What jobs raised, apart from the errors that have a verdict of their own.
        self.errors: list[str] = []
        self._notify, self._plan = notify, plan
        self.rank_asked = False

    def __enter__(self) -> Watch:
        driver.watchers.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        driver.watchers.remove(self)

    def admit(self, job: Job) -> bool:
        """Check a job, and say whether it should go on to run."""
        job = _with_losses(job)
        if self._plan == "all":
            plan = driver.plan(job.trace().graph, job.settings)
            self._add("planned", devices=plan.devices, collectives=len(plan.collectives))
            return False
        try:
            report = _check(job)
        except TooLarge as error:
            if self._plan == "oversized":
                self._add("planned", message=str(error))
                return False
            self._miss("planned", str(error))
        except Inconclusive as error:
            self._miss("none", str(error))
        except Unsupported as error:
            driver.plan(job.trace().graph, job.settings)  # raises if it cannot even be planned
            self._miss("planned", str(error))
        else:
            hazards = [
                {"kind": h.kind, "operator": h.operator, "message": h.message}
                for h in report.hazards
            ]
            self._add(
                "checked",
                worst_error=report.worst_error,
                steps=report.steps,
                devices=report.plan.devices,
                collectives=len(report.trace),
                hazards=hazards,
            )
        return True

    def asked_rank(self) -> None:
        self.rank_asked = True

    def fed(self, job: Job) -> None:
        if self.rank_asked:
            self.unsharded(
                "The program asked for its rank, but ran once, so every rank was given the data "
                f"of one. `simparallel run --ranks {job.settings.devices}` gives each its own, if "
                "the script or a module beside it names get_rank."
            )

    def unsharded(self, reason: str) -> None:
        if reason not in self.unchecked:  # a loop would say so at every step
            self._miss("none", reason)

    def failed(self, error: BaseException) -> None:
        if not self.add_verdict_of(error):
            self.errors.append(f"{type(error).__name__}: {error}")
            if not isinstance(error, _REJECTIONS):
                self.unchecked.append(f"A job raised {self.errors[-1]}")

    def add_verdict_of(self, error: BaseException) -> bool:
        """False if the error is not one of those that have a verdict."""
        if isinstance(error, StrategyError):
            self._add("refused", operator=error.operator, rule=error.rule, message=str(error))
        elif isinstance(error, Mismatch):
            self._add("mismatch", operator=error.operator, message=str(error))
        elif isinstance(error, Unsupported):
            self._miss("unsupported", str(error))
        else:
            return False
        return True

    def include(self, other: Watch) -> None:
        """Count another watch's jobs as this one's too."""
        self.records += other.records
        self.unchecked += other.unchecked
        self.errors += other.errors
        self.rank_asked |= other.rank_asked

    def _add(self, verdict: str, **details: Any) -> None:
        self.records.append({"verdict": verdict, **details, **_release()})
        if self._notify:
            self._notify(self.records[-1])

    def _miss(self, verdict: str, reason: str) -> None:
        self.unchecked.append(reason)
        self._add(verdict, message=reason)

    def summary(self) -> Record:
        """One record for all jobs so far, with the worst error of any."""
        ranked = sorted(
            self.records, key=lambda x: (VERDICTS.index(x["verdict"]), -x.get("devices", 0))
        )
        errors = [record["worst_error"] for record in self.records if "worst_error" in record]
        first = ranked[0] if ranked else {"verdict": "none", **_release()}
        if self.errors:
            first = {**first, "errors": list(self.errors)}
        return {**first, "worst_error": max(errors, default=None)}


def _release() -> Record:
    return {"mindspore": release.current.name} if release.current.name else {}


def _with_losses(job: Job) -> Job:
    """The job, also returning what it differentiates, which may have no effect on its results."""

    def function(*args: Any) -> Any:
        output, tracer = job.function(*args), active()
        assert tracer is not None
        return output, [traced(loss, tracer) for loss in tracer.graph.losses]

    return dataclasses.replace(job, function=function)


def _check(job: Job) -> Report:
    graph = job.trace().graph
    trains = any(node.phase == "update" or node.op.writes for node in graph.nodes)
    try:
        return _check_steps(job, graph, STEPS if trains else 1)
    except ScheduleEnded:  # the job's own step may be the last that has a learning rate
        return _check_steps(job, graph, 1)


def _check_steps(job: Job, graph: Graph, steps: int) -> Report:
    try:
        report = stepping.check(job, steps=steps, randomize=True)
    except Inconclusive:
        # Signed data can turn a whole network to NaN through one Log or Sqrt.
        report = stepping.check(job, steps=steps, randomize=True, positive=True)
    if _branches(report.plan.partition.graph) != _branches(graph):
        # Random data went another way at some Python condition than the job's own data will.
        stepping.check(job, steps=steps, randomize=False)
    return report


def _branches(graph: Graph) -> list[Any]:
    outcomes = [result.key for result in graph.results if result.role == "guard"]
    return [outcome for outcome in outcomes if not isinstance(outcome, Seen)]
