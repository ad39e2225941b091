"""enable_parallel_optimizer: a parameter's copies each keep one part of it, and of its state."""

from __future__ import annotations

import math

from simparallel.graph import Graph, Value
from simparallel.layout import Axes, Axis, Layout, ways
from simparallel.planner.settings import Settings


def shardable(graph: Graph, settings: Settings) -> set[Value]:
    """The trainable parameters that are large enough, and have not opted out."""
    if not settings.enable_parallel_optimizer:
        return set()
    return {
        leaf.value
        for leaf in graph.state.values()
        if leaf.variable is not None
        and leaf.variable.requires_grad
        and getattr(leaf.variable, "parallel_optimizer", True)
        and math.prod(leaf.value.shape) * leaf.value.dtype.itemsize
        >= settings.parallel_optimizer_threshold * 1024
    }


def sharded(value: Value, used: Layout, settings: Settings) -> Layout | None:
    """`used`, with one dimension also split among its copies; None if none divides.

    MindSpore tries dimension 0 only. With a shard size, the nearest copies form a group.
    """
    size = settings.optimizer_weight_shard_size
    left = used.copies if size == -1 else size
    if left == 1 or used.copies % left or used.ranges:
        return None
    group: Axes = ()
    for count, stride in _unused_axes(used):
        if (taken := math.gcd(count, left)) > 1:
            group, left = (Axis(taken, stride), *group), left // taken
    for dim in settings.rulebook.scatter_dimensions(value.ndim):
        axes = used.dims[dim] + group
        if value.shape[dim] % ways(axes) == 0:
            return used.with_dims((*used.dims[:dim], axes, *used.dims[dim + 1 :]))
    return None


def _unused_axes(layout: Layout) -> list[Axis]:
    """The axes along which ranks hold copies, minor to major."""
    used = sorted(sum(layout.dims, ()), key=lambda axis: axis.stride)
    lows = [1, *[axis.size * axis.stride for axis in used]]
    highs = [*[axis.stride for axis in used], len(layout.ranks)]
    return [Axis(high // low, low) for low, high in zip(lows, highs)]
