"""Checks every job that unmodified MindSpore code compiles or trains, and keeps the verdicts."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from simparallel.checking import Report
from simparallel.errors import Inconclusive, Mismatch, StrategyError, TooLarge, Unsupported
from simparallel.frontend import driver, launch
from simparallel.frontend.job import Job
from simparallel.frontend.tensor import Tensor
from simparallel.frontend.tracer import active
from simparallel.operators.adaptive import ScheduleEnded
from simparallel.planner import Plan
from simparallel.planner.settings import one_of

Record = dict[str, Any]
# When one test has several jobs, the earliest of these is its verdict. "none" is a job whose
# check was inconclusive, so it comes before those that it could otherwise hide behind.
VERDICTS = ("mismatch", "unsupported", "refused", "none", "planned", "checked")
PLANS = ("none", "oversized", "all")
STEPS = 2


class Watch:
    """While it is entered, each job also runs in float64 on seeded random data, and is checked.

    `plan` names the jobs that are only planned, and not run even on their own data: "none", "all",
    or the "oversized" ones, whose check would not fit in memory.
    """

    def __init__(self, notify: Callable[[Record], None] | None = None, plan: str = "none") -> None:
        one_of("plan", plan, PLANS)
        self.records: list[Record] = []
        self._notify, self._plan = notify, plan
        self._errors: list[str] = []

    def __enter__(self) -> Watch:
        launch.watchers.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        launch.watchers.remove(self)

    def __call__(self, job: Job) -> bool:
        """Check a job, and say whether it should go on to run."""
        job = _with_losses(job)
        try:
            launch.require_wiring(job)
            if self._plan == "all":
                plan = Plan(job.trace().graph, job.settings)
                self.add("planned", devices=plan.devices, collectives=len(plan.collectives))
                return False
            if not (report := _check(job)):
                raise Inconclusive(report.reason)
        except TooLarge as error:
            self.add("planned", message=str(error))
            return self._plan == "none"
        except Inconclusive as error:
            self.add("none", message=str(error))
        except (StrategyError, Mismatch, Unsupported) as error:
            if isinstance(error, Unsupported) and _can_plan(job):
                self.add("planned", message=str(error))
                return True
            self.add_error(error)
            raise
        except Exception as error:  # which the caller may swallow
            self._errors.append(f"{type(error).__name__}: {error}")
            raise
        else:
            hazards = [
                {"kind": h.kind, "operator": h.operator, "message": h.message}
                for h in report.hazards
            ]
            self.add(
                "checked",
                worst_error=report.worst_error,
                steps=report.steps,
                devices=report.plan.devices,
                collectives=len(report.trace),
                hazards=hazards,
            )
        return True

    def add(self, verdict: str, **details: Any) -> None:
        self.records.append({"verdict": verdict, **details})
        if self._notify:
            self._notify(self.records[-1])

    def add_error(self, error: BaseException) -> None:
        if isinstance(error, StrategyError):
            self.add("refused", operator=error.operator, rule=error.rule, message=str(error))
        elif isinstance(error, Mismatch):
            self.add("mismatch", operator=error.operator, message=str(error))
        elif isinstance(error, Unsupported):
            self.add("unsupported", message=str(error))

    def summary(self) -> Record:
        """One record for all jobs so far, with the worst error of any."""
        ranked = sorted(
            self.records, key=lambda x: (VERDICTS.index(x["verdict"]), -x.get("devices", 0))
        )
        errors = [record["worst_error"] for record in self.records if "worst_error" in record]
        first = ranked[0] if ranked else {"verdict": "none"}
        if self._errors:
            first = {**first, "errors": list(self._errors)}
        return {**first, "worst_error": max(errors, default=None)}


def _with_losses(job: Job) -> Job:
    """The job, also returning what it differentiates, which may have no effect on its results."""

    def function(*args: Any) -> Any:
        output, tracer = job.function(*args), active()
        assert tracer is not None
        return output, [Tensor._traced(loss, tracer) for loss in tracer.graph.losses]

    return dataclasses.replace(job, function=function)


def _can_plan(job: Job) -> bool:
    try:
        Plan(job.trace().graph, job.settings)
    except Unsupported:
        return False
    return True


def _check(job: Job) -> Report:
    trains = any(node.phase == "update" or node.op.writes for node in job.trace().graph.nodes)
    try:
        return _check_steps(job, STEPS if trains else 1)
    except ScheduleEnded:  # the job's own step may be the last that has a learning rate
        return _check_steps(job, 1)


def _check_steps(job: Job, steps: int) -> Report:
    try:
        return driver.check(job, steps=steps, randomize=True)
    except Inconclusive:
        # Signed data can turn a whole network to NaN through one Log or Sqrt.
        return driver.check(job, steps=steps, randomize=True, positive=True)
