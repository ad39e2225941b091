"""Convolution and its two gradients, as tiles of im2col and gemm.

`geometry` is (stride h, stride w, dilation h, dilation w, top, left): output row r reads input
rows `r * stride - top + tap * dilation`, in local indices. Rows outside the input are padding.

A *tile* is some output positions of one rank: rows of one image, or several whole small images.
Its im2col matrix has a column per position, and is made a *slab* of channels at a time, so that
it stays in the core's cache. Python walks the tiles; only the copying and the gemm are compiled.
Wide images with few channels go to `shifted` instead.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from simparallel.kernels import shifted
from simparallel.kernels.im2col import Sweep, fold, parts, unfold
from simparallel.kernels.jit import Array
from simparallel.kernels.panels import product

Shape = tuple[int, ...]
Geometry = tuple[int, int, int, int, int, int]
# Positions per tile: enough to amortise packing the filter for each gemm.
TILE = 800
# The bytes of one slab of an im2col matrix.
SLAB = 1 << 20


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
    if shifted.forward(x, w, y, geometry):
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
    if shifted.input_gradient(dy, w, dx, geometry):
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
    if shifted.filter_gradient(dy, x, dw, geometry):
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
        unfold(self.flat, self.scratch, matrix.sweep)
        return self.filled

    def target(self, matrix: _Matrix) -> Array:
        return self.flat if matrix.sweep is None else self.scratch

    def store(self, matrix: _Matrix, adding: bool) -> None:
        if matrix.sweep is not None:
            fold(self.filled, self.flat, matrix.sweep, adding)


def _planes(
    shape: Shape, image: int, images: int, channel: int, channels: int, skip: int
) -> _Matrix:
    """Channels as rows, from position `skip`. Several images must be copied side by side."""
    area = shape[2] * shape[3]
    start = (image * shape[1] + channel) * area
    if images == 1:
        return _Matrix(start + skip, area)
    held = start, images, shape[1] * area, channels, 1, area
    return _Matrix(0, images * area, tuple(Sweep(*held, 0, 1, area, 1, 1, 1, 1, 1, 1, 0, 0)))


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
        for images in parts(batch, tile // (height * width))
        for rows in parts(height, tile // width)
    ]
    for group in range(groups):
        for image, images, first, rows in spans:
            positions, slabs = images * rows * width, []
            direct = pointwise and images == 1
            most = inputs if direct else slab // (itemsize * taps * positions)
            for skipped, channels in parts(inputs, most):
                channel = group * inputs + skipped
                if pointwise:
                    columns = _planes(x, image, images, channel, channels, first * width)
                else:
                    held = (image * x[1] + channel) * area, images, x[1] * area, channels, *x[2:]
                    sweep = Sweep._make((*held, first, rows, width, *window, *geometry))
                    columns = _Matrix(0, positions, tuple(sweep))
                filters = _Matrix((group * outputs * inputs + skipped) * taps, inputs * taps)
                slabs.append(_Slab(columns, filters, channels * taps))
                x_scratch = max(x_scratch, 0 if direct else channels * taps * positions)
            results = _planes(y, image, images, group * outputs, outputs, first * width)
            y_scratch = max(y_scratch, outputs * positions if results.sweep else 0)
            tiles.append(_Tile(results, outputs, positions, image == first == 0, slabs))
    return _Tiling(tiles, x_scratch, y_scratch, pointwise)
