"""How a convolution is cut into matrix products.

`geometry` is (stride h, stride w, dilation h, dilation w, top, left): output row r reads input
rows `r * stride - top + tap * dilation`, in local indices. Rows outside the input are padding.

A *tile* is some output positions of one rank: rows of one image, or several whole small images.
Its im2col matrix has a column per position, and is made a *slab* of channels at a time, so that
it stays in the core's cache.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from simparallel.host.buffers import frozen
from simparallel.host.types import Array, Shape
from simparallel.kernels.im2col import Matrix, Sweep
from simparallel.kernels.products.panels import even_length

# Positions per tile: enough to amortise reading the filter for each product.
TILE = 800
# The bytes of one slab of an im2col matrix.
SLAB = 1 << 20


class Slab(NamedTuple):
    """`depth` terms of each sum, from the `first` on. In a shifted `x` they lie at `offsets`."""

    x: Matrix
    w: Matrix
    first: int
    depth: int
    offsets: Any


class Tile(NamedTuple):
    y: Matrix
    outputs: int
    positions: int
    opens: bool  # whether it is the first to meet its filters
    slabs: list[Slab]


class Tiling(NamedTuple):
    tiles: list[Tile]
    x_scratch: int
    y_scratch: int
    pointwise: bool  # whether every element of x meets one output position


class _Span(NamedTuple):
    image: int
    images: int
    first: int
    rows: int


def tiling(x: Array, w: Shape, y: Array, geometry: Shape, shifted: bool = False) -> Tiling:
    """A `shifted` matrix has the taps of the window's first row only, for as many more rows."""
    return _tiling(x.shape, w, y.shape, geometry, shifted, TILE, SLAB // x.itemsize)


@lru_cache(maxsize=512)
def _tiling(
    x: Shape, w: Shape, y: Shape, geometry: Shape, shifted: bool, tile: int, slab: int
) -> Tiling:
    _, inputs, tall, across = w
    groups, taps = x[1] // inputs, tall * across
    pointwise = x[2:] == y[2:] and taps == 1 and geometry[:2] + geometry[4:] == (1, 1, 0, 0)
    if pointwise:  # as one row, an image is copied in one run, or else is a tile as it lies
        x, y = ((*shape[:2], 1, shape[2] * shape[3]) for shape in (x, y))
    copied, below = (1, (tall - 1) * geometry[2]) if shifted else (tall, 0)
    outputs, tiles, x_scratch, y_scratch = w[0] // groups, [], 0, 0
    for group in range(groups):
        for span in _spans(y, tile):
            held, line, slabs = span._replace(rows=span.rows + below), span.images * y[3], []
            direct = pointwise and span.images == 1
            size = 0 if direct else copied * across * held.rows * line
            for skipped, channels in _parts(inputs, slab // size if size else inputs):
                some, form = (x, held, group * inputs + skipped, channels), (y[3], copied, across)
                columns = _planes(*some) if direct else _windows(*some, (*form, *geometry))
                filters = Matrix((group * outputs * inputs + skipped) * taps, inputs * taps)
                window, down = (channels, tall, across), geometry[2] * line
                offsets = _shifts(window, columns.lead, down) if shifted else None
                slabs.append(Slab(columns, filters, skipped * taps, channels * taps, offsets))
                x_scratch = max(x_scratch, channels * size)
            results = _planes(y, span, group * outputs, outputs)
            opens = span.image == span.first == 0
            y_scratch = max(y_scratch, outputs * results.lead if results.sweep else 0)
            tiles.append(Tile(results, outputs, span.rows * line, opens, slabs))
    return Tiling(tiles, x_scratch, y_scratch, pointwise)


def _shifts(window: Shape, lead: int, down: int) -> Array:
    """Where each tap of each channel lies in a shifted matrix: `down` further for each row."""
    channel, row, column = np.indices(window).reshape(3, -1)
    return frozen((channel * window[2] + column) * lead + row * down)


def _spans(shape: Shape, most: int) -> list[_Span]:
    batch, _, height, width = shape
    several = _parts(batch, most // (height * width))
    return [_Span(*images, *rows) for images in several for rows in _parts(height, most // width)]


def _parts(size: int, most: int) -> list[tuple[int, int]]:
    """The (start, length) of each part of `even_length`."""
    step = even_length(size, most)
    return [(start, min(step, size - start)) for start in range(0, size, step)]


def _windows(shape: Shape, span: _Span, channel: int, channels: int, form: Shape) -> Matrix:
    """Some channels' im2col matrix. `form` is the rest of a Sweep, from `columns` on."""
    area = shape[2] * shape[3]
    start, pitch = (span.image * shape[1] + channel) * area, shape[1] * area
    sweep = Sweep._make((start, span.images, pitch, channels, *shape[2:], *span[2:], *form))
    return Matrix(0, span.images * span.rows * sweep.columns, tuple(sweep))


def _planes(shape: Shape, span: _Span, channel: int, channels: int) -> Matrix:
    """Channels as rows. Only several images must be copied, to lie side by side."""
    _, count, height, width = shape
    if span.images > 1:
        return _windows(shape, span, channel, channels, (width, 1, 1, 1, 1, 1, 1, 0, 0))
    return Matrix(((span.image * count + channel) * height + span.first) * width, height * width)
