"""MindSpore's treatment of gathers, scatters and segment reductions."""

from __future__ import annotations

import math
from collections.abc import Iterator

from simparallel.graph import Node
from simparallel.operators import REGISTRY
from simparallel.planner.placement import Placement
from simparallel.planner.rulebook.dense import ties
from simparallel.planner.rulebook.entries import (
    Entry,
    Hazard,
    Refusal,
    Strategy,
    batch_only,
)
from simparallel.planner.rulebook.structural import local_rows

ENTRIES: dict[str, Entry] = {}


def _axis(node: Node) -> int:
    axis: int = node.op.address.axis
    return axis % node.inputs[0].ndim


def _aligned(node: Node, strategy: Strategy) -> Iterator[Refusal]:
    width = node.inputs[0].shape[-1] // strategy[0][-1]
    if width % 8 and width != 1 and node.attributes.get("primitive_target") != "CPU":
        yield Refusal(
            "gather-alignment",
            f"leaves each rank {width} of its table's last dimension, where MindSpore needs 1 or a "
            "multiple of 8 unless primitive_target is 'CPU' (rules='any' does not)",
        )


def _gather(node: Node, strategy: Strategy, devices: int) -> Iterator[Refusal]:
    (table, indices), axis, rows = strategy, _axis(node), node.inputs[0].shape[0]
    if node.op.address.origin:
        yield Refusal(
            "lookup-offset",
            "needs offset 0: MindSpore 1.7 shards as if it were an axis (rules='any' does not)",
        )
    yield from _aligned(node, strategy)
    if len(table) > 2 or not indices:
        yield Refusal(
            "gather-ndim",
            "needs a table of 1 or 2 dimensions and indices of at least 1 (rules='any' does not)",
        )
        return
    if axis and rows % math.prod(table):
        yield Refusal("gather-rows", f"needs {math.prod(table)} to divide its table's {rows} rows")
    if table[axis] > 1 and max(indices) > 1:
        paired = axis == 0 and table[1:] == indices[1:] == (1,)
        if not paired or table[0] * indices[0] != devices:
            yield Refusal(
                "gather-both",
                "can split both its axis and its indices only as ((m, 1), (d, 1)), on axis 0, with "
                f"m * d = {devices}",
            )
    elif table[axis] > 1 and math.prod(table) != devices and max(table[1:], default=1) > 1:
        yield Refusal(
            "gather-repeat",
            f"splits its axis and its table's dimension 1, so it must use all {devices} ranks",
        )


def _gather_output(node: Node, strategy: Strategy, devices: int) -> Iterator[Refusal]:
    if _axis(node) or strategy[0][0] == 1 or _lacks_rows(node, strategy):
        yield Refusal(
            "out_strategy",
            "takes an out_strategy only if it splits axis 0, by a divisor of its indices' rows",
        )


def _lacks_rows(node: Node, strategy: Strategy) -> bool:
    return node.inputs[1].shape[0] % strategy[0][0] != 0


def _scatters(node: Node, strategy: Strategy) -> bool:
    return max(strategy[1], default=0) == 1 and bool(_axis(node) or not _lacks_rows(node, strategy))


def _indices_first(node: Node, strategy: Strategy) -> str:
    return node.rule.inputs[1] if strategy[0][_axis(node)] > 1 else ""


def _batch_of_indices(node: Node) -> str:
    return node.rule.inputs[1][:1]


def _manual_split(node: Node, strategy: Strategy, devices: int) -> Iterator[Refusal]:
    if tuple(map(len, strategy)) != (2, 2):
        yield Refusal("manual-ndim", "needs 2 dimensions in its table and in its indices")
    if not node.op.lenient:
        yield from _aligned(node, strategy)
    yield from by_fields(node, strategy, devices)


def by_fields(node: Node, strategy: Strategy, devices: int) -> Iterator[Refusal]:
    """The limits of a manual split in every release."""
    (table, indices), fields = strategy, node.op.fields
    if indices != (*[1] * (len(indices) - 1), len(fields)) or table[0] != len(fields):
        count = len(fields)
        yield Refusal(
            "manual-fields", f"has {count} parts, so it needs (({count}, n), (1, {count}))"
        )
    columns = node.inputs[1].shape[-1] // len(fields)
    if min(field.rows for field in fields) < columns:
        yield Refusal("manual-small", f"needs as many rows in each part as its {columns} columns")
    if math.prod(table) < devices:
        yield Refusal("manual-repeat", f"has a manual split, so it must use all {devices} ranks")


def _lazy_table(node: Node, strategy: Strategy, devices: int) -> Iterator[Refusal]:
    if node.op.given:
        yield Refusal(
            "manual-initializer",
            "needs a table made by initializer(): MindSpore cannot cut a Tensor by a manual split "
            "(rules='any' can)",
        )


def _whole(what: str, *counts: int) -> Iterator[Refusal]:
    if max(counts, default=1) > 1:
        yield Refusal("unsplit-axis", f"cannot split {what} in MindSpore (rules='any' can)")


def _gather_d(node: Node, strategy: Strategy, devices: int) -> Iterator[Refusal]:
    return _whole(f"dimension {_axis(node)}", *[counts[_axis(node)] for counts in strategy])


def _extremes(node: Node, placement: Placement) -> Iterator[Hazard]:
    yield from ties(node, placement)
    if placement.outputs[0].partial and any(placement.outputs[0].dims):
        yield Hazard(
            "segment_group",
            node.name,
            "MindSpore 1.7 compares the partial results of all ranks, even of those that hold "
            "other columns, and gives wrong numbers.",
        )


ENTRIES["Gather"] = ENTRIES["SparseGatherV2"] = ENTRIES["EmbeddingLookup"] = Entry(
    _gather,
    batch=_batch_of_indices,
    repeat_left=lambda node, strategy: math.prod(strategy[0]) > 1,
    out_strategy=True,
    out_limits=_gather_output,
    device_order=_indices_first,
    scatters=_scatters,
)
ENTRIES["FieldLookup"] = Entry(_manual_split, _lazy_table, batch=_batch_of_indices)
ENTRIES["GatherD"] = Entry(_gather_d)
ENTRIES["GatherNd"] = Entry(
    lambda node, strategy, devices: _whole("its table", *strategy[0]), batch=_batch_of_indices
)
ENTRIES["UnsortedSegmentMax"] = ENTRIES["UnsortedSegmentMin"] = Entry(hazards=_extremes)
for _name in REGISTRY:
    if _name.startswith(("Scatter", "TensorScatter", "InplaceUpdate")):
        ENTRIES[_name] = Entry(batch_only, hazards=local_rows)
ENTRIES["ScatterUpdate"] = ENTRIES["InplaceAdd"] = ENTRIES["InplaceSub"] = Entry(
    lambda node, strategy, devices: _whole("its table's rows", strategy[0][0]),
    batch=lambda node: "",
)
ENTRIES["UniformCandidateSampler"] = Entry(batch=lambda node: "")
