"""MindSpore's treatment of element-wise operators, reductions, scans, losses and random draws."""

from __future__ import annotations

from collections.abc import Iterator

from simparallel.graph import Node
from simparallel.planner.placement import Placement
from simparallel.planner.rulebook.dense import ties
from simparallel.planner.rulebook.entries import (
    Entry,
    Hazard,
    Refusal,
    Strategy,
    batch_only,
    no_limits,
)

ENTRIES: dict[str, Entry] = {}


def _cross_batch(node: Node, placement: Placement) -> Iterator[Hazard]:
    """MindSpore drops the all-reduce: always for some operators, or only in data parallelism."""
    if not (node.attributes.get("cross_batch") and placement.outputs[0].partial):
        return
    always = node.kind not in ("ReduceMean", "ReduceAny", "ReduceAll")
    if always or placement.ways("a") == len(placement.ranks):
        yield Hazard(
            "cross_batch",
            node.name,
            "With cross_batch MindSpore leaves each rank the reduction of its own slice. Here "
            "the ranks' results are combined.",
        )


def _ties(node: Node, placement: Placement) -> Iterator[Hazard]:
    yield from _cross_batch(node, placement)
    yield from ties(node, placement)


def _rounded_means(node: Node, placement: Placement) -> Iterator[Hazard]:
    yield from _cross_batch(node, placement)
    if any(factor in placement.axes for factor in node.rule.coupled):
        yield Hazard(
            "integer_mean",
            node.name,
            "MindSpore rounds each rank's mean of integers before it averages them. Here only "
            "the result is rounded.",
        )


def _local_index(node: Node, placement: Placement) -> Iterator[Hazard]:
    if (ways := placement.ways(node.rule.coupled)) > 1:
        yield Hazard(
            "local_index",
            node.name,
            f"Its axis is split {ways} ways, and MindSpore's indices would count from the start "
            "of a rank's slice. Here they are global.",
        )


def _local_loss(node: Node, placement: Placement) -> Iterator[Hazard]:
    if node.op.reduction != "none" and placement.workers > 1:
        yield Hazard(
            "local_loss",
            node.name,
            f"MindSpore takes the {node.op.reduction} of each rank's own rows. Here it is that of "
            "the global batch.",
        )


def _per_rank_draws(node: Node, placement: Placement) -> Iterator[Hazard]:
    if placement.workers > 1:
        yield Hazard(
            "random_per_rank",
            node.name,
            "MindSpore draws each slice by itself, so its numbers depend on the strategy. Here "
            "they are slices of the unsharded draw.",
        )


def _whole_channels(node: Node, strategy: Strategy, devices: int) -> Iterator[Refusal]:
    if strategy[0][1] > 1:
        yield Refusal(
            "reluv2-channels",
            f"cannot split its channels {strategy[0][1]} ways: MindSpore packs its mask along them",
        )


def _scan_batch(node: Node) -> str:
    """A scan along dimension 0 is left whole."""
    return "a" if node.op.axis % node.inputs[0].ndim else "1"


def _enter(names: str, entry: Entry) -> None:
    ENTRIES.update(dict.fromkeys(names.split(), entry))


_enter("ReduceSum ReduceProd ReduceAny ReduceAll", Entry(hazards=_cross_batch))
_enter("ReduceMean", Entry(no_limits, hazards=_rounded_means))
_enter("ReduceMax ReduceMin", Entry(hazards=_ties))
_enter("Argmax Argmin ArgMaxWithValue ArgMinWithValue", Entry(no_limits, hazards=_local_index))
_enter("CumSum CumProd", Entry(batch=_scan_batch))
_enter("ReLUV2", Entry(_whole_channels))
_enter("Dropout DropoutDoMask", Entry(hazards=_per_rank_draws))
_enter(
    "UniformReal",
    Entry(batch=lambda node: node.rule.outputs[0][:1] or "1", hazards=_per_rank_draws),
)
# MindSpore has no sharding rule for the rest.
_enter("HSwish IsInf IsNan LogicalXor SmoothL1Loss SquaredDifference", Entry(batch_only))
_enter(
    "BCEWithLogitsLoss BinaryCrossEntropy KLDivLoss NLLLoss SoftMarginLoss",
    Entry(batch_only, hazards=_local_loss),
)
