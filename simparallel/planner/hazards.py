"""Finds where MindSpore's sharded numbers would depart from the unsharded mathematics."""

from __future__ import annotations

from collections.abc import Iterator

from simparallel.dtypes import is_float
from simparallel.operators.accumulate import MicroBatch
from simparallel.operators.adaptive import SquareSum
from simparallel.operators.state import MeanOverCopies
from simparallel.planner.partition import Partition
from simparallel.planner.rulebook import Hazard


def hazards(partition: Partition) -> Iterator[Hazard]:
    if partition.settings.devices == 1:
        return
    reached = {node.adjoint.forward for node in partition.graph.nodes if node.adjoint}
    for node in partition.graph.nodes:
        if node.phase == "forward" and (found := partition.settings.rulebook.entry(node).hazards):
            # Ties change a gradient only, so they are harmless behind a StopGradient.
            stopped = bool(partition.graph.losses) and node not in reached
            listed = found(node, partition.placements[node])
            yield from (hazard for hazard in listed if not (stopped and hazard.kind == "ties"))
        layer_wise = isinstance(node.op, SquareSum) and node.op.per_tensor
        if layer_wise and partition.settings.partitions and partition.placements[node].workers > 1:
            yield Hazard(
                "slice_norm",
                node.name,
                "MindSpore's optimizer would take this norm over each rank's slice, so the slices "
                "would get different steps. Here it is the whole tensor's.",
            )
        if isinstance(node.op, MeanOverCopies) and (copies := partition.copies(node.inputs[1])) > 1:
            yield Hazard(
                "gradients_mean",
                node.name,
                f"gradients_mean=True divides this gradient by its parameter's {copies} "
                "copies. The sharded and the unsharded run both do so.",
            )
    yield from _of_micro_batches(partition)
    if partition.graph.losses:
        yield from _of_gradients(partition)
    for name, leaf in partition.graph.state.items():
        if getattr(leaf.variable, "drawn_per_slice", False) and any(
            partition.home(leaf.value).dims
        ):
            yield Hazard(
                "lazy_initializer",
                name,
                "MindSpore would draw each slice of this parameter by itself, so its values would "
                "differ. Here the whole is drawn, then sliced.",
            )


def _of_micro_batches(partition: Partition) -> Iterator[Hazard]:
    nodes = partition.graph.nodes
    if any(isinstance(node.op, MicroBatch) for node in nodes):
        for node in nodes:
            if node.kind == "BatchNorm" and node.op.is_training:
                yield Hazard(
                    "micro_batch_statistics",
                    node.name,
                    "This BatchNorm sees one micro-batch at a time, so its statistics are not the "
                    "batch's. The sharded and the unsharded run both do so.",
                )
                return


def _of_gradients(partition: Partition) -> Iterator[Hazard]:
    settings, losses = partition.settings, partition.graph.losses
    if settings.mode == "data_parallel":
        scale = (
            f"averages their gradients, which are 1/{settings.devices} of these for a summed loss"
            if settings.gradients_mean
            else f"sums their gradients, which are {settings.devices} times these for a mean loss"
        )
        yield Hazard("data_parallel", "", f"MindSpore computes a loss on each rank and {scale}.")
        return
    for loss in losses:
        copies, name = partition.home(loss).copies, loss.node.name if loss.node else ""
        uncorrected = len(losses) > 1 or (loss.node and loss.node.kind == "VirtualLoss")
        if copies > 1 and (uncorrected or not settings.loss_repeated_mean):
            yield Hazard(
                "repeated_loss",
                name,
                f"{copies} ranks hold each slice of this output and MindSpore would count them "
                f"all, giving {copies} times these gradients.",
            )
    for result in partition.graph.results:
        given = result.like if result.role == "input_grad" else None
        if given and is_float(given.dtype) and partition.home(given).copies > 1:
            yield Hazard(
                "input_gradient_shares",
                f"input {result.key}",
                "MindSpore leaves each copy of this input a share of its gradient. Here they are "
                "summed.",
            )
