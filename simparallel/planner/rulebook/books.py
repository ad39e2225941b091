"""The rulebooks. Each answers the same questions, so the planner never asks which one it has."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from simparallel.graph import Node
from simparallel.planner.rulebook import (
    backward,
    dense,
    indexing,
    newer,
    numeric,
    sliding,
    structural,
    upsampling,
)
from simparallel.planner.rulebook.entries import Entry


class DeviceCounts(NamedTuple):
    """The numbers of ranks that a job may have, as a test and in words."""

    include: Callable[[int], bool]
    words: str


_EVERY_COUNT = DeviceCounts(lambda count: True, "any number of devices")


@dataclass(frozen=True, eq=False)
class Rulebook:
    """What `rules=` accepts, and how it lays tensors out. Each default is the permissive answer."""

    # How each type of operator is treated, and how those are that have no entry.
    entries: Mapping[str, Entry]
    default_entry: Entry
    device_counts: DeviceCounts = _EVERY_COUNT

    # Strategies

    # Every split must divide its dimension.
    even_shards: bool = False
    # On a power of 2 ranks, each count of a strategy must be a power of 2 too.
    power_of_two_splits: bool = False
    # An operator without a strategy must split its batch. Otherwise it may stay whole.
    default_must_split: bool = False
    # That batch is split by its greatest common divisor with the number of ranks.
    default_by_common_divisor: bool = False
    # The types of operator whose strategy cannot be given as layouts.
    without_layouts: tuple[str, ...] = ()
    # A table that is split by hand into fields needs a strategy as well.
    manual_split_needs_strategy: bool = False
    # A Reshape's strategy lays out a parameter. For any other input it is refused.
    reshape_takes_strategy: bool = False
    # Some operators and layouts cannot have a dynamic dimension.
    limits_dynamic_shapes: bool = False

    # Where tensors lie

    # All users of a parameter must take it in one layout.
    one_layout_per_parameter: bool = False
    # A parameter that the network only reshapes is split over all ranks on dimension 0.
    splits_reshaped_parameters: bool = False
    # Such a parameter is refused if the ranks do not divide it. Otherwise it stays whole.
    reshaped_parameters_must_divide: bool = False
    # An out_strategy or a sharded optimizer may scatter dimension 0 alone.
    scatters_first_dimension_only: bool = False
    # A dataset_strategy may split one dimension of each input, and all by the same factor.
    one_split_per_input: bool = False
    # A graph that does not train returns its outputs as its inputs came.
    outputs_lie_like_inputs: bool = False

    # Communication

    # Layouts change by all_gather and slices (all_to_all if enabled), never by a direct exchange.
    redistributes_by_gathering: bool = False
    # On Ascend, a collective's group must be one that the servers can join.
    follows_ascend_wiring: bool = False

    # auto_parallel

    # The default of the setting of this name.
    fully_use_devices: bool = False
    # The number of ranks must divide each input's batch.
    search_needs_even_batch: bool = False
    search_ignores_out_strategy: bool = False
    # recursive_programming needs a power of 2 ranks.
    recursive_search_halves: bool = False

    # Pipelines

    # Only sharding_propagation can search a pipeline's strategies.
    pipeline_search_by_propagation_only: bool = False
    # Training needs at least as many micro-batches as stages.
    micro_batch_per_stage: bool = False
    # No operator takes a tensor from a later stage.
    stages_in_order: bool = False
    # The optimizer does not shard a parameter that several stages use.
    keeps_shared_parameters_whole: bool = False

    def entry(self, node: Node) -> Entry:
        return self.entries.get(node.kind, self.default_entry)

    def searched_factors(self, node: Node) -> str:
        """The factors that auto_parallel may split; "" stands for all."""
        searched = self.entry(node).searched
        return searched(node) if searched else ""

    def can_search(self, search_mode: str, devices: int) -> bool:
        halves = self.recursive_search_halves and search_mode == "recursive_programming"
        return not halves or devices.bit_count() == 1

    def scatter_dimensions(self, ndim: int) -> range:
        """The dimensions over which a pending sum, or a parameter's copies, may be scattered."""
        return range(min(ndim, 1) if self.scatters_first_dimension_only else ndim)


_FAMILIES = (backward, dense, indexing, numeric, sliding, structural, upsampling)

MINDSPORE = Rulebook(
    entries={kind: entry for family in _FAMILIES for kind, entry in family.ENTRIES.items()},
    default_entry=Entry(),
    device_counts=DeviceCounts(
        lambda count: count in (1, 2, 4) or (count % 8 == 0 and count <= 4096),
        "1, 2, 4 or a multiple of 8 devices up to 4096",
    ),
    even_shards=True,
    power_of_two_splits=True,
    default_must_split=True,
    without_layouts=("AvgPool", "BatchNorm", "Conv2D", "MaxPool", "OneHot"),
    manual_split_needs_strategy=True,
    one_layout_per_parameter=True,
    splits_reshaped_parameters=True,
    reshaped_parameters_must_divide=True,
    scatters_first_dimension_only=True,
    one_split_per_input=True,
    outputs_lie_like_inputs=True,
    redistributes_by_gathering=True,
    follows_ascend_wiring=True,
    fully_use_devices=True,
    search_needs_even_batch=True,
    search_ignores_out_strategy=True,
    pipeline_search_by_propagation_only=True,
    micro_batch_per_stage=True,
    stages_in_order=True,
    keeps_shared_parameters_whole=True,
)

MINDSPORE2 = dataclasses.replace(
    MINDSPORE,
    entries=newer.revised(dict(MINDSPORE.entries)),
    default_by_common_divisor=True,
    reshape_takes_strategy=True,
    limits_dynamic_shapes=True,
    reshaped_parameters_must_divide=False,
    without_layouts=(*MINDSPORE.without_layouts, "Concat", "Slice", "Stack", "StridedSlice"),
    fully_use_devices=False,
    search_needs_even_batch=False,
    search_ignores_out_strategy=False,
    recursive_search_halves=True,
    pipeline_search_by_propagation_only=False,
)

# Whatever the engine can run. A strategy that MindSpore accepts keeps its device matrix.
ANY = Rulebook(
    entries={kind: entry.without_limits() for kind, entry in MINDSPORE.entries.items()},
    default_entry=MINDSPORE.default_entry.without_limits(),
)

BY_NAME = {"mindspore": MINDSPORE, "any": ANY, "mindspore2": MINDSPORE2}
