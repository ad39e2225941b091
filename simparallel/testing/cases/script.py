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

_HELPERS = ("OnStage", "check_derivatives", "primitive", "revealing")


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
        made += _sharding(step)
        made = made if step.stage is None else f"OnStage({step.stage}, {made})"
        members.append(f"self.{step.name} = {made}")
        given = [f"self.{x}" if x in held else str(x) for x in step.inputs]
        calls.append(f"{', '.join(step.outputs)} = self.{step.name}({', '.join(given + trailing)})")
    keywords = _keywords(case.options)
    setup = ["net = Net()"]
    for index, (name, hyperparameters) in enumerate(case._optimizer):
        inner = "optimizer" if index else "net.trainable_params()"
        setup.append(f"optimizer = nn.{name}({', '.join([inner, *_keywords(hyperparameters)])})")
    if case._optimizer:
        keywords += ["optimizer=optimizer", f"steps={case._iterations}"]
    keywords += ["randomize=False", f"seed={case._seed}"]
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


def _imports(value: Any) -> Iterator[str]:
    """What the records among an operator's attributes need."""
    kind = type(value)
    if kind.__module__.startswith("simparallel."):
        yield f"from {kind.__module__} import {kind.__name__}"
    for item in value if isinstance(value, tuple) else ():
        yield from _imports(item)


def _data(operand: Operand) -> str:
    name, _, array, domain = operand
    bounds = () if domain is SIGNED else domain
    arguments = ", ".join(map(_literal, (array.shape, array.dtype, *bounds)))
    return f"{name} = revealing(rng, {arguments})"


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
