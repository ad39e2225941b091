"""The layouts in which a graph's inputs arrive."""

from __future__ import annotations

import math
from typing import Any

from simparallel.errors import StrategyError
from simparallel.graph import Leaf, Value
from simparallel.host.types import Shape
from simparallel.layout import Axis, Layout
from simparallel.layout.layout import interned
from simparallel.planner.placement import device_matrix
from simparallel.planner.settings import Settings, is_strategy


def input_layouts(inputs: list[Leaf], settings: Settings, ranks: range) -> dict[Value, Layout]:
    """With dataset_strategy="as_used" there are none: each input lies as its first user needs."""
    strategy = settings.dataset_strategy
    if strategy == "as_used" and settings.partitions:
        return {}
    if isinstance(strategy, str) or not settings.partitions:
        return {leaf.value: _by_batch(leaf, settings, ranks) for leaf in inputs}
    # Where the data comes through GetNext, the strategy describes that and not the arguments.
    inputs = [leaf for leaf in inputs if leaf.name.startswith("GetNext")] or inputs
    if len(strategy) != len(inputs):
        raise ValueError(
            f"dataset_strategy {strategy} has {len(strategy)} tuples for {len(inputs)} inputs."
        )
    layouts = {}
    for leaf, entry in zip(inputs, strategy):
        _validate(leaf, entry, settings, len(ranks))
        dims = _split_as(entry, len(ranks)).dims
        layouts[leaf.value] = Layout(ranks, dims, split=settings.split)
    return layouts


def _split_as(entry: tuple[int, ...] | Layout, devices: int, *, repeat_left: bool = True) -> Layout:
    """An input's layout under one entry of a dataset_strategy."""
    if isinstance(entry, Layout):
        return entry
    by_dim = [(str(dim), count) for dim, count in enumerate(entry)]
    axes = device_matrix(by_dim, devices, repeat_left=repeat_left)
    return Layout(range(devices), tuple(axes.get(str(dim), ()) for dim in range(len(entry))))


def repeated_on_right(strategy: tuple[Any, ...], devices: int) -> tuple[Any, ...]:
    """A dataset_strategy in which the ranks that have the same data are neighbours."""
    if not is_strategy(strategy) or any(
        min(x, default=1) < 1 or devices % math.prod(x) for x in strategy
    ):
        return strategy  # which has its axes already, or is refused
    return tuple([_split_as(entry, devices, repeat_left=False) for entry in strategy])


def rank_layouts(shapes: list[Shape], settings: Settings) -> list[Layout]:
    """For inputs of which a rank is given these shapes, their layouts on a stage."""
    strategy = settings.dataset_strategy
    if isinstance(strategy, str) or not settings.partitions:
        rows = 1 if strategy == "full_batch" else settings.stage_devices
        strategy = [(rows, *[1] * len(shape))[: len(shape)] for shape in shapes]
    layouts = [_split_as(entry, settings.stage_devices) for entry in strategy]
    if [len(layout.dims) for layout in layouts] != [len(shape) for shape in shapes]:
        raise ValueError(f"dataset_strategy {strategy} does not fit inputs of shapes {shapes}.")
    return layouts


def batch_split(value: Value, ranks: range, split: str) -> Layout:
    """Dimension 0 over all ranks if that can be done, and otherwise whole."""
    dims: list[tuple[Axis, ...]] = [()] * value.ndim
    if dims and len(ranks) > 1 and (split != "even" or value.shape[0] % len(ranks) == 0):
        dims[0] = (Axis(len(ranks), 1),)
    return interned(ranks, tuple(dims), (), "sum", split)


def whole(value: Value, ranks: range, split: str) -> Layout:
    return interned(ranks, ((),) * value.ndim, (), "sum", split)


def _by_batch(leaf: Leaf, settings: Settings, ranks: range) -> Layout:
    value = leaf.value
    if settings.dataset_strategy == "full_batch" and settings.partitions:
        return whole(value, ranks, settings.split)
    strict = settings.mode == "data_parallel" or (
        settings.mode == "auto_parallel" and settings.rulebook.search_needs_even_batch
    )
    if strict and settings.split == "even" and value.ndim and value.shape[0] % len(ranks):
        raise _refusal(
            leaf,
            f"{len(ranks)} ranks do not divide its batch of {value.shape[0]}, "
            f"as {settings.mode} needs",
        )
    return batch_split(value, ranks, settings.split)


def _validate(leaf: Leaf, entry: Any, settings: Settings, devices: int) -> None:
    shape, counts = leaf.value.shape, entry.splits if isinstance(entry, Layout) else entry
    if len(counts) != len(shape):
        raise ValueError(f"dataset_strategy gives {counts} for {leaf.name} of shape {shape}.")
    if min(counts, default=1) < 1 or devices % math.prod(counts):
        raise _refusal(leaf, f"the product of {counts} must divide {devices}")
    if settings.split == "even" and any(size % count for size, count in zip(shape, counts)):
        raise _refusal(leaf, f"{counts} does not divide its shape")
    if isinstance(entry, Layout):
        if len(entry.ranks) != devices:
            raise _refusal(leaf, f"its layout has {len(entry.ranks)} ranks, and not {devices}")
        return
    factors = {count for each in settings.dataset_strategy for count in each} - {1}
    split_dims = [count for count in counts if count > 1]
    if settings.rulebook.one_split_per_input and (len(split_dims) > 1 or len(factors) > 1):
        raise _refusal(leaf, "each input may split one dimension, and all by the same factor")


def _refusal(leaf: Leaf, reason: str) -> StrategyError:
    message = f"The dataset cannot split {leaf.name} {leaf.value.shape}: {reason} (rule dataset)."
    return StrategyError(message, rule="dataset", operator="VirtualDataset", name=leaf.name)
