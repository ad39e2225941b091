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
from simparallel.testing.cases.case import Case, Operand, Step
from simparallel.testing.cases.training import Training
from simparallel.testing.cases.values import repeated

_HELPERS = (
    "OnStage",
    "check_derivatives",
    "primitive",
    "repeated",
    "revealing",
    "sprinkled",
    "tied",
)


def script(case: Case) -> str:
    parameters = [x for x in case._operands if x.kind != "input"]
    inputs = ", ".join(x.name for x in case._operands if x.kind == "input")
    held = {x.name for x in parameters}
    members = [
        f"self.{x.name} = sp.Parameter({x.name}{', requires_grad=False' * (x.kind == 'state')})"
        for x in parameters
    ]
    calls = []
    for step in case._steps:
        made, trailing = _construction(step)
        if step.matrix:
            members.append(f"layout = sp.parallel.Layout({step.matrix.sizes}, {step.matrix.names})")
        made += _sharding(step)
        made = made if step.stage is None else f"OnStage({step.stage}, {made})"
        members.append(f"self.{step.name} = {made}")
        given = [f"self.{x}" if x in held else str(x) for x in step.inputs]
        calls.append(f"{', '.join(step.outputs)} = self.{step.name}({', '.join(given + trailing)})")
    setup, keywords = _setup(case._training)
    keywords = [*_keywords(case.options), *keywords, "randomize=False", f"seed={case._seed}"]
    body = [
        f"rng = np.random.default_rng({case._seed})",
        *map(_data, case._operands),
        "\n\nclass Net(nn.Cell):\n    def __init__(self):\n        super().__init__()",
        *[f"        {line}" for line in members],
        f"\n    def construct(self, {inputs}):",
        *[f"        {line}" for line in calls],
        f"        return {', '.join(case._outputs)}\n\n",
        *setup,
        *[f"# This must raise StrategyError: {case.illegal}."] * bool(case.illegal),
        f"report = sp.check(net, {', '.join(filter(None, [inputs, *keywords]))})",
        "check_derivatives(report)",
        "print(report)",
    ]
    text = "\n".join(body)
    helpers = [name for name in _HELPERS if f"{name}(" in text]
    head = [
        *["import ml_dtypes"] * ("ml_dtypes." in text),
        "import numpy as np\n",
        "import simparallel as sp",
        "from simparallel import nn, ops",
        *sorted({line for step in case._steps for line in _imports(tuple(vars(step.op).values()))}),
        f"from simparallel.testing.cases import {', '.join(helpers)}",
    ]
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
        return f"({', '.join(map(_literal, value))}{',' * (len(value) == 1)})"
    return repr(value)
