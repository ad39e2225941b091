"""How a case is trained: its optimizer, micro-batches, loss scale, precision and stages."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from functools import cache
from typing import Any

from simparallel.dtypes import FLOAT16, DType
from simparallel.frontend import nn
from simparallel.planner import Settings
from simparallel.planner.strategy import divisors
from simparallel.testing.cases.draws import Source

# The names and keywords of an optimizer, and of those that wrap it.
Recipe = tuple[tuple[str, dict[str, Any]], ...]

_HYPERPARAMETERS: dict[str, tuple[Any, ...]] = {
    "learning_rate": (0.01,),
    "momentum": (0.9, 0.5),
    "weight_decay": (0.0, 0.1),
    "loss_scale": (1.0, 4.0),
    "use_nesterov": (False, True),
    "nesterov": (False, True),
    "steps": (2,),
    "clip_norm": (1.0, 0.05, 1e4),
    "use_clip": (False, True),
    "l1": (0.0, 0.01),
    "l2": (0.0, 0.1),
}


@dataclass(frozen=True)
class Training:
    """`loss_scale` has the arguments of a DynamicLossScaleUpdateCell. `half` is `to_float`."""

    optimizer: Recipe = ()
    steps: int = 1
    centralized: bool = False
    loss_scale: tuple[int, ...] = ()
    micro_batches: int = 1
    half: bool = False


def optimizing(draw: Source, computed: DType) -> Training:
    """An optimizer in `nn` with its keywords, and sometimes another that wraps it."""
    plain, wrappers = _optimizers()
    layers = [draw.choice(plain) if draw.below(6) else plain[0]]
    if draw.one_in(3):
        layers.append(draw.choice(wrappers))
    recipe = tuple(
        (name, {key: draw.choice(_HYPERPARAMETERS[key]) for key in keywords})
        for name, keywords in layers
    )
    # In float16 a large scale overflows some ranks' partial sums, which is a true mismatch.
    scale = 2 if computed == FLOAT16 else 1024
    loss_scale = (scale, 2, draw.integer(1, 2)) if draw.one_in(3) else ()
    return Training(recipe, draw.choice((2, 2, 2, 3)), draw.one_in(10), loss_scale)


def optimizer_sharding(draw: Source, settings: Settings) -> dict[str, Any]:
    """Options that split the optimizer's state, more often than not."""
    if not draw.below(3):
        return {}
    found = {"enable_parallel_optimizer": True, "parallel_optimizer_threshold": 0}
    if draw.one_in(8):
        found["parallel_optimizer_threshold"] = 1
    if draw.one_in(2):
        sizes = divisors(settings.stage_devices)
        found["optimizer_weight_shard_size"] = draw.choice(sizes[1:-1] or sizes)
    if draw.one_in(3):
        found["gradient_accumulation_shard"] = False
    return found


@cache
def _optimizers() -> tuple[list[tuple[str, list[str]]], ...]:
    """Those that take parameters and those that take an optimizer, with the keywords to draw."""
    found: tuple[list[tuple[str, list[str]]], ...] = [], []
    for name in sorted(nn.__all__, key=lambda name: (name != "Momentum", name)):
        kind = getattr(nn, name)
        if isinstance(kind, type) and issubclass(kind, nn.Optimizer) and kind is not nn.Optimizer:
            first, *rest = inspect.signature(kind).parameters.values()
            drawn = [x for x in rest if x.name in _HYPERPARAMETERS and x.default is not None]
            if all(x in drawn or x.default is not x.empty for x in rest):
                found[first.name == "optimizer"].append((name, [x.name for x in drawn]))
    return found
