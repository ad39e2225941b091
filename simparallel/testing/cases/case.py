"""A case: a network as data, with its inputs, its strategies and its options."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from simparallel import api
from simparallel.checking import Report
from simparallel.driver import Run
from simparallel.dtypes import FLOAT16
from simparallel.errors import missing_name
from simparallel.frontend import nn
from simparallel.frontend.primitive import Primitive
from simparallel.graph import current
from simparallel.host.types import Array
from simparallel.operators import REGISTRY, Operator
from simparallel.report import Plan
from simparallel.testing.cases.blueprint import Blueprint
from simparallel.testing.cases.script import script
from simparallel.testing.cases.verdicts import OF_CHECK, conclusive, report_of
from simparallel.testing.derivatives import compare_with_differences
from simparallel.tracing.parameter import Parameter
from simparallel.tracing.tensor import Tensor
from simparallel.tracing.tracer import Tracer


@dataclass(frozen=True, eq=False, repr=False)
class Case:
    """A generated network with its data, strategies and options. It prints as a script.

    `options` are the keywords of the public calls, such as `devices`. `illegal` says which rule a
    strategy breaks, and is empty for a legal case. `blueprint` is not public.
    """

    options: Mapping[str, Any]
    blueprint: Blueprint
    illegal: str = ""

    @property
    def inputs(self) -> tuple[Array, ...]:
        """The network's inputs, of global shape."""
        return tuple([x.array for x in self.blueprint.operands if x.kind == "input"])

    @property
    def operators(self) -> tuple[str, ...]:
        """The types of its operators, in order."""
        return tuple([type(step.op).__name__ for step in self.blueprint.steps])

    def network(self) -> nn.Cell:
        """A new Cell, with its strategies set."""
        net: nn.Cell = _Network(self.blueprint)
        if self.blueprint.training.half:
            net.to_float(FLOAT16)
        if self.blueprint.training.micro_batches > 1:
            net = nn.GradAccumulationCell(net, self.blueprint.training.micro_batches)
        return net

    def plan(self, **options: Any) -> Plan:
        """`sp.plan` of this case. Keywords add to its options, or replace them."""
        plan: Plan = self._call(api.plan, options, *OF_CHECK, "steps")
        return plan

    def simulate(self, **options: Any) -> Run:
        """`sp.simulate` of this case. Keywords add to its options, or replace them."""
        run: Run = self._call(api.simulate, options, *OF_CHECK)
        return run

    def check(self, derivatives: bool = True, **options: Any) -> Report:
        """`sp.check` of this case, and of its gradients against finite differences.

        Raises Mismatch. A case that shows nothing, such as a ReLU of negative numbers, raises
        Inconclusive, or inside a Hypothesis test is rejected.
        """
        report = attempt(self, **options)
        if derivatives:
            check_derivatives(report)
        return conclusive(report)

    def script(self) -> str:
        """A standalone Python program that checks this case."""
        return script(self.blueprint, self.options, self.illegal)

    def __repr__(self) -> str:
        return f"\n{self.script()}"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))  # Hypothesis would list a dataclass's fields

    def _call(self, function: Any, options: Mapping[str, Any], *without: str) -> Any:
        net, training = self.network(), self.blueprint.training
        own = {"steps": training.steps, "randomize": False, "seed": self.blueprint.seed}
        own |= self.options
        keywords = {key: value for key, value in own.items() if key not in without}
        if training.optimizer and "optimizer" not in options:
            optimizer: Any = net.trainable_params()
            if training.centralized:
                optimizer = [{"params": optimizer, "grad_centralization": True}]
            for name, hyperparameters in training.optimizer:
                optimizer = getattr(nn, name)(optimizer, **hyperparameters)
            if training.loss_scale:
                scale = nn.DynamicLossScaleUpdateCell(*training.loss_scale)
                net = nn.TrainOneStepWithLossScaleCell(net, optimizer, scale)
            else:
                keywords["optimizer"] = optimizer
        return function(net, *self.inputs, **{**keywords, **options})


def attempt(case: Case, **options: Any) -> Report:
    """The report of `sp.check` on a case, even an inconclusive one, for those who count them."""
    return report_of(lambda: case._call(api.check, options))


def check_derivatives(report: Report) -> bool:
    """Compare the gradients of a checked network with finite differences. Raises Mismatch.

    The sharded and the unsharded run share their gradient rules, so `sp.check` cannot judge those.
    It returns False if it cannot judge either: at a kink, where rounding swamps the slope, or where
    a gradient is a convention.
    """
    return bool(compare_with_differences(report.plan.partition.graph))


class _Applied(Primitive):
    """An operator whose attributes are all set, so that it is called with tensors alone."""

    def __init__(self, op: Operator) -> None:
        self._op = op

    @property
    def name(self) -> str:
        return type(self._op).__name__

    def _trace(self, tracer: Tracer, *args: Any) -> Any:  # type: ignore[override]
        return self._apply(tracer, self._op, args)


def primitive(operator: str, /, **attributes: Any) -> Primitive:
    """Any operator, with all its attributes given here, as a primitive that takes only tensors.

    Printed cases use it where the primitive in `ops` has a signature of its own.
    """
    if operator not in REGISTRY:
        raise missing_name("ops", operator)
    return _Applied(REGISTRY[operator](**attributes))


class OnStage(nn.Cell):
    """One primitive as a cell of a pipeline stage."""

    def __init__(self, stage: int, op: Primitive) -> None:
        super().__init__()
        self.op, self.pipeline_stage = op, stage

    def construct(self, *args: Any) -> Any:
        return self.op(*args)


class _Network(nn.Cell):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.blueprint = blueprint
        for name, kind, array, *_ in blueprint.operands:
            if kind != "input":
                setattr(self, name, Parameter(array, requires_grad=kind == "weight"))
        for step in blueprint.steps:
            strategy = step.matrix.layouts() if step.matrix and step.strategy else step.strategy
            op = _Applied(step.op).shard(strategy, step.out_strategy)
            setattr(self, step.name, op if step.stage is None else OnStage(step.stage, op))

    def construct(self, *inputs: Tensor) -> Any:
        blueprint, given = self.blueprint, iter(inputs)
        tensors = {
            x.name: next(given) if x.kind == "input" else getattr(self, x.name)
            for x in blueprint.operands
        }
        for step in blueprint.steps:
            arguments = [tensors[x] if isinstance(x, str) else x for x in step.inputs]
            found = getattr(self, step.name)(*arguments)
            tensors.update(zip(step.outputs, found if isinstance(found, tuple) else (found,)))
        for node in current().nodes:
            node.site = None  # no line of the caller's describes a generated network
        outputs = tuple([tensors[name] for name in blueprint.outputs])
        return outputs[0] if len(outputs) == 1 else outputs
