"""Runs a cell or a function as the context says, call after call, on one rank's inputs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from simparallel.driver import Run, watchers
from simparallel.errors import Unsupported
from simparallel.frontend import context, dynamic, launch, launched
from simparallel.graph import Graph
from simparallel.layout import Layout
from simparallel.planner import Settings
from simparallel.report import Plan
from simparallel.sharded.array import ShardedArray
from simparallel.tracing import release
from simparallel.tracing.comm import apart
from simparallel.tracing.job import (
    Job,
    as_input,
    flatten,
    is_data,
    map_nested,
    require_flat,
    same_form,
)
from simparallel.tracing.parameter import Parameter, note_layout
from simparallel.tracing.stepping import JobRunner
from simparallel.tracing.tensor import Tensor

# So many forms of input keep their traces.
_KEPT = 8
_ONE_RANK = Settings(mode="stand_alone")

_TENSOR = object()


class _Arguments:
    """A call's arguments without their tensors. Equal ones are served by one trace."""

    def __init__(self, nested: Any) -> None:
        self.form = map_nested(lambda item: _TENSOR if is_data(item) else item, nested)

    def __eq__(self, other: Any) -> bool:
        shapes = [map_nested(lambda _: None, x.form) for x in (self, other)]
        return shapes[0] == shapes[1] and same_form([*flatten(self.form)], [*flatten(other.form)])

    __hash__ = None  # type: ignore[assignment]


class Caller:
    """`ran` says whether the last call was run. If not, a watcher wanted it only planned."""

    def __init__(self) -> None:
        self.ran = False
        self._runners: list[JobRunner] = []
        self._announcer = launch.Announcer()
        self._sized: tuple[Any, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has traced nothing."""
        return Caller, ()

    def call_cell(self, cell: Any, inputs: Sequence[Any], *, reuse: bool = False) -> Any:
        """Call a cell. If its inputs are declared dynamic, other sizes are checked too."""
        settings = launch.settings_for(cell, called=True)
        with release.compiling(when=context._compiles()):
            if declared := cell.get_inputs():
                self.check_other_sizes(Job(cell, tuple(inputs), settings), declared)
            return self.call(cell, inputs, settings, reuse=reuse)

    def check_other_sizes(self, job: Job, declared: Sequence[Any]) -> None:
        """Plan and announce a job at other sizes of the dimensions that are declared dynamic."""
        general = dataclasses.replace(job, inputs=dynamic.as_declared(declared, job.inputs))
        if job.settings.devices > 1 and self._sized != (key := (job.settings, *watchers)):
            with apart():
                jobs = dynamic.trials(general, launch.on_all_ranks, job.inputs)
                with launch.reporting():
                    dynamic.require_legal(jobs)
                for sized in jobs:
                    self._announcer.admits(sized, plan_new=True)
            self._sized = key

    def call_update(
        self, function: Callable[..., Any], inputs: Sequence[Any], settings: Settings
    ) -> Any:
        """Every rank runs a function on inputs of its own. It is checked as `settings` say."""
        own = Job(function, tuple(inputs), _ONE_RANK)
        self.ran = True
        if settings.devices > 1 and self._kept(own, reuse=True) is None:
            with apart():
                if not self._announcer.admits(twin := dataclasses.replace(own, settings=settings)):
                    return self._planned(twin)
        return self._alone(own, reuse=True)

    def call_nested(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        settings: Settings,
        *,
        reuse: bool,
    ) -> Any:
        """`call`, for a function that may take tensors by keyword or in containers."""
        if not kwargs and all(map(is_data, args)):
            return self.call(function, args, settings, reuse=reuse)
        tensors = [item for item in flatten((args, kwargs)) if is_data(item)]

        @functools.wraps(function, updated=())
        def flat(*inputs: Any) -> Any:
            given = iter(inputs)
            args, kwargs = map_nested(lambda x: next(given) if x is _TENSOR else x, inputs[-1].form)
            return function(*args, **kwargs)

        return self.call(flat, (*tensors, _Arguments((args, kwargs))), settings, reuse=reuse)

    def call(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Any],
        settings: Settings,
        *,
        reuse: bool = False,
    ) -> Any:
        """With `reuse`, a trace serves later calls, and the state stays sharded between them."""
        inputs, self.ran = tuple(map(as_input, inputs)), True
        if settings.devices == 1:
            return self._alone(Job(function, inputs, settings), reuse)
        if not settings.partitions and launch.per_rank():
            return self._replicated(Job(function, inputs, settings), reuse)
        with apart():
            return self._sharded(Job(function, inputs, settings), reuse)

    def settle(self) -> None:
        """Give the Parameters whole arrays again, and forget the traces."""
        for runner in self._runners:
            runner.settle()
        self._runners.clear()

    def _alone(self, job: Job, reuse: bool) -> Any:
        runner = self._kept(job, reuse)
        if runner is None:
            runner = self._new(job, reuse)
            launch.note_one_rank(job, runner.plan.partition.graph)
        return launch.as_tensors(self._step(runner, job, reuse).output)

    def _replicated(self, job: Job, reuse: bool) -> Any:
        """data_parallel: a rank runs the whole graph on its own batch. Its twin is checked."""
        own = dataclasses.replace(job, settings=dataclasses.replace(job.settings, devices=1))
        runner = self._kept(own, reuse)
        if runner is None:
            with apart():
                twin = launch.on_all_ranks(job)
                if not self._admits_twin(twin):
                    return self._planned(twin)
            runner = self._new(own, reuse)
        return launch.as_tensors(self._step(runner, own, reuse).output)

    def _admits_twin(self, twin: Job) -> bool:
        if launched.rank:
            try:
                graph = twin.trace().graph
            except Unsupported:  # such as a branch on what a collective gave
                launch.report_unchecked(launch.BY_HAND)
                return True
            launched.rank.begin_training(graph, broadcast=_broadcasts())
            if any(node.op.remote for node in graph.nodes):
                launch.report_unchecked(launch.BY_HAND)
                return True
        return self._announcer.admits(twin, plan_new=True)

    def _sharded(self, job: Job, reuse: bool) -> Any:
        rank, settings = launched.rank, job.settings
        if rank:
            require_flat(job.inputs)
            joined = rank.joined(launch.name_of(job.function), job.inputs, settings)
            job = dataclasses.replace(job, inputs=joined)
        else:
            job = launch.on_all_ranks(job)
        runner = self._kept(job, reuse)
        if runner is None:
            if not self._announcer.admits(job):
                return self._planned(job)
            runner = self._new(job, reuse)
            _note_layouts(runner.plan)
            launch.note_homes(runner.plan)
        if rank:  # every rank simulates the whole step, so that nothing need be handed out
            rank.agree(runner.plan, broadcast=_broadcasts())
        run = self._step(runner, job, reuse)
        graph = run.plan.partition.graph
        if rank:
            rank.note_agreed(graph)
        if launch.per_rank() and settings.dataset_strategy == "data_parallel":
            return _own_rows(run.output, graph, settings.stage_devices)
        return launch.as_tensors(run.output)

    def _planned(self, job: Job) -> Any:
        self.ran = False
        return launch.plan_only(job)

    def _kept(self, job: Job, reuse: bool) -> JobRunner | None:
        """The runner of an earlier call. One that might trace again would do so unwatched."""
        for runner in self._runners if reuse else ():
            if runner.settings == job.settings and same_form(job.inputs, runner.inputs):
                if not (watchers or launched.rank) or runner.will_repeat(job.inputs):
                    return runner
                self._runners.remove(runner)
                break
        return None

    def _new(self, job: Job, reuse: bool) -> JobRunner:
        runner = JobRunner(job, lasting=reuse, shared=True)
        if reuse:
            self._runners = [runner, *self._runners[: _KEPT - 1]]
        return runner

    def _step(self, runner: JobRunner, job: Job, reuse: bool) -> Run:
        run = runner.step(job.inputs if reuse else ())
        if reuse:
            runner.publish(run)
        else:
            runner.write_back()
        launch.keep_plan(job, run.plan)
        for watcher in watchers:
            watcher.stepped()
        return run


def _note_layouts(plan: Plan) -> None:
    """Remember how the weights lie, for an optimizer that is called by itself."""
    partition = plan.partition
    if partition.settings.partitions and partition.graph.losses:
        for leaf in partition.graph.state.values():
            layout = partition.home(leaf.value)
            # Each stage of a pipeline has a copy, and uneven blocks are joined.
            dims = ((),) * leaf.value.ndim if layout.ranges else layout.dims
            if isinstance(leaf.variable, Parameter):
                note_layout(leaf.variable, Layout(partition.ranks, dims))


def _broadcasts() -> bool:
    return bool(context.get_auto_parallel_context("parameter_broadcast"))


def _own_rows(output: Any, graph: Graph, devices: int) -> Any:
    """This rank's rows of what the network made of the batch. Anything else stays whole."""
    batched = {leaf.value for leaf in graph.leaves if leaf.kind == "input"}
    for node in graph.nodes:
        if node.phase == "forward" and not node.op.writes and not batched.isdisjoint(node.inputs):
            batched.update(node.outputs)
    results = iter([result for result in graph.results if result.role == "output"])
    index = (launched.rank.index if launched.rank else 0) % devices

    def own(item: Any) -> Any:
        if not isinstance(item, ShardedArray):
            return item
        result, whole = next(results), item.full()
        if (result.like or result.value) in batched and whole.ndim and len(whole) % devices == 0:
            whole = whole.reshape(devices, -1, *whole.shape[1:])[index]
        return Tensor(whole)

    return map_nested(own, output)
