"""How MindSpore's own entry points (compile, train, calling a cell) turn into jobs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from simparallel.driver import holds_one_step, plan, watchers
from simparallel.errors import StrategyError, Unsupported
from simparallel.frontend import context, dynamic, launched
from simparallel.frontend.cell_modes import has_strategy, is_marked, own_options
from simparallel.graph import Graph
from simparallel.planner import Settings
from simparallel.planner.dataset import rank_layouts, repeated_on_right
from simparallel.planner.rulebook import wiring
from simparallel.report import Plan
from simparallel.sharded.array import ShardedArray
from simparallel.tracing import release
from simparallel.tracing.comm import apart
from simparallel.tracing.job import Job, as_input, is_data, map_nested, require_flat
from simparallel.tracing.parameter import Parameter, home_of, note_home
from simparallel.tracing.stepping import JobRunner
from simparallel.tracing.tensor import Tensor, load


@contextmanager
def reporting() -> Iterator[None]:
    """Tell the watchers of an error in the block."""
    try:
        yield
    except Exception as error:
        for watcher in watchers:
            watcher.failed(error)
        raise


BY_HAND = (
    "Its hand-written collectives ran and agreed, but there is no unsharded run with which to "
    "compare its numbers. sp.check_spmd takes one."
)


def settings_for(cell: Any, *, called: bool = False) -> Settings:
    """The context as it applies to a cell that is compiled, or `called`."""
    with reporting():
        marked, options = is_marked(cell), None
        if release.current.shards_every_graph:
            cells = [inner for _, inner in cell.cells_and_names()]
            options = next(filter(None, map(own_options, cells)), None)
            # Line by line, a cell with no weights is arithmetic on what a rank holds.
            marked = marked or not called or context._compiles() or _has_weights_or_splits(cells)
        settings = context._settings(**options or {})
        if settings.partitions and not (marked or options):
            return Settings(devices=settings.devices, mode="stand_alone")
        if isinstance(settings.dataset_strategy, tuple) and _repeats_on_right(cell):
            layouts = repeated_on_right(settings.dataset_strategy, settings.stage_devices)
            settings = dataclasses.replace(settings, dataset_strategy=layouts)
        return valid(settings)


def _repeats_on_right(cell: Any) -> bool:
    """Whether a `_VirtualDataset` says that neighbouring ranks get the same data."""
    held = [item for _, inner in cell.cells_and_names() for item in vars(inner).values()]
    return any(item.repeats_on_right for item in held if hasattr(type(item), "repeats_on_right"))


def _has_weights_or_splits(cells: Sequence[Any]) -> bool:
    held = [item for cell in cells for item in vars(cell).values()]
    if any(vars(item).get("in_strategy") for item in held if hasattr(type(item), "in_strategy")):
        return True
    return any(map(has_strategy, cells)) or bool(cells[0].trainable_params())


def valid(settings: Settings) -> Settings:
    if settings.dataset_strategy == "full_batch" and not settings.partitions:
        raise RuntimeError(
            f"full_batch needs semi_auto_parallel or auto_parallel, not {settings.mode}."
        )
    if settings.partitions and (rank := context._parallel["global_rank"]) >= settings.devices:
        raise StrategyError(
            f"global_rank {rank} is not below device_num {settings.devices} (rule G6).", rule="G6"
        )
    return settings


def per_rank() -> bool:
    """Whether calls give one rank's results, and not those of all ranks joined."""
    return launched.rank is not None or release.current.results_per_rank


def name_of(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def on_all_ranks(job: Job) -> Job:
    """The job of a cluster whose every rank is given this job's inputs."""
    with reporting():
        return _repeated(job)


def _repeated(job: Job) -> Job:
    items, settings = list(job.inputs), job.settings
    if settings.dataset_strategy == "full_batch" or settings.devices == 1:
        return job
    require_flat(items)
    data = [index for index, item in enumerate(items) if is_data(item)]
    for index, layout in zip(data, rank_layouts([items[i].shape for i in data], settings)):
        items[index] = _Repeated.tensor(items[index], layout.splits)
    return dataclasses.replace(job, inputs=tuple(items))


class _Repeated:
    """An initializer that tiles an array, so that nothing is allocated before the memory check."""

    random = False

    def __init__(self, item: Any, counts: tuple[int, ...]) -> None:
        self.item, self.counts = item, counts

    def recipe(self, shape: Any, dtype: Any) -> Callable[[], Any]:
        return lambda: np.tile(load(self.item), self.counts)

    @staticmethod
    def tensor(item: Any, counts: tuple[int, ...]) -> Tensor:
        shape = tuple(size * count for size, count in zip(item.shape, counts))
        return Tensor(shape=shape, dtype=item.dtype, init=_Repeated(item, counts))


def require_wiring(job: Job) -> None:
    """On Ascend, refuse strategies whose collectives need groups that its servers cannot join."""
    settings = job.settings
    ascend = context.get_context("device_target") == "Ascend"
    if not (ascend and settings.rulebook.follows_ascend_wiring):
        return
    # Every group among a power of 2 ranks is wired, and the search does not know of the wiring.
    if settings.mode == "semi_auto_parallel" and settings.devices.bit_count() > 1:
        graph = job.trace().graph
        wiring.require_wiring(graph, plan(graph, settings).collectives)


def announce(job: Job) -> bool:
    """Show a job to every watcher. False if one of them wants it only planned."""
    with reporting():
        require_wiring(job)
        if watchers and job.settings.devices == 1 and _lost_sharding(job):
            return True
        if launched.rank and not launched.rank.claims((_outline(job.trace().graph), job.settings)):
            return True
        admitted = [watcher.admit(job) for watcher in watchers]
    return all(admitted)


class Announcer:
    """Announces the jobs of a loop: the first, and each later one whose graph is a new one.

    A batch of another shape makes one, and so may a branch on data or a callback.
    """

    def __init__(self) -> None:
        self._admitted: dict[tuple[Any, ...], bool] = {}

    def admits(self, job: Job, *, plan_new: bool = False) -> bool:
        """False if a watcher wants the job only planned. With `plan_new` it is planned here."""
        with reporting():
            key = (_outline(job.trace().graph) if watchers else (), job.settings, *watchers)
        if key not in self._admitted:
            admitted = announce(job)
            if admitted:
                for watcher in watchers:
                    watcher.fed(job)
            if admitted and plan_new:
                plan_only(job)
            self._admitted[key] = admitted
        return self._admitted[key]


def _outline(graph: Graph) -> tuple[Any, ...]:
    """What decides how a graph is sharded. Numbers, such as a learning rate, are left out."""
    return tuple(graph.state) + tuple(
        (
            node.name,
            str(node.rule),
            repr((node.strategy, node.out_strategy, node.attributes)),
            tuple([(value.shape, value.dtype) for value in (*node.inputs, *node.outputs)]),
            graph.stages.get(node),
        )
        for node in graph.nodes
    )


def _lost_sharding(job: Job) -> bool:
    """Whether a job on one rank was meant for more. If so, the watchers are told."""
    graph = job.trace().graph  # a job that cannot be traced never runs, on however many ranks
    if job.settings.devices_asked == 1 and not _has_splits(graph):
        return False
    _report_unsharded(job)
    return True


def _has_splits(graph: Graph) -> bool:
    strategies = [node.strategy for node in graph.nodes if node.strategy]
    return any(count > 1 for strategy in strategies for counts in strategy for count in counts)


def _report_unsharded(job: Job) -> None:
    asked = context._settings()
    if not asked.partitions and asked.devices == 1:
        mode, count = asked.mode, asked.devices_asked
        remedy = f"The context has parallel_mode={mode!r} and device_num={count}."
    elif hasattr(job.function, "construct"):
        remedy = f"Mark the {type(job.function).__name__} with set_auto_parallel()."
    else:
        remedy = "Operators and gradients outside a Cell are not sharded: put them in one."
    report_unchecked(f"A job ran on 1 rank, so its sharding was not checked. {remedy}")


def report_unchecked(reason: str) -> None:
    for watcher in watchers:
        watcher.unsharded(reason)


def compile_cell(cell: Any, inputs: Sequence[Any]) -> None:
    """Plan and announce a cell's job, at several sizes if a dimension is dynamic."""
    settings, inputs = settings_for(cell), tuple(map(as_input, inputs))
    declared = cell.get_inputs()
    job = Job(
        cell, dynamic.as_declared(declared, inputs or declared) if declared else inputs, settings
    )
    with apart(), release.compiling():
        with reporting():
            jobs = _as_compiled(job, inputs)
            dynamic.require_legal(jobs)
        for job in jobs:
            announce(job)
            plan_only(job)


def _as_compiled(job: Job, given: Sequence[Any]) -> list[Job]:
    """The inputs are one rank's in data_parallel. Otherwise 1.7 takes them for global ones.

    MindSpore 2 never does, but they are taken so if they do not fit the network as one rank's.
    """

    def sized(sharded: Callable[[Job], Job]) -> list[Job]:
        return dynamic.trials(job, sharded, given) or [sharded(job)]

    if job.settings.mode == "data_parallel":
        return sized(_repeated)
    if release.current.compiles_per_rank and job.settings.dataset_strategy != "full_batch":
        with suppress(ValueError, Unsupported):
            if dynamic.traces((jobs := sized(_repeated))[0]):
                return jobs
    return sized(lambda job: job)


def plan_only(job: Job) -> Any:
    """Plan a cell's job, and return outputs that have shapes but no data."""
    traced = job.trace()
    keep_plan(job, planned := plan(traced.graph, job.settings))
    note_homes(planned)
    outputs = [result.value for result in traced.graph.results if result.role == "output"]
    return traced.rebuild([Tensor(shape=x.shape, dtype=x.dtype) for x in outputs])


def note_homes(plan: Plan) -> None:
    """Remember how the ranks store each parameter, for checkpoints. Training has the last word."""
    partition = plan.partition
    for leaf in partition.graph.state.values() if partition.settings.partitions else ():
        held = leaf.variable
        if isinstance(held, Parameter) and (partition.graph.losses or home_of(held) is None):
            note_home(held, partition.home(leaf.value), len(partition.ranks))


def keep_plan(job: Job, plan: Plan) -> None:
    vars(job.function)["_plan"] = plan


def kept_plan(cell: Any) -> Plan | None:
    """The plan of a cell's last compilation or run."""
    return vars(cell).get("_plan")


def note_one_rank(job: Job, graph: Graph) -> None:
    """Tell the watchers if a job that runs on one rank was meant for more."""
    if launched.rank and holds_one_step(graph):
        report_unchecked(BY_HAND)
    elif watchers and _is_network(job, graph):
        _report_unsharded(job)


def _is_network(job: Job, graph: Graph) -> bool:
    """Whether work on one rank was meant for more, unlike arithmetic on a loss or a metric."""
    if _has_splits(graph):
        return True
    has_weights = bool(graph.state) and hasattr(job.function, "construct")
    return context._settings().devices_asked > 1 and (has_weights or bool(graph.losses))


def run_alone(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function outside any trace: on one rank, with its tensors as constants."""
    job = Job(lambda: function(*args, **kwargs), (), Settings(mode="stand_alone"))
    runner = JobRunner(job)
    note_one_rank(job, runner.plan.partition.graph)
    output = runner.step().output
    runner.write_back()
    return as_tensors(output)


def as_tensors(output: Any) -> Any:
    return map_nested(lambda x: Tensor(x.full()) if isinstance(x, ShardedArray) else x, output)
