"""The convolution kernels against sums written out, on every way of tiling."""

import contextlib
import itertools
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simparallel.host.buffers import frozen
from simparallel.kernels import conv, shifted, tiles
from simparallel.kernels.products import panels, registers


def by_definition(x, w, dy, geometry):
    """y, dx and dw. The data are small integers, so that every order of summation is exact."""
    stride_h, stride_w, dilation_h, dilation_w, top, left = geometry
    y, dx, dw = np.zeros_like(dy), np.zeros_like(x), np.zeros_like(w)
    inputs = w.shape[1]
    outputs = len(w) * inputs // x.shape[1]
    for group, i, j in itertools.product(range(len(w) // outputs), *map(range, w.shape[2:])):
        c, o = (slice(group * n, (group + 1) * n) for n in (inputs, outputs))
        rows = np.arange(y.shape[2]) * stride_h - top + i * dilation_h
        columns = np.arange(y.shape[3]) * stride_w - left + j * dilation_w
        met = np.ix_((rows >= 0) & (rows < x.shape[2]), (columns >= 0) & (columns < x.shape[3]))
        into, out = (slice(None), c, rows[met[0]], columns[met[1]]), (slice(None), o, *met)
        y[out] += np.einsum("nchw,oc->nohw", x[into], w[o, :, i, j], optimize=True)
        dx[into] += np.einsum("nohw,oc->nchw", dy[out], w[o, :, i, j], optimize=True)
        dw[o, :, i, j] = np.einsum("nohw,nchw->oc", dy[out], x[into], optimize=True)
    return y, dx, dw


def assert_right(shapes, geometry, dtype):
    rng = np.random.default_rng(0)
    x, w, dy = (frozen(rng.integers(-3, 4, shape).astype(dtype)) for shape in shapes)
    y, dx, dw = (np.full_like(array, np.nan) for array in (dy, x, w))
    conv.forward(x, w, y, geometry)
    conv.input_gradient(dy, w, dx, geometry)
    conv.filter_gradient(dy, x, dw, geometry)
    for found, right in zip((y, dx, dw), by_definition(x, w, dy, geometry)):
        np.testing.assert_array_equal(found, right)


@st.composite
def shards(draw):
    """Any rank's share: its tile may be empty, or start inside its halo or in the padding."""

    def pair(low, high):
        return draw(st.integers(low, high)), draw(st.integers(low, high))

    batch, groups, (inputs, outputs) = draw(st.integers(0, 5)), draw(st.integers(1, 2)), pair(1, 5)
    size = draw(st.integers(0, 6)), draw(st.integers(0, 20))
    window, result, geometry = (1, 1), size, (1, 1, 1, 1, 0, 0)
    if draw(st.integers(0, 3)):
        window, result = pair(1, 3), (draw(st.integers(0, 5)), draw(st.integers(0, 20)))
        geometry = (*pair(1, 3), *pair(1, 2), *pair(-1, 3))
    x, y = (batch, groups * inputs, *size), (batch, groups * outputs, *result)
    return (x, (groups * outputs, inputs, *window), y), geometry


@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(
    shards(),
    st.sampled_from([1, 16, 60, 800]),
    st.sampled_from([1, 1500, 1 << 20]),
    st.sampled_from([np.float32, np.float64]),
)
def test_any_shard_is_right_under_any_tiling(shard, tile, slab, dtype):
    with mock.patch.multiple(tiles, TILE=tile, SLAB=slab):
        assert_right(*shard, dtype)


ANY_PROCESSOR = mock.patch.object(registers, "suffice", lambda: True)


@contextlib.contextmanager
def shifting():
    """Shifted products on any processor and at any size. Gives a record of them."""
    with (
        ANY_PROCESSOR,
        mock.patch.multiple(shifted, LEAST=(1, 1, 1, 1), WIDENING=1),
        mock.patch.object(panels, "multiply", wraps=panels.multiply) as products,
    ):
        yield products


@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(
    shards(),
    st.sampled_from([1, 30, 800]),
    st.sampled_from([1, 1500, 1 << 20]),
    st.sampled_from([(1, 1, 1), (2, 7, 9), panels.BLOCK]),
    st.sampled_from([np.float32, np.float64]),
)
def test_any_shard_of_stride_1_is_right_as_shifted_products(shard, tile, slab, block, dtype):
    shapes, geometry = shard
    sizes = mock.patch.multiple(tiles, TILE=tile, SLAB=slab)
    with shifting(), sizes, mock.patch.object(panels, "BLOCK", block):
        assert_right(shapes, (1, *geometry[1:]), dtype)
        assert_right(shapes, (1, 1, *geometry[2:]), dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 70, 41, 33), (80, 70, 3, 3), (2, 80, 40, 32)),
        ((5, 130, 13, 14), (67, 130, 3, 2), (5, 67, 13, 13)),
    ],
    ids=["rows", "images"],
)
def test_sizes_that_take_shifted_products_are_right(shapes, dtype):
    geometry, (x, w, y) = (1, 1, 1, 1, 1, 0), (frozen(np.ones(shape, dtype)) for shape in shapes)
    with ANY_PROCESSOR:
        assert shifted.forward(x, w, y.copy(), geometry)
        assert shifted.input_gradient(y, w, x.copy(), geometry)
        assert shifted.filter_gradient(y, x, w.copy(), geometry)
        assert_right(shapes, geometry, dtype)


@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("outputs", [2, 9], ids=["small filter", "large filter"])
def test_an_infinity_spreads_no_further_through_shifted_products(operand, outputs):
    shapes = (1, 2, 5, 6), (outputs, 2, 3, 3), (1, outputs, 3, 4)
    x, w, dy = arrays = [np.ones(shape) for shape in shapes]
    arrays[operand][0, 0, 1, 0] = np.inf
    geometry, found = (1, 1, 1, 1, 0, 0), [np.empty_like(array) for array in (dy, x, w)]
    kernels = conv.forward, conv.input_gradient, conv.filter_gradient
    with shifting() as products:
        for kernel, inputs, out in zip(kernels, [(x, w), (dy, w), (dy, x)], found):
            kernel(*map(frozen, inputs), out, geometry)
    assert products.call_count == 3
    with np.errstate(invalid="ignore"):
        expected = by_definition(x, w, dy, geometry)
    for out, right in zip(found, expected):
        np.testing.assert_array_equal(out, right)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("x", "taps", "stride", "count", "several_slabs"),
    [
        ((2, 50, 57, 56), 3, 1, 10, True),
        ((7, 90, 14, 14), 3, 1, 2, False),
        ((4, 500, 14, 14), 1, 1, 1, True),
        ((2, 8, 57, 56), 1, 1, 2, False),
        ((1, 3, 100, 100), 7, 2, 4, False),
        ((1, 2, 2, 900), 3, 1, 2, False),
    ],
    ids=["rows", "images", "pointwise images", "pointwise image", "strided", "wider than a tile"],
)
def test_sizes_that_need_tiles_are_right(x, taps, stride, count, several_slabs, dtype):
    shapes = x, (3, x[1], taps, taps), (x[0], 3, x[2] // stride, x[3] // stride)
    geometry = (stride, stride, 1, 1, taps // 2, taps // 2)
    tiling = tiles._tiling(*shapes, geometry, False, tiles.TILE, tiles.SLAB // 4)
    assert len(tiling.tiles) == count
    assert len(tiling.tiles[0].slabs) > 1 or not several_slabs
    assert_right(shapes, geometry, dtype)
