"""An optimizer that is called outside any compiled code.

As in MindSpore, each rank updates the slices that it holds: those of the last sharded step, or in
data_parallel its own copies. The optimizer's state lies as they do, and stays there between calls.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from simparallel.errors import Unsupported
from simparallel.frontend import context
from simparallel.frontend.calling import Caller
from simparallel.layout import Layout
from simparallel.planner import Settings
from simparallel.tracing.job import as_input, is_data
from simparallel.tracing.parameter import laid_out, last_layout
from simparallel.tracing.values import tensor_of, tracing, value_of


def update(optimizer: Any, caller: Caller, gradients: Sequence[Any], *others: Any) -> Any:
    """`optimizer(gradients, *others)`."""
    if any(isinstance(x, tuple | list | dict) for x in others):
        raise Unsupported(
            "Outside jit, an optimizer takes only tensors and numbers after its first argument."
        )
    layouts = [last_layout(parameter) for parameter in optimizer.parameters]
    asked = context._settings()
    devices = max([len(x.ranks) for x in layouts if x], default=asked.devices)
    replicated = asked.mode == "data_parallel" or not any(layouts)
    if replicated:
        devices, layouts = asked.devices, [None] * len(layouts)
    # An operator that a rank applies to its own slices meets none of MindSpore's sharding rules.
    settings = Settings(devices, rules="any", dataset_strategy="full_batch")
    step = functools.partial(_step, optimizer)
    vars(step)["__name__"] = type(optimizer).__name__
    inputs = *map(as_input, gradients), *others, (len(gradients), *layouts)
    if replicated:
        return caller.call_update(step, inputs, settings)
    return caller.call(step, inputs, settings, reuse=True)


def _step(optimizer: Any, *inputs: Any) -> Any:
    count, *layouts = inputs[-1]
    gradients, others = list(inputs[:count]), inputs[count:-1]
    tracer = tracing()
    for index, (parameter, gradient, layout) in enumerate(
        zip(optimizer.parameters, gradients, layouts)
    ):
        fits = is_data(gradient) and gradient.shape == parameter.shape  # or the optimizer says so
        if fits and isinstance(layout, Layout) and len(layout.ranks) == tracer.settings.devices:
            held = laid_out(tracer.graph, value_of(gradient), layout)
            tracer.graph.state_of(parameter).like = held
            gradients[index] = tensor_of(held)
    return optimizer(tuple(gradients), *others)
