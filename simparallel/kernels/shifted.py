"""Convolution of stride 1 without im2col: one product per tap, on shifted views of the image.

Laid out flat with its padding, an image shifted by a tap's offset is that tap's row of im2col. The
result has the padded width, and its surplus columns are dropped. The products are cut so small
that OpenBLAS's AVX-512 kernels run them in place, which is a third faster than packing operands.

Each function takes what its namesake in `conv` does, and returns False to leave the work to that.
"""

from __future__ import annotations

import itertools
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from simparallel.kernels import blas
from simparallel.kernels.im2col import Sweep, parts, unfold
from simparallel.kernels.jit import Array

Shape = tuple[int, ...]
# What gains: these numbers of channels, at most so many outputs per input, and at least so many
# columns per surplus one.
CHANNELS, LOPSIDED, WIDTH = range(16, 97), 2, 8
# The positions in a band of rows, whose operands stay in the core's cache.
BAND = 1024
# The most channels and positions in one product. OpenBLAS packs from a million multiply-adds on.
BLOCK = 64, 192


class _Band(NamedTuple):
    """Some rows of one image's result. The sweeps are those of image 0."""

    first: int
    rows: int
    pitch: int  # the padded width
    padded: tuple[int, ...]  # copies the part of x that they read, with its padding
    forward: Array  # the products (tap, output, input) x (input, position)
    backward: Array  # the products (input, position) x (position, output)


def forward(x: Array, w: Array, y: Array, geometry: Shape) -> bool:
    bands = _suitable(x, w, y, geometry)
    if not bands:
        return False
    outputs, width = y.shape[1], y.shape[3]
    filters = _read_only(np.ascontiguousarray(w.transpose(2, 3, 0, 1)))
    padded, wide = (
        _scratch(x, bands[0]),
        np.empty((outputs, bands[0].rows * bands[0].pitch), y.dtype),
    )
    images, source = _read_only(x), _read_only(padded)
    for image, band in itertools.product(range(len(x)), bands):
        unfold(images, padded, (image * x[0].size, *band.padded[1:]))
        blas.products(filters, source, wide.ravel(), band.forward)
        found = wide.ravel()[: outputs * band.rows * band.pitch].reshape(outputs, band.rows, -1)
        y[image, :, band.first : band.first + band.rows] = found[..., :width]
    return True


def input_gradient(dy: Array, w: Array, dx: Array, geometry: Shape) -> bool:
    """It is the convolution of dy with the mirrored filter, unless 0 times a weight is not 0."""
    *steps, top, left = geometry
    reach = [(taps - 1) * dilation for taps, dilation in zip(w.shape[2:], steps[2:])]
    mirrored, padding = w[..., ::-1, ::-1].swapaxes(0, 1), (reach[0] - top, reach[1] - left)
    return bool(
        dx.shape[1] == w.shape[1]
        and _suitable(dy, mirrored, dx, (*steps, *padding))
        and np.isfinite(w).all()
        and forward(dy, mirrored, dx, (*steps, *padding))
    )


def filter_gradient(dy: Array, x: Array, dw: Array, geometry: Shape) -> bool:
    """The surplus columns of dy hold 0, so a result that is not finite may be their doing."""
    bands = _suitable(x, dw, dy, geometry)
    if not bands:
        return False
    outputs, width = dy.shape[1], dy.shape[3]
    sums = np.zeros((*dw.shape[2:], dw.shape[1], outputs), dw.dtype)
    padded, wide = (
        _scratch(x, bands[0]),
        np.zeros((bands[0].rows, bands[0].pitch, outputs), dy.dtype),
    )
    images, source, upstream = _read_only(x), _read_only(padded), _read_only(wide)
    for image, band in itertools.product(range(len(x)), bands):
        unfold(images, padded, (image * x[0].size, *band.padded[1:]))
        rows = dy[image, :, band.first : band.first + band.rows]
        wide[: band.rows, :width] = rows.transpose(1, 2, 0)
        blas.products(source, upstream, sums.ravel(), band.backward)
    dw[...] = sums.transpose(3, 2, 0, 1)
    return bool(np.isfinite(sums).all())


def _suitable(x: Array, w: Array, y: Array, geometry: Shape) -> list[_Band]:
    outputs, inputs, tall, across = w.shape
    plain = geometry[:2] == (1, 1) and inputs == x.shape[1] and tall * across > 1 and x.size
    if not (plain and inputs in CHANNELS and outputs in CHANNELS and outputs <= LOPSIDED * inputs):
        return []
    if y.shape[3] < WIDTH * max(1, (across - 1) * geometry[3]) or not blas.has_small_kernels():
        return []
    return _bands(x.shape[1:], w.shape, y.shape[2:], geometry, BAND, BLOCK)


@lru_cache(maxsize=256)
def _bands(x: Shape, w: Shape, y: Shape, geometry: Shape, band: int, block: Shape) -> list[_Band]:
    (outputs, inputs, tall, across), (height, width) = w, y
    down, aside, top, left = geometry[2:]
    pitch, bands = width + (across - 1) * aside, []
    shifts = [i * down * pitch + j * aside for i in range(tall) for j in range(across)]
    for first, rows in parts(height, band // pitch):
        held = rows + (tall - 1) * down
        padded = Sweep._make((0, 1, 0, *x, first, held, pitch, 1, 1, 1, 1, 1, 1, top, left))
        plane, area, count = held * pitch, rows * pitch, (rows - 1) * pitch + width
        there, back = [], []
        for start, (o, m), (i, k), (tap, shift) in itertools.product(
            range(0, count, block[1]),
            parts(outputs, block[0]),
            parts(inputs, block[0]),
            enumerate(shifts),
        ):
            n, image = min(block[1], count - start), (i * plane + start + shift, plane)
            weights = (tap * outputs + o) * inputs + i, inputs
            there.append((0, 0, m, n, k, *weights, *image, i + tap > 0, o * area + start, area))
            sums = (tap * inputs + i) * outputs + o, outputs
            back.append((0, 0, k, m, n, *image, start * outputs + o, outputs, 1, *sums))
        bands.append(_Band(first, rows, pitch, tuple(padded), np.array(there), np.array(back)))
    return bands


def _scratch(x: Array, band: _Band) -> Array:
    sweep = Sweep._make(band.padded)
    return np.empty(sweep.channels * sweep.rows * sweep.columns, x.dtype)


def _read_only(array: Array) -> Array:
    """A flat view. Numba would compile again for an input that is writable."""
    view = array.reshape(-1).view()
    view.setflags(write=False)
    return view
