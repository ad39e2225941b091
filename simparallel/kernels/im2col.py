"""Copying the windows of images into a matrix with a column per position, and back."""

from __future__ import annotations

import math
from typing import NamedTuple

from simparallel.kernels import runs
from simparallel.kernels.jit import Array, at, helper, kernel


class Sweep(NamedTuple):
    """The part of a tensor that an im2col matrix holds. The kernels take it as a plain tuple."""

    start: int  # the flat index of the first image's first channel
    images: int
    pitch: int  # the elements from one image to the next
    channels: int
    height: int
    width: int
    first: int  # the first output row
    rows: int
    columns: int
    taps_h: int
    taps_w: int
    stride_h: int
    stride_w: int
    dilation_h: int
    dilation_w: int
    top: int
    left: int


def parts(size: int, most: int) -> list[tuple[int, int]]:
    """The (start, length) of nearly equal parts, as few as have at most `most` each, or 1."""
    step = math.ceil(size / math.ceil(size / max(most, 1)))
    return [(start, min(step, size - start)) for start in range(0, size, step)]


@helper
def _reach(sweep: tuple[int, ...], tap: int) -> tuple[int, int, int, int, int]:
    """The rows and the columns at which a tap meets the image, and the flat index of the first."""
    start, _, _, _, height, width, first, rows, columns = sweep[:9]
    _, taps_w, stride_h, stride_w, dilation_h, dilation_w, top, left = sweep[9:]
    down = first * stride_h + tap // taps_w * dilation_h - top
    across = tap % taps_w * dilation_w - left
    above, below = runs.inside(down, stride_h, height, rows)
    low, high = runs.inside(across, stride_w, width, columns)
    corner = start + (above * stride_h + down) * width + low * stride_w + across
    return above, below, low, high, corner


@kernel
def unfold(tensor: Array, matrix: Array, sweep: tuple[int, ...]) -> None:
    _, images, pitch, channels, height, width, _, rows, columns = sweep[:9]
    area, taps, stride_h, stride_w = rows * columns, sweep[9] * sweep[10], sweep[11], sweep[12]
    for tap in range(taps):
        above, below, low, high, corner = _reach(sweep, tap)
        for channel in range(channels):
            for image in range(images):
                block = at(matrix, ((channel * taps + tap) * images + image) * area)
                if (below - above) * (high - low) < area:
                    for i in range(area):
                        block[i] = 0
                origin = corner + image * pitch + channel * height * width
                for row in range(below - above if low < high else 0):
                    source = at(tensor, origin + row * stride_h * width)
                    target = at(block, (above + row) * columns + low)
                    if stride_w == 1:
                        runs.copy(target, source, high - low)
                    else:
                        for i in range(high - low):
                            target[i] = source[i * stride_w]


@kernel
def fold(matrix: Array, tensor: Array, sweep: tuple[int, ...], adding: bool) -> None:
    """The transpose of `unfold`. Unless `adding`, the sweep must meet each element once."""
    _, images, pitch, channels, height, width, _, rows, columns = sweep[:9]
    area, taps, stride_h, stride_w = rows * columns, sweep[9] * sweep[10], sweep[11], sweep[12]
    for tap in range(taps):
        above, below, low, high, corner = _reach(sweep, tap)
        for channel in range(channels):
            for image in range(images):
                block = at(matrix, ((channel * taps + tap) * images + image) * area)
                origin = corner + image * pitch + channel * height * width
                for row in range(below - above if low < high else 0):
                    target = at(tensor, origin + row * stride_h * width)
                    source = at(block, (above + row) * columns + low)
                    if not adding:
                        runs.copy(target, source, high - low)
                    elif stride_w == 1:
                        runs.add(target, source, high - low)
                    else:
                        for i in range(high - low):
                            target[i * stride_w] += source[i]
