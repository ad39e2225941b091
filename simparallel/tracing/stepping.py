"""Puts a Job through the driver, and keeps its Tensors, Parameters and cells in step with it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from simparallel import driver
from simparallel.checking import Report
from simparallel.driver import Driver, Known, Run
from simparallel.graph import Graph
from simparallel.host.buffers import frozen
from simparallel.host.types import Array
from simparallel.report import Plan
from simparallel.sharded.array import ShardedArray
from simparallel.tracing.job import Assignment, Job, Traced, input_name, is_data, same_form
from simparallel.tracing.parameter import Edits, advance, advance_lazily, require_unreplaced, settle
from simparallel.tracing.snapshot import Snapshot
from simparallel.tracing.tensor import Tensor, load, take


class _Trace:
    """One trace of a job, and what tells whether it is still true."""

    def __init__(
        self, job: Job, known: Known, earlier: Mapping[str, Any], *, lasting: bool, shared: bool
    ) -> None:
        self.job = job
        self.traced = job.trace(known=known, earlier=earlier, return_inputs=shared or not lasting)
        self.graph = self.traced.graph
        self.used = False
        self._snapshot = Snapshot(self.traced.sources if lasting else ())
        self._one_step = driver.holds_one_step(self.graph)

    def serves(self, inputs: Sequence[Any]) -> bool:
        """Whether a step on these inputs needs no new trace."""
        traced_on = self.job.inputs
        if self._one_step and (self.used or any(a is not b for a, b in zip(inputs, traced_on))):
            return False
        return same_form(inputs, traced_on) and self._snapshot.holds()


class JobRunner:
    """Steps a job. The driver holds its state: the Parameters change only in `write_back`.

    A `lasting` one takes many steps, and follows what is done to the network between them. If
    it is `shared`, that includes other runs' steps, and its caller must `publish` its own.
    """

    def __init__(self, job: Job, *, lasting: bool = False, shared: bool = False) -> None:
        self._lasting, self._shared, self.settings = lasting, shared, job.settings

        def first(known: Known) -> Graph:
            self._trace = _Trace(job, known, {}, lasting=lasting, shared=shared)
            return self._trace.graph

        self._driver = Driver(first, job.settings)
        self.bus = self._driver.bus
        # By name, every parameter that a committed step has written.
        self._written: dict[str, Any] = {}
        # By position, the new values of the inputs that the last step wrote.
        self._new_inputs: dict[int, ShardedArray] = {}
        self._edits = Edits()
        self._note_parameters()

    @property
    def plan(self) -> Plan:
        return self._driver.plan

    @property
    def inputs(self) -> tuple[Any, ...]:
        return self._trace.job.inputs

    def place(self) -> None:
        """Copy the inputs and parameters now. Later changes to the inputs have no effect."""
        self._driver.place()

    def will_repeat(self, inputs: Sequence[Any]) -> bool:
        """Whether a step on these inputs is sure to run the graph of the last one."""
        guarded = any(result.role == "guard" for result in self._trace.graph.results)
        return not guarded and self._trace.serves(inputs)

    def step(self, inputs: Sequence[Any] = ()) -> Run:
        """One step, on new inputs or on the last ones. If it fails, nothing has changed."""
        self._follow_parameters()
        latest = self._trace
        job = dataclasses.replace(latest.job, inputs=tuple(inputs)) if inputs else latest.job
        arrays = {input_name(i): load(x) for i, x in enumerate(inputs) if is_data(x)}

        def retrace(known: Known) -> Graph:
            nonlocal latest
            variables = self._variables()
            earlier = {name: x for name, x in variables.items() if ("state", name) in known}
            with _named(variables):
                latest = _Trace(job, known, earlier, lasting=self._lasting, shared=self._shared)
            require_unreplaced(earlier, latest.graph)
            latest.used = True
            return latest.graph

        stale = not latest.serves(job.inputs)
        latest.used = True
        run = self._driver.step(retrace, arrays, stale=stale)
        latest.job = job
        if latest is not self._trace:
            self._trace = latest
            self._note_parameters()
        self._written.update(self._writes)
        _assign(latest.traced.assigned)
        return self._as_returned(run)

    def _as_returned(self, run: Run) -> Run:
        """A run with its outputs nested as the job returned them, and a gradient for each input."""
        traced, gradients = self._trace.traced, run.input_grads
        self._new_inputs = dict(zip(reversed(traced.written), reversed(run.output)))
        if gradients:
            count = len(self.inputs)
            gradients = (gradients + (None,) * count)[:count]
        output = traced.rebuild(run.output)
        return Run(output, run.grads, run.params, gradients, run.trace, run.plan)

    def _variables(self) -> dict[str, Any]:
        return self._written | {name: x.variable for name, x in self._trace.graph.state.items()}

    def _note_parameters(self) -> None:
        graph = self._trace.graph
        names = [result.key for result in graph.results if result.role == "state"]
        # The parameters that a step of the present graph writes.
        self._writes: dict[str, Any] = {name: graph.state[name].variable for name in names}
        if self._lasting:
            self._edits.note(self._variables())

    def _follow_parameters(self) -> None:
        """Take the new values of parameters that were changed between steps."""
        own = () if self._shared else self._writes | self._written
        if self._lasting and (edited := self._edits.since(own)):
            self.assign({name: parameter.load() for name, parameter in edited.items()})
            self._edits.note(edited)

    def state(self) -> dict[str, tuple[Any, Callable[[], Array]]]:
        """Each variable, with a function that fetches its committed value."""
        self._follow_parameters()
        held = self._driver.state()
        return {name: (x, held.get(name, x.load)) for name, x in self._variables().items()}

    def assign(self, arrays: Mapping[str, Array]) -> None:
        """Replace the committed values of these variables."""
        self._driver.assign(arrays)
        self._trace.used = True

    def publish(self, run: Run) -> None:
        """Let the Parameters stand for the shards that this step has left."""
        for name, parameter in self._writes.items():
            advance_lazily(parameter, partial(_whole, run.params[name]))
            if self.bus.spread:  # all processes must fetch together
                settle(parameter)
        self._edits.note(self._writes)
        self._write_inputs()

    def settle(self) -> None:
        """Give the Parameters that were published whole arrays."""
        for parameter in self._written.values():
            settle(parameter)

    def write_back(self) -> None:
        """Give the Parameters, and inputs that were written, the values that the steps left."""
        self._follow_parameters()
        fetch = self._driver.state()
        values = [(parameter, fetch[name]()) for name, parameter in self._written.items()]
        for parameter, array in values:
            advance(parameter, array)
        self._write_inputs()

    def _write_inputs(self) -> None:
        for index, written in self._new_inputs.items():
            if isinstance(given := self.inputs[index], Tensor):
                take(given, Tensor(written.full()))


def _whole(array: ShardedArray) -> Array:
    return frozen(array.full())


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


def check(job: Job, **options: Any) -> Report:
    """`driver.check` of a job, with random upstream gradients. Its cells end as they began."""
    latest: Traced | None = None
    undo: list[Assignment] = []

    def trace(known: Known) -> Graph:
        nonlocal latest
        state = latest.graph.state if latest else {}
        earlier: dict[str, Any] = {name: leaf.variable for name, leaf in state.items()}
        latest = job.trace(upstream=True, known=known, earlier=earlier, private=True)
        return latest.graph

    def between_steps() -> bool:
        assigned = latest.assigned if latest else ()
        undo.extend(Assignment(cell, name, vars(cell)[name]) for cell, name, _ in assigned)
        _assign(assigned)
        return bool(assigned)

    try:
        return driver.check(trace, job.settings, between_steps=between_steps, **options)
    finally:
        if undo:
            _assign(reversed(undo))


def _assign(assignments: Iterable[Assignment]) -> None:
    for cell, name, value in assignments:
        vars(cell)[name] = value
