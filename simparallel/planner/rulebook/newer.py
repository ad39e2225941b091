"""The entries in which MindSpore 2.6 departs from 1.7."""

from __future__ import annotations

import math
from collections.abc import Iterator

from simparallel.graph import Node
from simparallel.operators import REGISTRY
from simparallel.planner.rulebook import dense, indexing, sliding
from simparallel.planner.rulebook.entries import (
    Entry,
    Refusal,
    Strategy,
    batch_only,
    no_limits,
)


def _one_dimension(node: Node, strategy: Strategy, devices: int) -> Iterator[Refusal]:
    """The limits of an operator for which MindSpore has no rule of its own."""
    for operand, counts in enumerate(strategy):
        if [count for count in counts if count > 1] not in ([], [devices]):
            yield Refusal(
                "batch-fallback",
                f"has no sharding rule in MindSpore, so input {operand} must be whole, or split "
                f"{devices} ways on one dimension",
            )


def _gather(node: Node, strategy: Strategy, devices: int) -> Iterator[Refusal]:
    table, indices = strategy
    axis = node.op.address.axis % len(table)
    if table[axis] == 1:
        return
    if axis == 0 and table[1:] == (1,) and len(indices) == 2 and min(indices) > 1:
        return  # the vocabulary, the batch and the sequence together
    older = indexing.ENTRIES["Gather"].limits(node, strategy, devices)
    yield from (refusal for refusal in older if refusal.rule != "gather-alignment")
    if axis and max(indices, default=1) == 1 and math.prod(table) != devices:
        yield Refusal("gather-repeat", f"splits its axis, so it must use all {devices} ranks")


def _gather_d(node: Node, strategy: Strategy, devices: int) -> Iterator[Refusal]:
    if strategy[1][node.op.dim] > 1:
        yield Refusal("unsplit-axis", f"cannot split dimension {node.op.dim} of its indices")


def _whole_indices(node: Node, strategy: Strategy, devices: int) -> Iterator[Refusal]:
    if max(strategy[1], default=1) > 1:
        yield Refusal("scatter-indices", "cannot split its indices (rules='any' can)")


def _whole_rows(node: Node, strategy: Strategy, devices: int) -> Iterator[Refusal]:
    yield from indexing.ENTRIES["ScatterUpdate"].limits(node, strategy, devices)
    yield from _whole_indices(node, strategy, devices)


def _whole_points(node: Node, strategy: Strategy, devices: int) -> Iterator[Refusal]:
    yield from _whole_indices(node, strategy, devices)
    if max(strategy[0][: node.inputs[1].shape[-1]], default=1) > 1:
        yield Refusal("unsplit-axis", "cannot split the dimensions that its indices address")


def _is_taken_whole(node: Node, letter: str) -> bool:
    """Whether a dimension of the input goes into the output as it is."""
    rule = node.rule
    return letter in rule.outputs[0] and letter not in (*rule.tied, *rule.whole, *rule.coupled)


def _fetched_in_part(node: Node, strategy: Strategy, devices: int) -> Iterator[Refusal]:
    """Unlike 1.7, it reads the masks."""
    for dim, (letter, count) in enumerate(zip(node.rule.inputs[0], strategy[0])):
        if count > 1 and not _is_taken_whole(node, letter):
            yield Refusal(
                "slice-part",
                f"cannot split dimension {dim} {count} ways: MindSpore splits only dimensions that "
                "are taken whole (rules='any' splits others)",
            )


def _strided_slice(node: Node, strategy: Strategy, devices: int) -> Iterator[Refusal]:
    if node.op.ellipsis_mask:
        yield Refusal("slice-mask", "cannot have an ellipsis mask")
    yield from _fetched_in_part(node, strategy, devices)


def _batch_if_taken_whole(node: Node) -> str:
    letter = node.rule.inputs[0][:1]
    return letter if _is_taken_whole(node, letter) else "1"


def _convolution(node: Node, strategy: Strategy, devices: int) -> Iterator[Refusal]:
    """A kernel within its stride needs no halo, and so no C8."""
    slides = list(zip(node.op.slides(node.inputs[0].shape), strategy[0][2:]))
    split = [(slide, ways) for slide, ways in slides if ways > 1]
    narrow = all(slide.length <= slide.stride for slide, _ in split)
    older = sliding.ENTRIES["Conv2D"].limits(node, strategy, devices)
    yield from (refusal for refusal in older if not (narrow and refusal.rule == "C8"))
    for slide, ways in split if node.op.pad_mode != "valid" else ():
        aligned = slide.size // ways % slide.stride == 0 and not (slide.before or slide.after)
        if slide.length <= slide.stride and not aligned:
            yield Refusal(
                "C9",
                f"cannot split a size of {slide.size} {ways} ways: its kernel is within its stride "
                f"{slide.stride}, so that must divide a rank's part, and there can be no padding",
            )


def _halos(node: Node, strategy: Strategy, devices: int) -> Iterator[Refusal]:
    slides = zip(node.op.slides(node.inputs[0].shape), strategy[0][2:])
    if any(ways > 1 and slide.length > slide.stride for slide, ways in slides):
        yield from sliding.ENTRIES["Conv2D"].late(node, strategy, devices)


def revised(older: dict[str, Entry]) -> dict[str, Entry]:
    """2.6's entries, given 1.7's."""
    found = {
        kind: entry._replace(limits=_one_dimension) if entry.limits is batch_only else entry
        for kind, entry in older.items()
    }
    for kind in ("KLDivLoss", "MaskedFill", "ReverseV2", "Sort", "SquaredDifference"):
        found[kind] = Entry()
    for kind in ("Gather", "SparseGatherV2", "EmbeddingLookup"):
        found[kind] = older[kind]._replace(limits=_gather, out_limits=no_limits)
    for kind in REGISTRY:
        if kind.startswith(("Scatter", "TensorScatter")) and kind != "ScatterNd":
            limits = _whole_indices
            if kind.endswith(("Update", "Max", "Min")):
                by_rows = kind in ("ScatterUpdate", "ScatterMax", "ScatterMin")
                limits = _whole_rows if by_rows else _whole_points
            found[kind] = Entry(limits, batch=lambda node: "1")
    return found | {
        "BatchMatMul": Entry(out_strategy=True),
        "Concat": Entry(batch=_batch_if_taken_whole),
        "Conv2D": older["Conv2D"]._replace(limits=_convolution, late=_halos),
        "FieldLookup": older["FieldLookup"]._replace(limits=indexing.by_fields),
        "GatherD": Entry(_gather_d),
        "InplaceUpdate": older["InplaceAdd"],
        "MatMul": dense.ENTRIES["MatMul"]._replace(hazards=None),
        "RmsNorm": Entry(no_limits),
        "Slice": Entry(_fetched_in_part, batch=_batch_if_taken_whole),
        "Split": Entry(batch=_batch_if_taken_whole),
        "StridedSlice": Entry(_strided_slice, batch=_batch_if_taken_whole),
        "Tile": older["Tile"]._replace(out_strategy=True, hazards=None),
        "Transpose": Entry(out_strategy=True),
    }
