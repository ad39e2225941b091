"""The state that MindSpore's optimizers keep in another form than ours, as checkpoints hold it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from simparallel.frontend import nn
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


def _derived(optimizer: nn.Optimizer) -> dict[str, Any]:
    """What MindSpore stores, where we compute it from `global_step`."""
    steps = optimizer.global_step.asnumpy().item()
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
            x.name.replace("accum.", "stat.", 1): np.full(x.shape, steps == 0, x.dtype)
            for x in optimizer.accum
        }
    return {}


def _all_derived(net: nn.Cell) -> dict[str, Any]:
    optimizers = [cell for _, cell in net.cells_and_names() if isinstance(cell, nn.Optimizer)]
    return {name: x for optimizer in optimizers for name, x in _derived(optimizer).items()}


def to_save(net: nn.Cell) -> dict[str, Any]:
    """A cell's state, by MindSpore's names and in its shapes."""
    found: dict[str, Any] = net.parameters_dict()
    for name, (state, axes) in _renamed(net).items():
        found[name] = found.pop(state.name).asnumpy().squeeze(axes)
    return _all_derived(net) | found


def to_load(net: nn.Cell, saved: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's entries, by a cell's names and in its shapes."""
    needless = _all_derived(net).keys() - net.parameters_dict().keys()
    found = {name: x for name, x in saved.items() if name not in needless}
    for name, (state, axes) in _renamed(net).items():
        if name in found:
            found[state.name] = Tensor(np.expand_dims(found.pop(name).asnumpy(), axes))
    return found
