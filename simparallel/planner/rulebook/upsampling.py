"""MindSpore's limits on transposed convolution and resizing. The ids C2 to C11 are Conv2D's."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from simparallel.graph import Node, Window
from simparallel.planner.rulebook.entries import Entry, Refusal, Strategy

ENTRIES: dict[str, Entry] = {}

_AXES = ("height", "width")


def _transposed(node: Node, strategy: Strategy, devices: int) -> Iterator[Refusal]:
    op, (x, w) = node.op.backprop, strategy
    if w[2:] != (1, 1):
        yield Refusal("C2", f"cannot split its kernel's height and width {w[2:]} ways")
    if op.group != 1 and w[:2] != (1, 1):
        yield Refusal("C3", f"has {op.group} groups, so it cannot split its channels")
    if x[1] != w[0]:
        yield Refusal("C4", f"splits channels {x[1]} ways in x but {w[0]} ways in its weight")
    for axis, size, ways in zip(_AXES, op.input_sizes[2:], x[2:]):
        if size % ways:
            yield Refusal(
                "C5",
                f"cannot split its {axis} {ways} ways: {ways} does not divide the output's {size}",
            )
        if ways > 1 and op.pad_mode == "valid":
            yield Refusal("transpose-valid", f"cannot split its {axis} in valid mode")


def _halos(window: Window, size: int, count: int, ways: int) -> list[int]:
    """What ranks need from across each inner border, when `size` inputs give `count` outputs."""
    halos = []
    for border in range(1, ways):
        held, made = border * size // ways, border * count // ways
        halos.append(held - (made * window.scale + window.low) // window.divisor)
        halos.append(((made - 1) * window.scale + window.high) // window.divisor + 1 - held)
    return halos


def _exchange(axis: str, size: int, ways: int, halos: list[int]) -> Iterator[Refusal]:
    prefix = f"cannot split its {axis} of {size} {ways} ways"
    if halos and min(halos) < 0:
        yield Refusal("C10", f"{prefix}: a halo would be negative ({min(halos)})")
    if halos and max(halos) > size // ways:
        yield Refusal(
            "C11", f"{prefix}: a halo of {max(halos)} is wider than a rank's {size // ways}"
        )


def _transposed_halos(node: Node, strategy: Strategy, devices: int) -> Iterator[Refusal]:
    op = node.op.backprop
    for axis, slide, ways in zip(_AXES, op.slides(op.input_sizes), strategy[0][2:]):
        halos = _halos(slide.read_by(""), slide.count, slide.size, ways)
        yield from _exchange(axis, slide.count, ways, halos)


def _bilinear(node: Node, strategy: Strategy, devices: int) -> Iterator[Refusal]:
    if strategy[0][2] > 1:
        yield Refusal("resize-height", f"cannot split its height {strategy[0][2]} ways")


def _bilinear_halos(node: Node, strategy: Strategy, devices: int) -> Iterable[Refusal]:
    size, count, ways = node.inputs[0].shape[3], node.op.size[1], strategy[0][3]
    scale, divisor = node.op.ratio(size, count)
    # MindSpore fetches from the floor of the first position to the ceiling of the last.
    window = Window("", scale, 0, divisor - 1, divisor)
    return _exchange("width", size, ways, _halos(window, size, count, ways))


def _nearest(node: Node, strategy: Strategy, devices: int) -> Iterator[Refusal]:
    if node.op.align_corners and strategy[0][2:] != (1, 1):
        yield Refusal("resize-corners", "cannot split its height or width with align_corners")


ENTRIES["Conv2DTranspose"] = Entry(_transposed, _transposed_halos, searched=lambda node: "n")
ENTRIES["ResizeBilinear"] = Entry(_bilinear, _bilinear_halos, searched=lambda node: "n")
ENTRIES["ResizeNearestNeighbor"] = Entry(_nearest)
