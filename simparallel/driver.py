"""Runs a Job step after step, with or without checks, and retraces it when a guard flips."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from simparallel.bus import Bus, Event, SimulatedBus
from simparallel.bus.mpi import MpiBus
from simparallel.checking import Checker, Report
from simparallel.errors import Unsupported
from simparallel.graph import Graph
from simparallel.host import collector
from simparallel.host.threads import single_threaded_blas
from simparallel.host.types import Array
from simparallel.planner import PlannedPartition, Settings
from simparallel.planner.rulebook import Hazard
from simparallel.report import Plan
from simparallel.runtime import Outcome, Stepper
from simparallel.sharded.array import ShardedArray
from simparallel.tracing.job import Job, input_name, is_data, load
from simparallel.tracing.parameter import Edits
from simparallel.tracing.snapshot import Snapshot
from simparallel.tracing.tensor import Tensor
from simparallel.tracing.tracer import Known, Seen, flips

# A reading that is given what the ranks saw flips again only if the new plan rounds otherwise.
_MOST_FLIPS = 16


@dataclasses.dataclass(frozen=True)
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


def open_bus(job: Job) -> Bus:
    if job.settings.bus == "mpi":
        return MpiBus(job.settings.devices)
    return SimulatedBus(job.settings.devices)


def _flipped(
    graph: Graph, outcome: Outcome, failed: list[int], readings: bool = True
) -> dict[tuple[str, str], Array]:
    """What the ranks saw at each guard up to the first that went the other way; empty if none did.

    The next trace takes these as they are, because a float64 evaluation may disagree with them.
    `failed` collects the readings of parameters that have flipped in this step. Without `readings`,
    only conditions count.
    """
    seen: dict[tuple[str, str], Array] = {}
    for result, array in zip(graph.results, outcome.results):
        if result.role == "guard":
            found = seen["guard", str(len(seen))] = array.full()
            reading = isinstance(result.key, Seen)
            if (readings or not reading) and flips(result.key, found):
                if reading:
                    failed.append(len(seen))
                    _require_settling(result.key, failed.count(len(seen)))
                return seen
    return {}


def _require_settling(reading: Seen, flipped: int) -> None:
    if flipped > _MOST_FLIPS:
        raise Unsupported(
            f"{reading.name!r} is read as Python data after a write that differs each time the "
            "step is traced, so no trace fits. Draw random numbers with operators that are made "
            "outside construct, or read the parameter after the step."
        )


@contextmanager
def _named(variables: Mapping[str, Any]) -> Iterator[None]:
    """State is kept by name, and placing a cell in another one renames its parameters."""
    renamed = [(x, name, x.name) for name, x in variables.items() if x.name != name]
    try:
        for variable, name, _ in renamed:
            variable.name = name
        yield
    finally:
        for variable, _, name in renamed:
            variable.name = name


class _Trace:
    """One trace of a job, planned and ready to step."""

    def __init__(
        self, job: Job, bus: Bus, known: Known, earlier: Mapping[str, Any], *, lasting: bool
    ) -> None:
        with collector.paused():
            self.job = job
            self.traced = job.trace(known=known, earlier=earlier, return_inputs=not lasting)
            self._snapshot = Snapshot(self.traced.sources if lasting else ())
            self.graph = self.traced.graph
            self.plan = plan(self.graph, job.settings)
            self.stepper = Stepper(self.plan.partition, bus)
        # Hand-written collectives met while this was traced, so it holds that one step's data.
        self._single = any(node.op.remote for node in self.graph.nodes)
        self.used = False

    def serves(self, inputs: Sequence[Any]) -> bool:
        """Whether a step on these inputs needs no new trace."""
        if self._single and (self.used or any(a is not b for a, b in zip(inputs, self.job.inputs))):
            return False
        return same_form(inputs, self.job.inputs) and self._snapshot.holds()

    def attempt(self, known: Known) -> Outcome:
        self.used = True
        given = {leaf.value: known[leaf.key] for leaf in self.graph.leaves if leaf.key in known}
        return self.stepper.attempt(given)

    def flipped(self, outcome: Outcome, failed: list[int]) -> dict[tuple[str, str], Array]:
        # A trace of one step read that step's parameters, to within rounding. Tracing it again
        # would repeat its collectives, and only on the ranks where the rounding shows.
        return _flipped(self.graph, outcome, failed, readings=not self._single)

    def held(self, kind: str) -> dict[str, ShardedArray]:
        found = {x.name: self.stepper.holds(x) for x in self.graph.leaves if x.kind == kind}
        return {name: array for name, array in found.items() if array is not None}


class Driver:
    """Holds a job's state as shards. The Parameters themselves change only in `write_back`.

    A `lasting` one takes many steps, and follows what is done to the network between them.
    """

    def __init__(self, job: Job, *, lasting: bool = False) -> None:
        self.bus, self._lasting = open_bus(job), lasting
        self._trace = _Trace(job, self.bus, {}, {}, lasting=lasting)
        # State that only earlier traces used, and every parameter that any of them wrote.
        self._dormant: dict[tuple[str, str], Array] = {}
        self._written: dict[str, Any] = {}
        self._new_inputs: dict[int, ShardedArray] = {}
        self._edits = Edits()
        self._note_parameters()

    def _note_parameters(self) -> None:
        if self._lasting:
            self._edits.note(self._variables())
            self._writes = {x.key for x in self._trace.graph.results if x.role == "state"}
            self._writes.update(self._written)

    def _follow_parameters(self) -> None:
        if self._lasting and (edited := self._edits.since(self._writes)):
            self.assign({name: parameter.load() for name, parameter in edited.items()})
            self._edits.note(edited)

    @property
    def plan(self) -> Plan:
        return self._trace.plan

    @property
    def inputs(self) -> tuple[Any, ...]:
        return self._trace.job.inputs

    def place(self) -> None:
        """Copy the inputs and parameters now. Later changes to the inputs have no effect."""
        self._trace.stepper.place()

    def step(self, inputs: Sequence[Any] = ()) -> Run:
        """One step, on new inputs or on the last ones. If it fails, nothing has changed."""
        self._follow_parameters()
        trace = before = self._trace
        job = dataclasses.replace(trace.job, inputs=tuple(inputs)) if inputs else trace.job
        fresh = {("input", input_name(i)): load(x) for i, x in enumerate(inputs) if is_data(x)}
        outcome = trace.attempt(fresh) if trace.serves(job.inputs) else None
        dormant, failed = self._dormant, list[int]()
        guards = trace.flipped(outcome, failed) if outcome else {}
        if outcome is None or guards:
            dormant = dormant | {("state", k): x.full() for k, x in trace.held("state").items()}
            last = {("input", name): x.full() for name, x in trace.held("input").items()}
            known, variables = dormant | (fresh or last), self._variables()
            earlier = {name: x for name, x in variables.items() if ("state", name) in known}
            while outcome is None or guards:
                with _named(variables):
                    trace = _Trace(job, self.bus, known | guards, earlier, lasting=self._lasting)
                _require_same_parameters(earlier, trace)
                outcome = trace.attempt(known)
                guards = trace.flipped(outcome, failed)
        trace.stepper.commit(outcome)
        trace.job, self._trace, self._dormant = job, trace, dormant
        _set_attributes(trace.traced.assigned)
        if trace is not before:
            self._note_parameters()
        return self._run(outcome)

    def _run(self, outcome: Outcome) -> Run:
        trace = self._trace
        roles: dict[str, dict[Any, ShardedArray]] = {}
        for result, array in zip(trace.graph.results, outcome.results):
            roles.setdefault(result.role, {})[result.key] = array
        for name in roles.get("state", ()):
            self._written[name] = trace.graph.state[name].variable
        for (_, text), array in roles.get("print", {}).items():
            print(array.full() if text is None else text)
        outputs = list(roles.get("output", {}).values())
        self._new_inputs = dict(zip(reversed(trace.traced.written), reversed(outputs)))
        by_position = roles.get("input_grad", {})
        return Run(
            output=trace.traced.rebuild(outputs),
            grads=roles.get("grad", {}),
            params=trace.held("state"),
            input_grads=tuple(map(by_position.get, range(len(self.inputs) if by_position else 0))),
            trace=outcome.trace,
            plan=self.plan,
        )

    def state(self) -> dict[str, tuple[Any, Callable[[], Array]]]:
        """Each variable, with a function that fetches its committed value."""
        self._follow_parameters()
        held = self._trace.held("state")
        return {
            name: (
                variable,
                held[name].full
                if name in held
                else partial(self._dormant.__getitem__, ("state", name))
                if ("state", name) in self._dormant
                else variable.load,
            )
            for name, variable in self._variables().items()
        }

    def _variables(self) -> dict[str, Any]:
        return self._written | {name: x.variable for name, x in self._trace.graph.state.items()}

    def assign(self, arrays: Mapping[str, Array]) -> None:
        """Replace the committed values of these variables."""
        self._trace.stepper.assign(arrays)
        self._trace.used = True
        unused = arrays.keys() - self._trace.graph.state.keys()
        self._dormant = self._dormant | {("state", name): arrays[name] for name in unused}

    def write_back(self) -> None:
        """Give the Parameters, and inputs that were written, the values that the steps left."""
        state = self.state()
        values = [(parameter, state[name][1]()) for name, parameter in self._written.items()]
        for parameter, array in values:
            parameter._advance(array)
        for index, written in self._new_inputs.items():
            if isinstance(given := self.inputs[index], Tensor):
                given._take(Tensor(written.full()))


def _require_same_parameters(earlier: Mapping[str, Any], trace: _Trace) -> None:
    """State goes on by name, which is right only for a parameter that each trace makes anew."""
    for name, leaf in trace.graph.state.items():
        new: Any = leaf.variable
        if earlier.get(name, new) is not new and new._made_in is None:
            raise Unsupported(
                f"The parameter {name!r} was replaced by another during a run. Use set_data."
            )


def same_form(new: Sequence[Any], old: Sequence[Any]) -> bool:
    """Whether a trace made for one list of inputs serves for another."""

    def alike(a: Any, b: Any) -> bool:
        if is_data(a) and is_data(b):
            return bool(a.shape == b.shape and a.dtype == b.dtype)
        if isinstance(a, Tensor) or isinstance(b, Tensor):  # whose == is element-wise
            return a is b
        return a is b or (not is_data(a) and not is_data(b) and type(a) is type(b) and a == b)

    return new is old or (len(new) == len(old) and all(map(alike, new, old)))


def check(
    job: Job,
    *,
    steps: int,
    float64: bool = True,
    randomize: bool | None = None,
    positive: bool = False,
    seed: int = 0,
) -> Report:
    """Run a job's steps sharded and unsharded, with random upstream gradients, and compare."""
    bus = open_bus(job)
    # What the latest trace's step does to its cells' numbers, and what they were before the check.
    assigned: Sequence[tuple[Any, str, Any]] = ()
    original: dict[tuple[int, str], tuple[Any, str, Any]] = {}

    planned: Any = None

    def prepare(known: Known, earlier: Mapping[str, Any]) -> Checker:
        nonlocal assigned, planned
        traced = job.trace(upstream=True, known=known, earlier=earlier, private=True)
        planned = plan(traced.graph, job.settings)
        checker = Checker(planned.partition, bus, float64=float64, seed=seed)
        checker.load(randomize, positive)
        assigned = traced.assigned
        return checker

    def step(checker: Checker | None) -> Checker:
        failed: list[int] = []
        stale = bool(assigned)
        for cell, name, _ in assigned:
            original.setdefault((id(cell), name), (cell, name, vars(cell)[name]))
        _set_attributes(assigned)
        checker = checker or prepare({}, {})
        outcome = checker.attempt()
        while (guards := {} if stale else _flipped(checker.graph, outcome, failed)) or stale:
            known = checker.verified()
            earlier = {name: leaf.variable for name, leaf in checker.graph.state.items()}
            before, checker = checker, prepare(known | guards, earlier)
            checker.resume(before, known)
            outcome, stale = checker.attempt(), False
        checker.commit(outcome)
        return checker

    checker = None
    try:
        for _ in range(steps - 1):
            with collector.paused(), single_threaded_blas:
                checker = step(checker)
        with collector.paused(), single_threaded_blas:
            # A single step's checker is gone when the collector resumes, so little is scanned.
            return step(checker).report(planned)
    finally:
        _set_attributes(original.values())


def _set_attributes(assigned: Iterable[tuple[Any, str, Any]]) -> None:
    for cell, name, value in assigned:
        vars(cell)[name] = value
