"""plan, simulate, Simulation and check."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from simparallel import driver
from simparallel.arguments import at_least, one_of, require_positive
from simparallel.checking import Report
from simparallel.driver import Run
from simparallel.dtypes import FLOAT64, is_float
from simparallel.errors import Inconclusive
from simparallel.frontend import context
from simparallel.frontend.cell import Cell
from simparallel.frontend.grad import differentiate, traced_call
from simparallel.frontend.nn.optim import Optimizer
from simparallel.frontend.state import state_of
from simparallel.graph import Graph
from simparallel.host import collector
from simparallel.planner import Settings
from simparallel.report import Plan
from simparallel.tracing import stepping
from simparallel.tracing.job import Job, as_input, is_data, require_flat, same_form
from simparallel.tracing.tracer import active

Network = Callable[..., Any]
_OPTIONS = frozenset(field.name for field in dataclasses.fields(Settings))


def plan(
    net: Network, *inputs: Any, optimizer: Any = None, input_grads: bool = False, **options: Any
) -> Plan:
    """Plan one training step from shapes alone. Raises StrategyError for an illegal strategy.

    `net` is a Cell or a function of Tensors, and `inputs` have global shapes. `options` are
    `devices`, `mode`, `rules` and the others in docs/api.md.
    """
    job = _job(net, inputs, optimizer, input_grads, options)
    with collector.paused():
        return driver.plan(job.trace().graph, job.settings)


class Simulation:
    """A sharded training run that is planned and placed once. It takes `plan`'s arguments.

    Its parameters live here, so its steps change neither the network nor the optimizer. What you
    change in them, such as a learning rate or a parameter's data, holds from the next step.
    """

    def __init__(
        self,
        net: Network,
        *inputs: Any,
        optimizer: Any = None,
        input_grads: bool = False,
        **options: Any,
    ) -> None:
        job = _job(net, inputs, optimizer, input_grads, options)
        # A checkpoint needs the state that this trace does not read, too.
        state = state_of(*[holder for holder in (net, optimizer) if isinstance(holder, Cell)])
        self._runner = stepping.JobRunner(dataclasses.replace(job, parameters=state), lasting=True)
        self._runner.place()

    @property
    def plan(self) -> Plan:
        """The plan being run."""
        return self._runner.plan

    def step(self, *inputs: Any) -> Run:
        """Run one step on new inputs, or on the last ones. A step that fails changes nothing."""
        inputs, planned = tuple(map(as_input, inputs)), self._runner.inputs
        if inputs and not same_form(inputs, planned):
            raise ValueError(f"This simulation takes ({_show(planned)}), not ({_show(inputs)}).")
        return self._runner.step(inputs)


def runner_of(simulation: Simulation) -> stepping.JobRunner:
    """What holds a simulation's state, for checkpoints."""
    return simulation._runner


def simulate(
    net: Network,
    *inputs: Any,
    optimizer: Any = None,
    steps: int = 1,
    input_grads: bool = False,
    **options: Any,
) -> Run:
    """Run sharded steps that differentiate the sum of the output, and return the last one."""
    require_positive(steps=steps)
    simulation = Simulation(net, *inputs, optimizer=optimizer, input_grads=input_grads, **options)
    for _ in range(steps - 1):
        simulation.step()
    return simulation.step()


def check(
    net: Network,
    *inputs: Any,
    optimizer: Any = None,
    steps: int = 1,
    input_grads: bool = True,
    precision: str = "float64",
    randomize: bool | None = None,
    seed: int = 0,
    **options: Any,
) -> Report:
    """Run sharded steps and compare everything with the unsharded run. Raises Mismatch.

    Upstream gradients are random. Inputs and parameters that are constant would hide faults, and
    are replaced by random ones; `randomize=True` replaces all, and False none. With
    `precision="native"` the network's own dtypes are kept; a custom kernel is checked in both.
    Raises Inconclusive if all outputs or
    all gradients are zero, infinite or NaN.
    """
    require_positive(steps=steps)
    one_of("precision", precision, ("float64", "native"))
    at_least("seed", int(seed) if hasattr(seed, "__index__") else seed, 0)
    if randomize not in (None, True, False):
        raise TypeError(f"randomize must be None, True or False, not {randomize!r}.")
    job = _job(net, inputs, optimizer, input_grads, options, checks=True)
    shared = {"steps": steps, "randomize": randomize, "seed": seed}
    report = stepping.check(job, float64=precision == "float64", **shared)
    if precision == "float64" and _has_narrow_kernel(report.plan.partition.graph):
        with suppress(Inconclusive):  # too coarse to add to what float64 has shown
            stepping.check(job, float64=False, **shared)
    return report


def _has_narrow_kernel(graph: Graph) -> bool:
    """A user's kernel may take another path in the dtype that it was written for."""
    for node in graph.nodes:
        if node.op.custom and node.op.defined.kernel:  # type: ignore[attr-defined]
            dtypes = {x.dtype for x in node.inputs} - {FLOAT64}
            if any(map(is_float, dtypes)):
                return True
    return False


def _require_pipeline(stages: int, settings: Settings) -> None:
    """A network that is cut into stages must not pass with its pipeline unchecked."""
    if stages > settings.pipeline_stages == 1 and settings.devices > 1 and settings.partitions:
        raise ValueError(
            f"The cells are in {stages} pipeline stages. Pass pipeline_stages={stages} to check "
            "that pipeline, or pipeline_stages=1 to check the network without one."
        )


def _job(
    net: Network,
    inputs: tuple[Any, ...],
    optimizer: Any,
    input_grads: bool,
    options: dict[str, Any],
    *,
    checks: bool = False,
) -> Job:
    if not callable(net) or isinstance(net, type):
        raise TypeError(f"The network must be a Cell or a function of Tensors, not {net!r}.")
    if not (optimizer is None or isinstance(optimizer, Optimizer)):
        raise TypeError(f"optimizer must be an optimizer such as nn.Momentum, not {optimizer!r}.")
    for name in options.keys() - _OPTIONS:
        raise TypeError(f"There is no option {name!r}. There are: {', '.join(sorted(_OPTIONS))}.")
    if input_grads not in (True, False):
        raise TypeError(f"input_grads must be True or False, not {input_grads!r}.")
    require_flat(inputs)

    def step(*args: Any) -> Any:
        tracer = active()
        assert tracer is not None
        call = traced_call(tracer, net, args)
        if checks and tracer.graph.stages and "pipeline_stages" not in options:
            _require_pipeline(len(set(tracer.graph.stages.values())), tracer.settings)
        if tracer.graph.losses:  # the network takes its own gradients
            if optimizer is not None:
                raise ValueError("This network takes its own gradients, so it takes no optimizer=.")
            return call.output
        state: list[Any] = [leaf.variable for leaf in tracer.graph.state.values()]
        trained = [*optimizer.parameters] if optimizer else []
        listed = set(map(id, trained))
        others = [p for p in state if p.requires_grad and p.follows is None and id(p) not in listed]
        positions = [i for i, x in enumerate(args) if input_grads and is_data(x)]
        _, gradients = differentiate(tracer, call, positions, trained + others)
        if optimizer:
            optimizer(gradients[: len(trained)])
        return call.output

    parameters = list(net.get_parameters()) if isinstance(net, Cell) else []
    settings = context._settings(**{"mode": "semi_auto_parallel", **options})
    return Job(step, tuple(map(as_input, inputs)), settings, parameters, training=True)


def _show(inputs: tuple[Any, ...]) -> str:
    return ", ".join(f"{x.dtype}{list(x.shape)}" if is_data(x) else repr(x) for x in inputs)
