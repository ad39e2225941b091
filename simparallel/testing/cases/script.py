"""A case as a program that a person could have written."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from simparallel.checking.data import SIGNED
from simparallel.frontend import ops
from simparallel.frontend.primitive import primitive_for
from simparallel.testing.cases.blueprint import Blueprint, Operand, Step
from simparallel.testing.cases.training import Training
from simparallel.testing.cases.values import repeated

_HELPERS = (
    "OnStage",
    "check_derivatives",
    "masked",
    "primitive",
    "repeated",
    "revealing",
    "sprinkled",
    "tied",
)


def script(blueprint: Blueprint, options: Mapping[str, Any], illegal: str) -> str:
    parameters = [x for x in blueprint.operands if x.kind != "input"]
    inputs = ", ".join(x.name for x in blueprint.operands if x.kind == "input")
    held = {x.name for x in parameters}
    members = []
    for x in parameters:
        frozen = ", requires_grad=False" if x.kind == "state" else ""
        members.append(f"self.{x.name} = sp.Parameter({x.name}{frozen})")
    calls = []
    for step in blueprint.steps:
        made, trailing = _construction(step)
        if step.matrix:
            members.append(f"layout = sp.parallel.Layout({step.matrix.sizes}, {step.matrix.names})")
        made += _sharding(step)
        made = made if step.stage is None else f"OnStage({step.stage}, {made})"
        members.append(f"self.{step.name} = {made}")
        given = [f"self.{x}" if x in held else str(x) for x in step.inputs]
        calls.append(f"{', '.join(step.outputs)} = self.{step.name}({', '.join(given + trailing)})")
    setup, keywords = _setup(blueprint.training)
    if illegal:
        setup.append(f"# This must raise StrategyError: {illegal}.")
    keywords = [*_keywords(options), *keywords, "randomize=False", f"seed={blueprint.seed}"]
    body = [
        f"rng = np.random.default_rng({blueprint.seed})",
        *map(_data, blueprint.operands),
        "\n\nclass Net(nn.Cell):\n    def __init__(self):\n        super().__init__()",
        *[f"        {line}" for line in members],
        f"\n    def construct(self, {inputs}):",
        *[f"        {line}" for line in calls],
        f"        return {', '.join(blueprint.outputs)}\n\n",
        *setup,
        f"report = sp.check(net, {', '.join(filter(None, [inputs, *keywords]))})",
        "check_derivatives(report)",
        "print(report)",
    ]
    text = "\n".join(body)
    helpers = [name for name in _HELPERS if f"{name}(" in text]
    attributes = tuple([x for step in blueprint.steps for x in vars(step.op).values()])
    head = [
        "import numpy as np\n",
        "import simparallel as sp",
        "from simparallel import nn, ops",
        *sorted(set(_imports(attributes))),
        f"from simparallel.testing.cases import {', '.join(helpers)}",
    ]
    if "ml_dtypes." in text:
        head.insert(0, "import ml_dtypes")
    return "\n".join(head) + f"\n\n{text}\n"


def _setup(training: Training) -> tuple[list[str], list[str]]:
    """The lines that make `net`, and the keywords with which it is trained."""
    lines = ["net = Net().to_float(np.float16)" if training.half else "net = Net()"]
    if training.micro_batches > 1:
        lines.append(f"net = nn.GradAccumulationCell(net, {training.micro_batches})")
    if not training.optimizer:
        return lines, []
    inner = "net.trainable_params()"
    if training.centralized:
        inner = f'[{{"params": {inner}, "grad_centralization": True}}]'
    for name, hyperparameters in training.optimizer:
        lines.append(f"optimizer = nn.{name}({', '.join([inner, *_keywords(hyperparameters)])})")
        inner = "optimizer"
    if not training.loss_scale:
        return lines, ["optimizer=optimizer", f"steps={training.steps}"]
    lines.append(f"scale = nn.DynamicLossScaleUpdateCell{training.loss_scale}")
    lines.append("net = nn.TrainOneStepWithLossScaleCell(net, optimizer, scale)")
    return lines, [f"steps={training.steps}"]


def _imports(value: Any) -> Iterator[str]:
    """What the records among an operator's attributes need."""
    kind = type(value)
    if kind.__module__.startswith("simparallel."):
        yield f"from {kind.__module__} import {kind.__name__}"
    for item in value if isinstance(value, tuple) else ():
        yield from _imports(item)


def _data(operand: Operand) -> str:
    name, _, array, domain, edits = operand
    shape, bounds = array.shape, () if domain is SIGNED else domain
    for count in [arguments[0] for edit, arguments in edits if edit is repeated]:
        shape = (shape[0] // count, *shape[1:])
    made = f"revealing(rng, {', '.join(map(_literal, (shape, array.dtype, *bounds)))})"
    for edit, arguments in edits:
        made = f"{edit.__name__}({', '.join([made, *map(_literal, arguments)])})"
    return f"{name} = {made}"


def _construction(step: Step) -> tuple[str, list[str]]:
    """The expression that makes a step's primitive, and the arguments that follow its tensors."""
    op = step.op
    kind: Any = type(op)
    fields = {field.name: field for field in dataclasses.fields(op) if field.init}
    changed = {
        name: getattr(op, name)
        for name, field in fields.items()
        if _literal(getattr(op, name)) != _literal(field.default)
    }
    at_call = [_literal(getattr(op, name)) for name in op.arguments]
    plain = kind.public and getattr(ops, kind.__name__) is primitive_for(kind)
    if plain and op.arguments:
        tensors = list(inspect.signature(op.rule).parameters.values())
        plain = len(tensors) == len(step.inputs) and all(
            x.kind is not x.VAR_POSITIONAL for x in tensors
        )
        plain &= all(fields[name].default is not dataclasses.MISSING for name in op.arguments)
    if not plain:
        return f"primitive({', '.join([repr(kind.__name__), *_keywords(changed)])})", []
    fixed = {name: value for name, value in changed.items() if name not in op.arguments}
    return f"ops.{kind.__name__}({', '.join(_keywords(fixed))})", at_call


def _sharding(step: Step) -> str:
    given = [str(x) for x in (step.strategy, step.out_strategy) if x is not None]
    if step.matrix:
        layouts = "".join(f"layout({', '.join(map(repr, x))}), " for x in step.matrix.maps)
        given[0] = f"({layouts.rstrip()})"
    return f".shard({', '.join(given)})" if given else ""


def _keywords(values: Mapping[str, Any]) -> list[str]:
    return [f"{name}={_literal(value)}" for name, value in values.items()]


def _literal(value: Any) -> str:
    if isinstance(value, np.dtype):
        return {"bfloat16": "ml_dtypes.bfloat16", "bool": "bool"}.get(value.name, f"np.{value}")
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if type(value) is tuple:
        items = ", ".join(map(_literal, value))
        return f"({items},)" if len(value) == 1 else f"({items})"
    return repr(value)
