"""MindSpore's limits on convolution (C1 to C11) and pooling."""

from __future__ import annotations

from collections.abc import Iterator

from simparallel.graph import Node
from simparallel.planner.rulebook.entries import Entry, Refusal, Strategy, batch_only

ENTRIES: dict[str, Entry] = {}

_AXES = ("height", "width")


def _convolution(node: Node, strategy: Strategy, devices: int) -> Iterator[Refusal]:
    op, (x, w) = node.op, strategy
    if op.stride[:2] != (1, 1):
        yield Refusal("C1", f"has stride {op.stride}, whose first two entries must be 1")
    if w[2:] != (1, 1):
        yield Refusal("C2", f"cannot split its kernel's height and width {w[2:]} ways")
    if op.group != 1 and (x[1], *w[:2]) != (1, 1, 1):
        yield Refusal("C3", f"has {op.group} groups, so it cannot split its channels")
    if x[1] != w[1]:
        yield Refusal("C4", f"splits input channels {x[1]} ways in x but {w[1]} ways in its weight")
    for axis, slide, ways in zip(_AXES, op.slides(node.inputs[0].shape), x[2:]):
        size, stride, length = slide.size, slide.stride, slide.length
        prefix = f"cannot split its {axis} of {size} {ways} ways"
        if slide.count % ways:
            yield Refusal("C5", f"{prefix}: {ways} does not divide the output's {slide.count}")
        if op.pad_mode == "valid":
            if ways > 1 and length > stride:
                yield Refusal(
                    "C6", f"{prefix}: in valid mode its kernel {length} exceeds its stride {stride}"
                )
            if x[2:] != (1, 1) and length <= stride and size // ways % stride:
                yield Refusal(
                    "C7",
                    f"cannot split height or width in valid mode: its stride {stride} does not "
                    f"divide a rank's {axis} of {size // ways}",
                )
        elif ways > 1 and (size + slide.before + slide.after - length) % stride:
            yield Refusal(
                "C8",
                f"{prefix}: its stride {stride} does not divide the padded {axis} "
                f"{size + slide.before + slide.after} less its kernel {length}",
            )


def _halos(node: Node, strategy: Strategy, devices: int) -> Iterator[Refusal]:
    if node.op.pad_mode == "valid":
        return
    for axis, slide, ways in zip(_AXES, node.op.slides(node.inputs[0].shape), strategy[0][2:]):
        drift = (slide.count * slide.stride - slide.size) // ways
        overlap = slide.length - slide.stride - slide.before
        halos = [h for j in range(1, ways) for h in (slide.before - j * drift, j * drift + overlap)]
        prefix = f"cannot split its {axis} of {slide.size} {ways} ways"
        if halos and min(halos) < 0:
            yield Refusal("C10", f"{prefix}: a halo would be negative ({min(halos)})")
        if halos and max(halos) > slide.size // ways:
            yield Refusal(
                "C11",
                f"{prefix}: a halo of {max(halos)} is wider than a rank's {slide.size // ways}",
            )


def _pooling(node: Node, strategy: Strategy, devices: int) -> Iterator[Refusal]:
    for axis, slide, ways in zip(_AXES, node.op.slides(node.inputs[0].shape), strategy[0][2:]):
        if ways == 1:
            continue
        prefix, held = f"cannot split its {axis} of {slide.size} {ways} ways", slide.size // ways
        if slide.count % ways:
            yield Refusal(
                "pool-output", f"{prefix}: {ways} does not divide the output's {slide.count}"
            )
        if slide.length > slide.stride:
            yield Refusal(
                "pool-halo",
                f"{prefix}: its kernel {slide.length} exceeds its stride {slide.stride}",
            )
        if held % slide.stride:
            yield Refusal(
                "pool-stride",
                f"{prefix}: its stride {slide.stride} does not divide a rank's {held}",
            )


ENTRIES["Conv2D"] = Entry(_convolution, _halos, searched=lambda node: "n")
ENTRIES["MaxPool"] = ENTRIES["AvgPool"] = Entry(_pooling, searched=lambda node: "n")
ENTRIES["MaxPoolWithArgmax"] = Entry(batch_only)
