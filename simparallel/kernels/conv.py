"""Convolution and its two gradients, as tiles of im2col and gemm.

`geometry` is (stride h, stride w, dilation h, dilation w, top, left): output row r reads input
rows `r * stride - top + tap * dilation`, in local indices. Rows outside the input are padding.
"""

from __future__ import annotations

import numpy as np

from simparallel.kernels.blas import gemm
from simparallel.kernels.jit import Array, helper, kernel

Geometry = tuple[int, int, int, int, int, int]
# Output positions per gemm: enough to amortise packing the filter, few enough to stay in cache.
TILE = 224


def forward(x: Array, w: Array, y: Array, geometry: Geometry) -> None:
    if w.size and y.size:
        _forward(x, w, y, geometry, _scratch(w, y))
    else:
        y.fill(0)


def input_gradient(dy: Array, w: Array, dx: Array, geometry: Geometry) -> None:
    dx.fill(0)
    if w.size and dy.size:
        _input_gradient(dx, w, dy, geometry, _scratch(w, dy))


def filter_gradient(dy: Array, x: Array, dw: Array, geometry: Geometry) -> None:
    dw.fill(0)
    if dw.size and dy.size:
        _filter_gradient(x, dw, dy, geometry, _scratch(dw, dy))


def _scratch(w: Array, y: Array) -> Array:
    rows = min(y.shape[2], max(1, TILE // max(y.shape[3], 1)))
    return np.empty((rows, y.shape[3] * w[0].size), w.dtype)


@helper
def _is_pointwise(x: Array, w: Array, y: Array, geometry: Geometry) -> bool:
    """Whether the input already is its own im2col matrix."""
    sh, sw, _, _, top, left = geometry
    same = x.shape[2] == y.shape[2] and x.shape[3] == y.shape[3]
    return same and w.shape[2] * w.shape[3] * sh * sw == 1 and top == 0 and left == 0


@helper
def _inside(shift: int, stride: int, size: int, count: int) -> tuple[int, int]:
    """The range of i in [0, count) for which `i * stride + shift` lies in [0, size)."""
    low = min(count, max(0, (stride - 1 - shift) // stride))
    return low, max(low, min(count, (size - 1 - shift) // stride + 1))


@helper
def _unfold(
    image: Array, kh: int, kw: int, first: int, rows: int, width: int, g: Geometry, columns: Array
) -> None:
    sh, sw, dh, dw, top, left = g
    at = 0
    for channel in range(image.shape[0]):
        for i in range(kh):
            for j in range(kw):
                low, high = _inside(j * dw - left, sw, image.shape[2], width)
                for row in range(first, first + rows):
                    line = columns[at : at + width]
                    at += width
                    h = row * sh - top + i * dh
                    if h < 0 or h >= image.shape[1] or low == high:
                        for k in range(width):
                            line[k] = 0
                        continue
                    for k in range(low):
                        line[k] = 0
                    source, target = image[channel, h, low * sw + j * dw - left :], line[low:]
                    if sw == 1:
                        for k in range(high - low):
                            target[k] = source[k]
                    else:
                        for k in range(high - low):
                            target[k] = source[k * sw]
                    for k in range(high, width):
                        line[k] = 0


@helper
def _fold(
    image: Array, kh: int, kw: int, first: int, rows: int, width: int, g: Geometry, columns: Array
) -> None:
    sh, sw, dh, dw, top, left = g
    at = 0
    for channel in range(image.shape[0]):
        for i in range(kh):
            for j in range(kw):
                low, high = _inside(j * dw - left, sw, image.shape[2], width)
                for row in range(first, first + rows):
                    source = columns[at + low :]
                    at += width
                    h = row * sh - top + i * dh
                    if h < 0 or h >= image.shape[1] or low == high:
                        continue
                    target = image[channel, h, low * sw + j * dw - left :]
                    if sw == 1:
                        for k in range(high - low):
                            target[k] += source[k]
                    else:
                        for k in range(high - low):
                            target[k * sw] += source[k]


@kernel
def _forward(x: Array, w: Array, y: Array, geometry: Geometry, scratch: Array) -> None:
    _, inputs, kh, kw = w.shape
    groups, (height, width) = x.shape[1] // inputs, y.shape[2:]
    outputs, depth, area = w.shape[0] // groups, inputs * kh * kw, height * width
    columns = scratch.ravel()
    for n in range(x.shape[0]):
        for group in range(groups):
            image = x[n, group * inputs : (group + 1) * inputs]
            a, c = w[group * outputs :].ravel(), y[n, group * outputs :].ravel()
            if _is_pointwise(x, w, y, geometry):
                gemm(
                    False, False, outputs, area, depth, a, depth, image.ravel(), area, 0.0, c, area
                )
                continue
            for first in range(0, height, len(scratch)):
                rows = min(len(scratch), height - first)
                size, tile = rows * width, c[first * width :]
                _unfold(image, kh, kw, first, rows, width, geometry, columns)
                gemm(False, False, outputs, size, depth, a, depth, columns, size, 0.0, tile, area)


@kernel
def _input_gradient(x: Array, w: Array, y: Array, geometry: Geometry, scratch: Array) -> None:
    _, inputs, kh, kw = w.shape
    groups, (height, width) = x.shape[1] // inputs, y.shape[2:]
    outputs, depth, area = w.shape[0] // groups, inputs * kh * kw, height * width
    columns = scratch.ravel()
    for n in range(x.shape[0]):
        for group in range(groups):
            image = x[n, group * inputs : (group + 1) * inputs]
            a, b = w[group * outputs :].ravel(), y[n, group * outputs :].ravel()
            if _is_pointwise(x, w, y, geometry):
                gemm(True, False, depth, area, outputs, a, depth, b, area, 0.0, image.ravel(), area)
                continue
            for first in range(0, height, len(scratch)):
                rows = min(len(scratch), height - first)
                size, tile = rows * width, b[first * width :]
                gemm(True, False, depth, size, outputs, a, depth, tile, area, 0.0, columns, size)
                _fold(image, kh, kw, first, rows, width, geometry, columns)


@kernel
def _filter_gradient(x: Array, w: Array, y: Array, geometry: Geometry, scratch: Array) -> None:
    _, inputs, kh, kw = w.shape
    groups, (height, width) = x.shape[1] // inputs, y.shape[2:]
    outputs, depth, area = w.shape[0] // groups, inputs * kh * kw, height * width
    columns = scratch.ravel()
    for n in range(x.shape[0]):
        for group in range(groups):
            image = x[n, group * inputs : (group + 1) * inputs]
            a, c = y[n, group * outputs :].ravel(), w[group * outputs :].ravel()
            if _is_pointwise(x, w, y, geometry):
                gemm(False, True, outputs, depth, area, a, area, image.ravel(), area, 1.0, c, depth)
                continue
            for first in range(0, height, len(scratch)):
                rows = min(len(scratch), height - first)
                size, tile = rows * width, a[first * width :]
                _unfold(image, kh, kw, first, rows, width, geometry, columns)
                gemm(False, True, outputs, depth, size, tile, area, columns, size, 1.0, c, depth)
