"""Convolution whose window moves down one row at a time, with a fraction of im2col's copying.

The image is unfolded for the taps of one row of the window only. The taps of the other rows are the
same matrix, shifted by whole output rows, which `panels` finds through a table of offsets.

Each function takes what its namesake in `conv` does, and returns False to leave the work to that.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from simparallel.host.buffers import frozen
from simparallel.host.types import Array, Shape
from simparallel.kernels import tiles
from simparallel.kernels.im2col import Operand
from simparallel.kernels.jit import at, kernel
from simparallel.kernels.products import panels, registers
from simparallel.kernels.products.panels import Left, Right, steps

# It gains from so many outputs, positions, terms and multiply-adds on.
LEAST = 16, 64, 48, 3 << 20
# The input gradient unfolds dy. If that has more channels than dx, it gains from so many of dx on.
WIDENING = 64


def forward(x: Array, w: Array, y: Array, geometry: Shape) -> bool:
    return _correlate(x, w, y, geometry, mirrored=False)


def input_gradient(dy: Array, w: Array, dx: Array, geometry: Shape) -> bool:
    """It is the convolution of dy with the mirrored filter, unless 0 times a weight is not 0."""
    *moves, top, left = geometry
    reach = [(taps - 1) * dilation for taps, dilation in zip(w.shape[2:], moves[2:])]
    return bool(
        moves[1] == 1
        and dx.shape[1] == w.shape[1] >= min(len(w), WIDENING)
        and _correlate(dy, w, dx, (*moves, reach[0] - top, reach[1] - left), mirrored=True)
        # Such a weight shows in the result too, which may be smaller.
        and np.isfinite(min(w, dx, key=np.size)).all()
    )


def filter_gradient(dy: Array, x: Array, dw: Array, geometry: Shape) -> bool:
    """The outputs are its columns. Transposing it is repaid only if there are more positions."""
    outputs = len(dw)
    if dy.size < outputs**2 or not _gains(x, dw.shape, dy, geometry):
        return False
    tiling = tiles.tiling(x, dw.shape, dy, geometry, shifted=True)
    images, source = Operand(x, tiling.x_scratch), Operand(dy, tiling.y_scratch)
    sums = np.empty(dw.size, dw.dtype)
    for tile in tiling.tiles:
        positions = steps(tile.positions, 1)
        upstream = Right(source.read(tile.y)[tile.y.offset :], positions, outputs, tile.y.lead)
        for slab in tile.slabs:
            taps = Left(images.read(slab.x), slab.offsets, positions)
            panels.multiply(taps, upstream, sums[slab.first * outputs :], outputs, not tile.opens)
    _transpose(sums, dw.ravel(), outputs)
    return True


def _correlate(x: Array, w: Array, y: Array, geometry: Shape, mirrored: bool) -> bool:
    shape = (w.shape[1], w.shape[0], *w.shape[2:]) if mirrored else w.shape
    if not _gains(x, shape, y, geometry):
        return False
    tiling = tiles.tiling(x, shape, y, geometry, shifted=True)
    source, staged = Operand(x, tiling.x_scratch), Operand(y, tiling.y_scratch)
    rows, terms = _filter_offsets(w.shape, mirrored)
    for tile in tiling.tiles:
        results = staged.target(tile.y)[tile.y.offset :]
        for slab in tile.slabs:
            filters = Left(w.ravel(), rows, terms[slab.first :])
            taps = Right(source.read(slab.x), slab.offsets, tile.positions)
            panels.multiply(filters, taps, results, tile.y.lead, slab.first > 0)
        staged.store(tile.y, False)
    return True


def _gains(x: Array, w: Shape, y: Array, geometry: Shape) -> bool:
    outputs, inputs, tall, across = w
    if not (geometry[0] == 1 and tall > 1 and inputs == x.shape[1] and x.size):
        return False
    return panels.repays(outputs, y.size // outputs, inputs * tall * across, LEAST)


@lru_cache(maxsize=256)
def _filter_offsets(w: Shape, mirrored: bool) -> tuple[Array, Array]:
    """Where each output's weights start, and where each input's taps lie from there."""
    taps = np.arange(w[2] * w[3])
    first, second = steps(w[0], w[1] * taps.size), steps(w[1], taps.size)
    if mirrored:
        return second, frozen(np.add.outer(first, taps[::-1]).ravel())
    return first, frozen(np.add.outer(second, taps).ravel())


@kernel
def _transpose(source: Array, target: Array, columns: int) -> None:
    rows = source.size // columns
    registers.transpose(at(target, 0), rows, at(source, 0), columns, rows, columns)
