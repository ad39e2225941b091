"""MindSpore's treatment of operators that slice, join, repeat and reorder."""

from __future__ import annotations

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


def _fetched_in_part(node: Node, strategy: Strategy, ends: tuple[int, ...]) -> Iterator[Refusal]:
    """MindSpore reads begin and end as written, without masks or counting from the end."""
    entries = zip(node.op.begin, ends, node.inputs[0].shape, strategy[0])
    for dim, (begin, end, size, count) in enumerate(entries):
        if count > 1 and (begin != 0 or end < size):
            yield Refusal(
                "slice-part",
                f"cannot split dimension {dim} {count} ways: MindSpore splits only dimensions that "
                f"are taken from 0 to their end, {size} (rules='any' splits others)",
            )


def _strided_slice(node: Node, strategy: Strategy, devices: int) -> Iterator[Refusal]:
    op, (counts,) = node.op, strategy
    if op.ellipsis_mask | op.new_axis_mask | op.shrink_axis_mask and max(counts, default=1) > 1:
        yield Refusal("slice-mask", "cannot be split with an ellipsis, new-axis or shrink mask")
    if len(op.strides) > len(counts):
        yield Refusal(
            "slice-entries", f"has {len(op.strides)} strides for {len(counts)} dimensions"
        )
    for dim, (stride, count) in enumerate(zip(op.strides, counts)):
        if count > 1 and stride != 1:
            yield Refusal("slice-stride", f"cannot split dimension {dim}, whose stride is {stride}")
    yield from _fetched_in_part(node, strategy, op.end)


def _batch_of_split(node: Node) -> str:
    """The first dimension that is not the axis."""
    return node.rule.inputs[0].replace("z", "")[:1]


def _misaligned_multiples(node: Node, placement: Placement) -> Iterator[Hazard]:
    multiples, (counts,) = node.op.multiples, placement.strategy
    added = len(multiples) - node.inputs[0].ndim
    shifted = zip(multiples, multiples[added:], counts[added:])
    if any(count > 1 and (read == 1) != (meant == 1) for read, meant, count in shifted):
        yield Hazard(
            "tile_alignment",
            node.name,
            "MindSpore 1.7 matches the multiples with the input's dimensions from the left when it "
            "splits them, though Tile matches them from the right, and slices the wrong ones.",
        )


def _skipped_redistribution(node: Node, placement: Placement) -> Iterator[Hazard]:
    if node.attributes.get("skip_redistribution"):
        yield Hazard(
            "skip_redistribution",
            node.name,
            "MindSpore reshapes each shard where it lies, which reorders the elements unless the "
            "split survives the reshape. Here they are moved and keep their order.",
        )


def local_rows(node: Node, placement: Placement) -> Iterator[Hazard]:
    """The hazard of an operator that has no rule in MindSpore, and works across its rows."""
    source = node.inputs[0].node
    folded = len(node.inputs) == 1 and source and not source.inputs  # before it would be sharded
    if any(placement.inputs[0].dims[:1]) and not folded:
        yield Hazard(
            "local_rows",
            node.name,
            f"MindSpore has no sharding rule for {node.kind}. It applies it to each rank's rows as "
            "if they were the whole, and fails or gives wrong numbers.",
        )


def _padded_rows(node: Node, placement: Placement) -> Iterator[Hazard]:
    if any(map(any, node.op.paddings[:1])):
        yield from local_rows(node, placement)


def _unsplit_indices(node: Node, placement: Placement) -> Iterator[Hazard]:
    if any(placement.inputs[0].dims):
        yield Hazard(
            "second_output",
            node.name,
            "MindSpore has no sharding rule for Sort, and takes each rank's own indices for the "
            "whole of its second output.",
        )


ENTRIES["StridedSlice"] = Entry(_strided_slice)
ENTRIES["Slice"] = Entry(
    lambda node, strategy, devices: _fetched_in_part(node, strategy, node.op.size)
)
ENTRIES["Split"] = Entry(batch=_batch_of_split)
ENTRIES["Tile"] = Entry(
    batch=lambda node: node.rule.described[0][:1], hazards=_misaligned_multiples
)
ENTRIES["Reshape"] = Entry(hazards=_skipped_redistribution)
ENTRIES["Flatten"] = ENTRIES["MaskedFill"] = ENTRIES["ReverseV2"] = Entry(batch_only)
ENTRIES["Pad"] = Entry(batch_only, hazards=_padded_rows)
ENTRIES["Sort"] = Entry(batch_only, hazards=_unsplit_indices)
ENTRIES["Diag"] = ENTRIES["DiagPart"] = ENTRIES["Unstack"] = Entry(batch_only, hazards=local_rows)
