"""Steps or checks a graph, and has it traced again when a guard flips.

A guard is a result on which the traced Python code branched. If the ranks see another value than
the trace assumed, the step is dropped, and traced again with the value that they saw.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from simparallel.bus import Bus, Event, SimulatedBus
from simparallel.bus.mpi import MpiBus
from simparallel.checking import Checker, Report
from simparallel.dtypes import wide
from simparallel.errors import Unsupported
from simparallel.graph import Graph
from simparallel.host import collector, memory
from simparallel.host.threads import single_threaded_blas
from simparallel.host.types import Array
from simparallel.planner import PlannedPartition, Settings
from simparallel.planner.rulebook import Hazard
from simparallel.report import Plan
from simparallel.runtime import Outcome, Placed, Stepper
from simparallel.sharded.array import ShardedArray

# Values of leaves by (kind, name), where they have moved on from what the leaves would load.
# The key ("guard", "n") gives what the ranks saw at the nth guard.
Known = Mapping[tuple[str, str], Array]
# The same for a step, which can also start from shards that another graph has left.
Given = Mapping[tuple[str, str], Array | Placed]
# Makes the graph of one step that starts from these values.
Trace = Callable[[Known], Graph]

# A trace that is given what the ranks saw flips again only if the new plan rounds otherwise.
_MOST_FLIPS = 16
# From this many bytes on, a check's simulation, comparisons and reference share recycled memory.
_RECYCLED = 1 << 28


@dataclass(frozen=True)
class Run:
    """What one step produced.

    `output` is a ShardedArray, or a tuple of them as the network returned it. `grads` and `params`
    are by parameter name; `params` holds the values after the step, with the optimizer's state
    and the moving statistics. `input_grads` are by position. `trace` lists the collectives.
    """

    output: Any
    grads: dict[str, ShardedArray]
    params: dict[str, ShardedArray]
    input_grads: tuple[ShardedArray | None, ...]
    trace: tuple[Event, ...]
    plan: Plan

    @property
    def hazards(self) -> tuple[Hazard, ...]:
        """The plan's hazards."""
        return self.plan.hazards


class Watcher:
    """Is told what happens to jobs while it is among the `watchers`."""

    def admit(self, job: Any) -> bool:
        """Look at a job that is compiled, trained or called, and say whether it may run."""
        return True

    def planned(self, plan: Plan) -> None:
        """A graph has been planned."""

    def asked_rank(self) -> None:
        """A program that runs once, for all ranks, has asked which rank it is."""

    def fed(self, job: Any) -> None:
        """A job that has been admitted is about to run on its program's data."""

    def stepped(self) -> None:
        """A cell or a compiled function has been run."""

    def unsharded(self, reason: str) -> None:
        """A job that was meant for several ranks has run on one."""

    def failed(self, error: Exception) -> None:
        """A job raised this, which its caller may swallow."""


watchers: list[Watcher] = []


def plan(graph: Graph, settings: Settings) -> Plan:
    """Plan a graph, and show the plan to the watchers."""
    found = Plan(PlannedPartition(graph, settings))
    for watcher in watchers:
        watcher.planned(found)
    return found


def open_bus(settings: Settings) -> Bus:
    return MpiBus(settings.devices) if settings.bus == "mpi" else SimulatedBus(settings.devices)


class Seen:
    """The outcome of a guard on all of a parameter's values. Other guards' are bools and ints."""

    def __init__(self, name: str, array: Array) -> None:
        self.name, self.array = name, array

    def __str__(self) -> str:
        return "on a parameter's values"


def flips(assumed: Any, found: Array) -> bool:
    """Whether a guard that was traced with this outcome goes another way on these values."""
    if isinstance(assumed, Seen):
        return not np.array_equal(wide(assumed.array), wide(found), equal_nan=True)
    return bool(type(assumed)(found.item()) != assumed)


def holds_one_step(graph: Graph) -> bool:
    """Whether hand-written collectives met while a graph was traced, and left their data in it."""
    return any(node.op.remote for node in graph.nodes)


def _flipped(graph: Graph, outcome: Outcome, counts: dict[int, int]) -> Known:
    """What the ranks saw at each guard up to the first that flipped; empty if none did.

    The next trace takes these as they are, because a float64 evaluation may disagree with them.
    `counts` has how often each reading of a parameter has flipped in this step.
    """
    seen: dict[tuple[str, str], Array] = {}
    for index, result in enumerate(graph.results):
        if result.role != "guard":
            continue
        number, assumed = len(seen), result.key
        found = seen["guard", str(number)] = outcome.result(index).full()
        if not flips(assumed, found):
            continue
        if isinstance(assumed, Seen):
            # Such a graph read its step's parameters, to within rounding. Tracing it again would
            # repeat its collectives, and only on the ranks where the rounding shows.
            if holds_one_step(graph):
                continue
            counts[number] = counts.get(number, 0) + 1
            if counts[number] > _MOST_FLIPS:
                raise Unsupported(
                    f"{assumed.name!r} is read as Python data after a write that differs each time "
                    "the step is traced, so no trace fits. Draw random numbers with operators that "
                    "are made outside construct, or read the parameter after the step."
                )
        return seen
    return {}


@dataclass
class _Running:
    """A planned graph, and the values that its next attempt is given."""

    plan: Plan
    stepper: Stepper
    known: Given

    @property
    def graph(self) -> Graph:
        return self.stepper.graph

    def attempt(self) -> Outcome:
        known, leaves = self.known, self.graph.leaves
        given = {leaf.value: known[leaf.key] for leaf in leaves if leaf.key in known}
        return self.stepper.attempt(given)

    def commit(self, outcome: Outcome) -> None:
        self.stepper.commit(outcome)
        self.known = {}


_Prepared = TypeVar("_Prepared", _Running, Checker)


def _step(prepared: _Prepared, retrace: Callable[[Known], _Prepared]) -> tuple[_Prepared, Outcome]:
    """Attempt a step until no guard flips, and commit it. Every step goes through here."""
    counts: dict[int, int] = {}
    outcome = prepared.attempt()
    while guards := _flipped(prepared.graph, outcome, counts):
        prepared = retrace(guards)
        outcome = prepared.attempt()
    prepared.commit(outcome)
    return prepared, outcome


def step_once(plan: Plan, stepper: Stepper, known: Given) -> Outcome:
    """Commit one step of a graph that has no guards, and so needs no way to be traced again."""

    def refuse(_: Known) -> _Running:
        raise Unsupported("A graph that is built once cannot branch on a tensor's value.")

    return _step(_Running(plan, stepper, known), refuse)[1]


def run_of(plan: Plan, outcome: Outcome, params: dict[str, ShardedArray]) -> Run:
    """Print what a step prints, and sort its other results. `output` is a tuple of them all."""
    roles: dict[str, dict[Any, ShardedArray]] = {"output": {}, "grad": {}, "input_grad": {}}
    for index, result in enumerate(plan.partition.graph.results):
        if result.role == "print":
            _, text = result.key
            print(outcome.result(index).full() if text is None else text)
        elif result.role in roles:
            roles[result.role][result.key] = outcome.result(index)
    by_position = roles["input_grad"]
    input_grads = tuple([by_position.get(i) for i in range(max(by_position, default=-1) + 1)])
    outputs = tuple(roles["output"].values())
    return Run(outputs, roles["grad"], params, input_grads, outcome.trace, plan)


class Driver:
    """Takes steps, and holds the inputs and the state as shards between them."""

    def __init__(self, trace: Trace, settings: Settings) -> None:
        self.bus, self._settings = open_bus(settings), settings
        self._running = self._prepare(trace, {}, {})
        # The state that only earlier graphs used.
        self._dormant: dict[str, Array] = {}

    @property
    def plan(self) -> Plan:
        return self._running.plan

    def _prepare(self, trace: Trace, known: Known, guards: Known) -> _Running:
        with collector.paused():
            planned = plan(trace({**known, **guards}), self._settings)
            return _Running(planned, Stepper(planned.partition, self.bus), known)

    def place(self) -> None:
        """Copy the inputs and parameters now. Later changes to the inputs have no effect."""
        self._running.stepper.place()

    def step(self, trace: Trace, inputs: Mapping[str, Array], *, stale: bool = False) -> Run:
        """One step, on new inputs or on the last ones. If it fails, nothing has changed.

        `trace` is called if a guard flips, or at once if the present graph is `stale`.
        """
        running = self._running
        running.known = _keyed("input", inputs)
        state: dict[str, Array] = {}

        def retrace(guards: Known) -> _Running:
            if not state:
                state.update(self._dormant | _assembled(running.stepper, "state"))
            last = inputs or _assembled(running.stepper, "input")
            return self._prepare(trace, _keyed("state", state) | _keyed("input", last), guards)

        self._running, outcome = _step(retrace({}) if stale else running, retrace)
        self._dormant = state or self._dormant
        return run_of(self.plan, outcome, self._running.stepper.held("state"))

    def state(self) -> dict[str, Callable[[], Array]]:
        """For each variable that is held, a function that fetches its committed value."""
        dormant = {name: partial(self._dormant.__getitem__, name) for name in self._dormant}
        held = {name: array.full for name, array in self._running.stepper.held("state").items()}
        return {**dormant, **held}

    def assign(self, arrays: Mapping[str, Array]) -> None:
        """Replace the committed values of these variables."""
        stepper = self._running.stepper
        stepper.assign(arrays)
        unused = arrays.keys() - stepper.graph.state.keys()
        self._dormant = self._dormant | {name: arrays[name] for name in unused}


def _keyed(kind: str, arrays: Mapping[str, Array]) -> dict[tuple[str, str], Array]:
    return {(kind, name): array for name, array in arrays.items()}


def _assembled(stepper: Stepper, kind: str) -> dict[str, Array]:
    return {name: array.full() for name, array in stepper.held(kind).items()}


def _bytes_of(stepper: Stepper) -> int:
    """About what its simulation holds at most, or 0 if that is not worth working out."""
    return 0 if stepper.small else stepper.program.peak_bytes()


def check(
    trace: Trace,
    settings: Settings,
    *,
    steps: int,
    float64: bool = True,
    randomize: bool | None = None,
    positive: bool = False,
    seed: int = 0,
    between_steps: Callable[[], bool] = lambda: False,
) -> Report:
    """Run steps sharded and unsharded, and compare them. `Checker` explains the options.

    `between_steps` is called before each step but the first, and says whether to trace anew.
    """
    bus = open_bus(settings)
    checker: Checker | None = None

    def retrace(guards: Known) -> Checker:
        nonlocal checker
        before = checker
        known = before.verified() if before else {}
        planned = plan(trace({**known, **guards}), settings)
        checker = Checker(planned.partition, bus, float64=float64, seed=seed)
        checker.load(randomize=randomize, positive=positive)
        if before:
            checker.resume(before, known)
        return checker

    with ExitStack() as large:
        for number in range(1, steps + 1):
            with collector.paused(), single_threaded_blas:
                if checker is None or between_steps():
                    checker = retrace({})
                if bus.buffers.pooling and (size := _bytes_of(checker.stepper)) > _RECYCLED:
                    large.enter_context(memory.recycled(size))
                    bus.buffers.pooling = False
                checker = _step(checker, retrace)[0]
                if number == steps:
                    report = checker.report()
                    checker = None  # so that the collector has little to scan when it resumes
    return report
