"""What a checked case reached: kinds of split, and kinds of data, size and training."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from simparallel.checking import Report
from simparallel.dtypes import is_float
from simparallel.graph import Blocks, Node, Window
from simparallel.layout import Layout
from simparallel.planner import given_layouts
from simparallel.planner.partition import Partition
from simparallel.planner.placement import Placement
from simparallel.testing.cases import Case

SPLIT_KINDS = (
    "free dimension",
    "reduced dimension",
    "normalised or class dimension",
    "blocks of a dimension",
    "halo",
    "halo wider than a shard",
    "uneven shards",
    "empty shards",
    "repeated calculation",
    "pipeline stages",
    "sharded optimizer",
)
FEATURES = (
    "over 2**14 elements",
    "over 2**17 elements",
    "a dimension over 1000",
    "over 3 million multiply-adds a rank",
    "over 16 ranks",
    "NaN",
    "infinity",
    "ties and zeros",
    "large values",
    "tiny values",
    "integers alone",
    "native precision",
    "to_float",
    "optimizer",
    "loss scaling",
    "micro-batches",
    "layouts in shard",
    "data_parallel",
    "auto_parallel",
    "enable_alltoall",
    "gradients_mean",
    "optimizer_weight_shard_size",
    "gradient_accumulation_shard=False",
    "gradient_fp32_sync=False",
)


def split_kinds(report: Report) -> set[str]:
    """Which of SPLIT_KINDS a check had."""
    partition = report.plan.partition
    found = {kind for pair in partition.placements.items() for kind in _split_kinds(*pair)}
    if partition.settings.pipeline_stages > 1:
        found.add("pipeline stages")
    if _shards_state(partition):
        found.add("sharded optimizer")
    return found


def features(case: Case, report: Report) -> set[str]:
    """Which of FEATURES a check had."""
    settings, placements = report.plan.partition.settings, report.plan.partition.placements
    training, arrays = case.blueprint.training, [x.array for x in case.blueprint.operands]
    floats = [np.abs(x.astype(float)) for x in arrays if is_float(x.dtype)]
    size, peaks = max([x.size for x in arrays], default=0), [x.max() for x in floats]
    work = [
        math.prod(node.outputs[0].shape) * node.rule.terms // placement.workers
        for node, placement in placements.items()
        if node.op.linear
    ]
    sharded = _shards_state(report.plan.partition)
    had = {
        "over 2**14 elements": size > 2**14,
        "over 2**17 elements": size > 2**17,
        "a dimension over 1000": any(length > 1000 for x in arrays for length in x.shape),
        "over 3 million multiply-adds a rank": max(work, default=0) > 3 << 20,
        "over 16 ranks": settings.devices > 16,
        "NaN": np.isnan(peaks).any(),
        "infinity": any(np.isinf(x).any() for x in floats),
        "ties and zeros": any((x == 0).sum() > 1 for x in floats),
        "large values": any(100 < peak < np.inf for peak in peaks),
        "tiny values": any(0 < peak < 1e-3 for peak in peaks),
        "integers alone": arrays and all(x.dtype.kind == "i" for x in arrays),
        "native precision": case.options.get("precision") == "native",
        "to_float": training.half,
        "optimizer": training.optimizer,
        "loss scaling": training.loss_scale,
        "micro-batches": training.micro_batches > 1,
        "layouts in shard": any(given_layouts.INPUTS in node.attributes for node in placements),
        "data_parallel": settings.mode == "data_parallel",
        "auto_parallel": settings.mode == "auto_parallel",
        "enable_alltoall": settings.enable_alltoall,
        "gradients_mean": settings.gradients_mean,
        "optimizer_weight_shard_size": sharded and settings.optimizer_weight_shard_size != -1,
        "gradient_accumulation_shard=False": sharded and not settings.gradient_accumulation_shard,
        "gradient_fp32_sync=False": not settings.gradient_fp32_sync,
    }
    return {name for name in FEATURES if had[name]}


def _shards_state(partition: Partition) -> bool:
    """Whether the optimizer's sharding has left some parameter with fewer copies than its user."""
    state = {leaf.value for leaf in partition.graph.state.values()}
    return partition.settings.enable_parallel_optimizer and any(
        value in state and partition.home(value).copies < layout.copies
        for node in partition.chosen
        for value, layout in zip(node.inputs, partition.placements[node].inputs)
    )


def _split_kinds(node: Node, placement: Placement) -> Iterator[str]:
    """Which of SPLIT_KINDS a placement has."""
    rule = node.rule
    if 1 < placement.workers < len(placement.ranks):
        yield "repeated calculation"
    for factor in placement.axes:
        ties = {type(tie) for tie in rule.tied.values() if tie.factor == factor}
        if factor in rule.coupled:
            yield "normalised or class dimension"
        elif factor in rule.reduced:
            yield "reduced dimension"
        elif Window not in ties:
            yield "blocks of a dimension" if Blocks in ties else "free dimension"
    for operand, (value, layout) in enumerate(zip(node.inputs, placement.inputs)):
        if any(size % count for size, count in zip(value.shape, layout.splits)):
            yield "uneven shards"
            spans = [x for dim, size in enumerate(value.shape) for x in layout.spans(dim, size)]
            if any(span.start == span.stop for span in spans):
                yield "empty shards"
        if rule.tied and (wanted := placement.with_halo(rule, operand)) is not layout:
            yield from _halos(value.shape, layout, wanted)


def _halos(shape: tuple[int, ...], layout: Layout, wanted: Layout) -> Iterator[str]:
    for dim, size in enumerate(shape):
        held = layout.spans(dim, size)
        for own, need in enumerate(wanted.spans(dim, size)):
            for other, span in enumerate(held):
                if other != own and max(need.start, span.start) < min(need.stop, span.stop):
                    yield "halo" if abs(other - own) == 1 else "halo wider than a shard"
