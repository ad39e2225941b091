"""The state that MindSpore's optimizers keep in another form than ours, as checkpoints hold it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from simparallel.errors import Unsupported
from simparallel.frontend import nn
from simparallel.host.types import Array
from simparallel.tracing.parameter import Parameter
from simparallel.tracing.tensor import Tensor

# AdaFactor's mean squares, and the dimension of size 1 that only ours have.
_SQUARES = re.compile(r"(exp_avg_sq|exp_avg_sq_row|exp_avg_sq_col)\.(.+)")
_UNIT_AXES = {"exp_avg_sq": (), "exp_avg_sq_row": (-1,), "exp_avg_sq_col": (-2,)}


def _renamed(net: nn.Cell) -> dict[str, tuple[Parameter, tuple[int, ...]]]:
    """By MindSpore's name, each parameter that has another here, and its extra dimensions."""
    return {
        f"{match[1]}_{match[2]}": (state, _UNIT_AXES[match[1]])
        for _, cell in net.cells_and_names()
        if isinstance(cell, nn.AdaFactor)
        for state in cell.exp_avg_sq
        if (match := _SQUARES.fullmatch(state.name))
    }


def _optimizers(net: nn.Cell) -> list[nn.Optimizer]:
    return [cell for _, cell in net.cells_and_names() if isinstance(cell, nn.Optimizer)]


def _steps(state: Mapping[str, Any], optimizer: nn.Optimizer) -> int:
    return int(np.asarray(state.get(optimizer.global_step.name, optimizer.global_step)).item())


def _derived(optimizer: nn.Optimizer, state: Mapping[str, Any]) -> dict[str, Array]:
    """What MindSpore stores beside this state, where we compute it from `global_step`."""
    steps = _steps(state, optimizer)
    prefix = optimizer.global_step.name.removesuffix("global_step")
    if isinstance(optimizer, nn.Adam):
        shape = (1,) if isinstance(optimizer, nn.LazyAdam) else ()
        return {
            f"{prefix}beta1_power": np.full(shape, optimizer.beta1**steps, np.float32),
            f"{prefix}beta2_power": np.full(shape, optimizer.beta2**steps, np.float32),
        }
    if isinstance(optimizer, nn.AdaFactor):
        return {f"{prefix}afactor_step": np.full(1, steps, np.float32)}
    if isinstance(optimizer, nn.SGD):  # whose "stat" marks a velocity that has not begun
        return {
            x.name.replace("accum.", "stat.", 1): np.full(state[x.name].shape, steps == 0, x.dtype)
            for x in optimizer.accum
            if x.name in state
        }
    return {}


def to_save(net: nn.Cell, state: Mapping[str, Any]) -> dict[str, Any]:
    """A cell's state, whole or sliced, by MindSpore's names and in its shapes."""
    found = dict(state)
    for name, (parameter, axes) in _renamed(net).items():
        if parameter.name in found:
            found[name] = np.asarray(found.pop(parameter.name)).squeeze(axes)
    for optimizer in _optimizers(net):
        for name, array in _derived(optimizer, state).items():
            found.setdefault(name, array)
    return found


def to_load(net: nn.Cell, saved: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's entries, by a cell's names and in its shapes."""
    found, parameters = dict(saved), net.parameters_dict()
    for optimizer in _optimizers(net):
        for name, implied in _derived(optimizer, parameters | found).items():
            if name in found and name not in parameters:
                _require_implied(
                    optimizer, name, found.pop(name), implied, _steps(found, optimizer)
                )
    for name, (state, axes) in _renamed(net).items():
        if name in found:
            found[state.name] = Tensor(np.expand_dims(found.pop(name).asnumpy(), axes))
    return found


def _require_implied(
    optimizer: nn.Optimizer, name: str, given: Tensor, implied: Array, steps: int
) -> None:
    """Refuse a value from which MindSpore would go on otherwise than we do from `global_step`."""
    if isinstance(optimizer, nn.SGD) and not optimizer.dampening:  # only that reads "stat"
        return
    # MindSpore multiplies its powers in float32, step by step.
    rounding = np.finfo(np.float32).eps * (steps + 1)
    if not np.allclose(given.asnumpy(), implied.flat[0], rtol=rounding, atol=1e-7):
        raise Unsupported(
            f"{name!r} is {given.asnumpy().flat[0]:g} in the checkpoint, but here it follows from "
            f"global_step, and would be {implied.flat[0]:g} at step {steps}. Load both or "
            "neither, into an optimizer with the same options."
        )
