"""The layouts in which a graph's inputs arrive."""

from __future__ import annotations

import math
from collections.abc import Sequence

from simparallel.errors import StrategyError
from simparallel.graph import Leaf, Value
from simparallel.host.types import Shape
from simparallel.layout import Axis, Layout
from simparallel.layout.layout import interned
from simparallel.planner.placement import device_matrix
from simparallel.planner.settings import Settings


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
    for leaf, counts in zip(inputs, strategy):
        _validate(leaf, counts, settings, len(ranks))
        dims = split_as(counts, len(ranks)).dims
        layouts[leaf.value] = Layout(ranks, dims, split=settings.split)
    return layouts


def split_as(counts: tuple[int, ...], devices: int) -> Layout:
    """An input's layout under one tuple of a dataset_strategy."""
    by_dim = [(str(dim), count) for dim, count in enumerate(counts)]
    axes = device_matrix(by_dim, devices, repeat_left=True)
    return Layout(range(devices), tuple(axes.get(str(dim), ()) for dim in range(len(counts))))


def local_counts(shapes: list[Shape], settings: Settings) -> Sequence[tuple[int, ...]]:
    """For inputs of which a rank is given these shapes, how many ways each dimension is split."""
    strategy = settings.dataset_strategy
    if isinstance(strategy, str) or not settings.partitions:
        rows = 1 if strategy == "full_batch" else settings.stage_devices
        return [(rows, *[1] * len(shape))[: len(shape)] for shape in shapes]
    if [len(counts) for counts in strategy] != [len(shape) for shape in shapes]:
        raise ValueError(f"dataset_strategy {strategy} does not fit inputs of shapes {shapes}.")
    return tuple(strategy)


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


def _validate(leaf: Leaf, counts: tuple[int, ...], settings: Settings, devices: int) -> None:
    shape = leaf.value.shape
    if len(counts) != len(shape):
        raise ValueError(f"dataset_strategy gives {counts} for {leaf.name} of shape {shape}.")
    if min(counts, default=1) < 1 or devices % math.prod(counts):
        raise _refusal(leaf, f"the product of {counts} must divide {devices}")
    if settings.split == "even" and any(size % count for size, count in zip(shape, counts)):
        raise _refusal(leaf, f"{counts} does not divide its shape")
    factors = {count for entry in settings.dataset_strategy for count in entry} - {1}
    split_dims = [count for count in counts if count > 1]
    if settings.rulebook.one_split_per_input and (len(split_dims) > 1 or len(factors) > 1):
        raise _refusal(leaf, "each input may split one dimension, and all by the same factor")


def _refusal(leaf: Leaf, reason: str) -> StrategyError:
    message = f"The dataset cannot split {leaf.name} {leaf.value.shape}: {reason} (rule dataset)."
    return StrategyError(message, rule="dataset", operator="VirtualDataset", name=leaf.name)
