"""Convolution and its two gradients, as tiles of im2col and gemm.

`geometry` is (stride h, stride w, dilation h, dilation w, top, left): output row r reads input
rows `r * stride - top + tap * dilation`, in local indices. Rows outside the input are padding.

A *tile* is some output positions of one rank: rows of one image, or several whole small images.
Its im2col matrix has a column per position, and is made a *slab* of channels at a time, so that
it stays in the core's cache. Python walks the tiles; only the copying and the gemm are compiled.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from simparallel.kernels import runs
from simparallel.kernels.blas import product
from simparallel.kernels.jit import Array, at, kernel

Shape = tuple[int, ...]
Geometry = tuple[int, int, int, int, int, int]
# Positions per tile: enough to amortise packing the filter for each gemm.
TILE = 800
# The bytes of one slab of an im2col matrix.
SLAB = 1 << 20


class _Sweep(NamedTuple):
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


class _Matrix(NamedTuple):
    """Where gemm finds a matrix: in the tensor itself, or with a `sweep` in a scratch buffer."""

    offset: int
    lead: int
    sweep: tuple[int, ...] | None = None


class _Slab(NamedTuple):
    x: _Matrix
    w: _Matrix
    depth: int


class _Tile(NamedTuple):
    y: _Matrix
    outputs: int
    positions: int
    opens: bool  # whether it is the first to meet its filters
    slabs: list[_Slab]


class _Tiling(NamedTuple):
    tiles: list[_Tile]
    x_scratch: int
    y_scratch: int
    pointwise: bool  # whether every element of x meets one output position


def forward(x: Array, w: Array, y: Array, geometry: Geometry) -> None:
    if not (w.size and y.size):
        y.fill(0)
        return
    tiling = _tiling(x.shape, w.shape, y.shape, geometry, x.itemsize, TILE, SLAB)
    source, staged = _Operand(x, tiling.x_scratch), _Operand(y, tiling.y_scratch)
    filters = w.ravel()
    for tile in tiling.tiles:
        for index, slab in enumerate(tile.slabs):
            sizes = tile.outputs, tile.positions, slab.depth
            form = (0, 0, *sizes, *slab.w[:2], *slab.x[:2], min(index, 1), *tile.y[:2])
            product(filters, source.read(slab.x), staged.target(tile.y), form)
        staged.store(tile.y, False)


def input_gradient(dy: Array, w: Array, dx: Array, geometry: Geometry) -> None:
    if not (dx.size and w.size and dy.size):
        dx.fill(0)
        return
    tiling = _tiling(dx.shape, w.shape, dy.shape, geometry, dx.itemsize, TILE, SLAB)
    if not tiling.pointwise:
        dx.fill(0)
    staged, source = _Operand(dx, tiling.x_scratch), _Operand(dy, tiling.y_scratch)
    filters = w.ravel()
    for tile in tiling.tiles:
        upstream = source.read(tile.y)
        for slab in tile.slabs:
            sizes = slab.depth, tile.positions, tile.outputs
            form = (1, 0, *sizes, *slab.w[:2], *tile.y[:2], 0, *slab.x[:2])
            product(filters, upstream, staged.target(slab.x), form)
            staged.store(slab.x, not tiling.pointwise)


def filter_gradient(dy: Array, x: Array, dw: Array, geometry: Geometry) -> None:
    if not (dw.size and dy.size):
        dw.fill(0)
        return
    tiling = _tiling(x.shape, dw.shape, dy.shape, geometry, x.itemsize, TILE, SLAB)
    images, source = _Operand(x, tiling.x_scratch), _Operand(dy, tiling.y_scratch)
    filters = dw.ravel()
    for tile in tiling.tiles:
        upstream = source.read(tile.y)
        for slab in tile.slabs:
            sizes = tile.outputs, slab.depth, tile.positions
            form = (0, 1, *sizes, *tile.y[:2], *slab.x[:2], 1 - tile.opens, *slab.w[:2])
            product(upstream, images.read(slab.x), filters, form)


class _Operand:
    """A tensor, and the scratch buffer through which gemm sees it."""

    def __init__(self, tensor: Array, scratch: int) -> None:
        self.flat = tensor.ravel()
        self.scratch = np.empty(scratch, tensor.dtype)
        # Numba would compile again for an input that is writable.
        self.filled = self.scratch.view()
        self.filled.setflags(write=False)

    def read(self, matrix: _Matrix) -> Array:
        if matrix.sweep is None:
            return self.flat
        _unfold(self.flat, self.scratch, matrix.sweep)
        return self.filled

    def target(self, matrix: _Matrix) -> Array:
        return self.flat if matrix.sweep is None else self.scratch

    def store(self, matrix: _Matrix, adding: bool) -> None:
        if matrix.sweep is not None:
            _fold(self.filled, self.flat, matrix.sweep, adding)


def _parts(size: int, most: int) -> list[tuple[int, int]]:
    """The (start, length) of nearly equal parts, as few as have at most `most` each, or 1."""
    step = math.ceil(size / math.ceil(size / max(most, 1)))
    return [(start, min(step, size - start)) for start in range(0, size, step)]


def _planes(
    shape: Shape, image: int, images: int, channel: int, channels: int, skip: int
) -> _Matrix:
    """Channels as rows, from position `skip`. Several images must be copied side by side."""
    area = shape[2] * shape[3]
    start = (image * shape[1] + channel) * area
    if images == 1:
        return _Matrix(start + skip, area)
    held = start, images, shape[1] * area, channels, 1, area
    return _Matrix(0, images * area, tuple(_Sweep(*held, 0, 1, area, 1, 1, 1, 1, 1, 1, 0, 0)))


@lru_cache(maxsize=512)
def _tiling(
    x: Shape, w: Shape, y: Shape, geometry: Geometry, itemsize: int, tile: int, slab: int
) -> _Tiling:
    (batch, _, height, width), (_, inputs, *window) = y, w
    groups, taps, area = x[1] // inputs, math.prod(window), x[2] * x[3]
    pointwise = x[2:] == y[2:] and taps == 1 and geometry[:2] + geometry[4:] == (1, 1, 0, 0)
    outputs, tiles, x_scratch, y_scratch = w[0] // groups, [], 0, 0
    spans = [
        (*images, *rows)
        for images in _parts(batch, tile // (height * width))
        for rows in _parts(height, tile // width)
    ]
    for group in range(groups):
        for image, images, first, rows in spans:
            positions, slabs = images * rows * width, []
            direct = pointwise and images == 1
            most = inputs if direct else slab // (itemsize * taps * positions)
            for skipped, channels in _parts(inputs, most):
                channel = group * inputs + skipped
                if pointwise:
                    columns = _planes(x, image, images, channel, channels, first * width)
                else:
                    held = (image * x[1] + channel) * area, images, x[1] * area, channels, *x[2:]
                    sweep = _Sweep._make((*held, first, rows, width, *window, *geometry))
                    columns = _Matrix(0, positions, tuple(sweep))
                filters = _Matrix((group * outputs * inputs + skipped) * taps, inputs * taps)
                slabs.append(_Slab(columns, filters, channels * taps))
                x_scratch = max(x_scratch, 0 if direct else channels * taps * positions)
            results = _planes(y, image, images, group * outputs, outputs, first * width)
            y_scratch = max(y_scratch, outputs * positions if results.sweep else 0)
            tiles.append(_Tile(results, outputs, positions, image == first == 0, slabs))
    return _Tiling(tiles, x_scratch, y_scratch, pointwise)


@kernel
def _unfold(tensor: Array, matrix: Array, sweep: tuple[int, ...]) -> None:
    start, images, pitch, channels, height, width, first, rows, columns = sweep[:9]
    taps_h, taps_w, stride_h, stride_w, dilation_h, dilation_w, top, left = sweep[9:]
    area, taps = rows * columns, taps_h * taps_w
    for tap in range(taps):
        down = first * stride_h + tap // taps_w * dilation_h - top
        across = tap % taps_w * dilation_w - left
        above, below = runs.inside(down, stride_h, height, rows)
        low, high = runs.inside(across, stride_w, width, columns)
        corner = start + (above * stride_h + down) * width + low * stride_w + across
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
def _fold(matrix: Array, tensor: Array, sweep: tuple[int, ...], adding: bool) -> None:
    """The transpose of `_unfold`. Unless `adding`, the sweep must meet each element once."""
    start, images, pitch, channels, height, width, first, rows, columns = sweep[:9]
    taps_h, taps_w, stride_h, stride_w, dilation_h, dilation_w, top, left = sweep[9:]
    area, taps = rows * columns, taps_h * taps_w
    for tap in range(taps):
        down = first * stride_h + tap // taps_w * dilation_h - top
        across = tap % taps_w * dilation_w - left
        above, below = runs.inside(down, stride_h, height, rows)
        low, high = runs.inside(across, stride_w, width, columns)
        corner = start + (above * stride_h + down) * width + low * stride_w + across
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
