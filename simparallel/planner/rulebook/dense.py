"""MindSpore's treatment of matrix products, normalisation and cross-entropy."""

from __future__ import annotations

import math
from collections.abc import Iterator

from simparallel.graph import Node
from simparallel.planner.placement import Placement
from simparallel.planner.rulebook.entries import (
    Entry,
    Hazard,
    Refusal,
    Strategy,
    batch_only,
)

ENTRIES: dict[str, Entry] = {}


def _transposed(node: Node, placement: Placement) -> Iterator[Hazard]:
    if node.op.transpose_a and any(placement.inputs[0].dims[-2:]):
        yield Hazard(
            "transpose_a",
            node.name,
            "MindSpore 1.7 ignores transpose_a when it splits the first operand, and fails or "
            "gives wrong numbers.",
        )


def _batch_norm(node: Node, strategy: Strategy, devices: int) -> Iterator[Refusal]:
    if len(strategy[0]) not in (2, 4):
        yield Refusal("batchnorm-ndim", f"needs 2 or 4 dimensions, not {len(strategy[0])}")
    if (size := node.attributes.get("group_size")) is not None:
        if size < 1 or size.bit_count() != 1 or devices % size:
            reason = f"has group_size {size}, which must be a power of 2 that divides {devices}"
            yield Refusal("batchnorm-group-size", reason)
        if strategy[0][0] != devices:
            reason = f"has a group_size, so its batch must be split {devices} ways"
            yield Refusal("batchnorm-group-batch", reason)


def _local_statistics(node: Node, placement: Placement) -> Iterator[Hazard]:
    if (size := node.attributes.get("group_size", math.inf)) < len(placement.ranks):
        yield Hazard(
            "batchnorm_group_size",
            node.name,
            f"MindSpore shares statistics only within groups of {size} ranks. Here they are those "
            "of the whole batch, as in the unsharded run.",
        )
    elif any(factor in placement.axes for factor in node.rule.coupled):
        yield Hazard(
            "batchnorm_statistics",
            node.name,
            "Statistics are shared between ranks here, as on Ascend. On GPU and in data_parallel, "
            "MindSpore uses each rank's own, and the moving averages drift apart.",
        )


def _one_hot(node: Node, strategy: Strategy, devices: int) -> Iterator[Refusal]:
    if node.op.axis not in (-1, 0, 1):
        yield Refusal("onehot-axis", f"needs axis -1, 0 or 1, not {node.op.axis}")
    if len(strategy[0]) > 2 and (node.op.axis != -1 or max(strategy[0][1:]) > 1):
        yield Refusal(
            "onehot-ndim",
            "has indices of several dimensions, so it needs axis -1 and can split only dimension 0",
        )


def _local_mean(node: Node, placement: Placement) -> Iterator[Hazard]:
    if (ways := placement.ways("b")) > 1:
        yield Hazard(
            "sparse_mean_loss",
            node.name,
            f"MindSpore takes the mean of each rank's own rows, so its gradients are {ways} times "
            "those computed here.",
        )


def ties(node: Node, placement: Placement) -> Iterator[Hazard]:
    if placement.outputs[0].partial:
        yield Hazard(
            "ties",
            node.name,
            "If ranks tie, MindSpore gives each of them the whole gradient. Here ties share it.",
        )


ENTRIES["MatMul"] = Entry(out_strategy=True, hazards=_transposed)
ENTRIES["BatchMatMul"] = Entry(hazards=_transposed)
ENTRIES["BatchNorm"] = Entry(_batch_norm, searched=lambda node: "a", hazards=_local_statistics)
ENTRIES["OneHot"] = Entry(
    _one_hot, repeat_left=lambda node, strategy: strategy[0][node.op.axis] > 1
)
ENTRIES["SparseSoftmaxCrossEntropyWithLogits"] = Entry(batch_only, hazards=_local_mean)
