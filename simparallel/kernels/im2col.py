"""Copying the windows of images into a matrix with a column per position, and back.

The matrix has a row per channel and tap. Its columns go by output row, then image, then column.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from simparallel.host.buffers import frozen
from simparallel.host.types import Array
from simparallel.kernels import runs
from simparallel.kernels.jit import at, helper, kernel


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


class Matrix(NamedTuple):
    """Where a product finds a matrix: in the tensor itself, or with a `sweep` in scratch memory."""

    offset: int
    lead: int
    sweep: tuple[int, ...] | None = None


class Operand:
    """A tensor, and the scratch buffer through which a product sees it."""

    def __init__(self, tensor: Array, scratch: int) -> None:
        self.flat = tensor.ravel()
        self.scratch = np.empty(scratch, tensor.dtype)
        # Numba would compile again for an input that is writable.
        self.filled = frozen(self.scratch.view())

    def read(self, matrix: Matrix) -> Array:
        if matrix.sweep is None:
            return self.flat
        unfold(self.flat, self.scratch, matrix.sweep)
        return self.filled

    def target(self, matrix: Matrix) -> Array:
        return self.flat if matrix.sweep is None else self.scratch

    def store(self, matrix: Matrix, adding: bool) -> None:
        if matrix.sweep is not None:
            fold(self.filled, self.flat, matrix.sweep, adding)


@helper
def _inside(shift: int, stride: int, size: int, count: int) -> tuple[int, int]:
    """The range of i in [0, count) for which `i * stride + shift` lies in [0, size)."""
    low = min(count, max(0, (stride - 1 - shift) // stride))
    return low, max(low, min(count, (size - 1 - shift) // stride + 1))


@helper
def _reach(sweep: tuple[int, ...], tap: int) -> tuple[int, int, int, int]:
    """The rows and the columns at which a tap meets an image, and the first one's flat index in the
    tensor and in the matrix.
    """
    start, images, _, _, height, width, first, rows, columns = sweep[:9]
    _, taps_w, stride_h, stride_w, dilation_h, dilation_w, top, left = sweep[9:]
    down = first * stride_h + tap // taps_w * dilation_h - top
    across = tap % taps_w * dilation_w - left
    above, below = _inside(down, stride_h, height, rows)
    low, high = _inside(across, stride_w, width, columns)
    corner = start + (above * stride_h + down) * width + low * stride_w + across
    tall = below - above if low < high else 0
    return tall, high - low, corner, (tap * rows + above) * images * columns + low


@kernel
def unfold(tensor: Array, matrix: Array, sweep: tuple[int, ...]) -> None:
    _, images, pitch, channels, height, width, _, rows, columns = sweep[:9]
    line, taps, stride_h, stride_w = images * columns, sweep[9] * sweep[10], sweep[11], sweep[12]
    for tap in range(taps):
        tall, wide, corner, place = _reach(sweep, tap)
        for channel in range(channels):
            block = at(matrix, channel * taps * rows * line)
            if tall * wide < rows * columns:
                padded = at(block, tap * rows * line)
                for i in range(rows * line):
                    padded[i] = 0
            for image in range(images):
                origin = corner + image * pitch + channel * height * width
                for row in range(tall):
                    source = at(tensor, origin + row * stride_h * width)
                    target = at(block, place + row * line + image * columns)
                    if stride_w == 1:
                        runs.copy(target, source, wide)
                    else:
                        for i in range(wide):
                            target[i] = source[i * stride_w]


@kernel
def fold(matrix: Array, tensor: Array, sweep: tuple[int, ...], adding: bool) -> None:
    """The transpose of `unfold`. Unless `adding`, the sweep must meet each element once."""
    _, images, pitch, channels, height, width, _, rows, columns = sweep[:9]
    line, taps, stride_h, stride_w = images * columns, sweep[9] * sweep[10], sweep[11], sweep[12]
    for tap in range(taps):
        tall, wide, corner, place = _reach(sweep, tap)
        for channel in range(channels):
            block = at(matrix, channel * taps * rows * line)
            for image in range(images):
                origin = corner + image * pitch + channel * height * width
                for row in range(tall):
                    target = at(tensor, origin + row * stride_h * width)
                    source = at(block, place + row * line + image * columns)
                    if not adding:
                        runs.copy(target, source, wide)
                    elif stride_w == 1:
                        runs.add(target, source, wide)
                    else:
                        for i in range(wide):
                            target[i * stride_w] += source[i]
