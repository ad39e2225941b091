"""The references of convolution, which take a few images at a time on any thread."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from simparallel.host import threads
from simparallel.operators import conv
from tests.networks import normal


@pytest.mark.parametrize("images", [1, 2, 7])
@pytest.mark.parametrize(("size", "stride", "pad"), [(1, 1, 0), (1, 2, 0), (1, 1, 1), (3, 2, 1)])
def test_they_are_the_sum_over_windows_and_its_transposes(monkeypatch, size, stride, pad, images):
    op = conv.Conv2D(6, size, pad_mode="pad", pad=pad, stride=stride, group=2)
    x, w = normal(7, 4, 5, 6).astype(float), normal(6, 2, size, size, seed=1).astype(float)
    padded = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    windows = sliding_window_view(padded, (size, size), (2, 3))[:, :, ::stride, ::stride]
    windows = windows.reshape(7, 2, 2, *windows.shape[2:])
    y = np.einsum("ngihwkl,goikl->ngohw", windows, w.reshape(2, 3, *w.shape[1:]))
    y = y.reshape(7, 6, *y.shape[3:])
    dy = normal(*y.shape, seed=2).astype(float)

    def references(count):
        monkeypatch.setenv("SIMPARALLEL_THREADS", str(count))
        dx = op.sibling(conv.Conv2DBackpropInput, x.shape).reference(dy, w)
        dw = op.sibling(conv.Conv2DBackpropFilter, w.shape).reference(dy, x)
        return op.reference(x, w), dx, dw

    monkeypatch.setattr(conv, "_PATCHES", 1)
    monkeypatch.setattr(conv, "_POSITIONS", images * y[0, 0].size)
    monkeypatch.setattr(threads, "WORTH_A_THREAD", 0)
    monkeypatch.setattr(threads, "WORTH_THE_GIL", 0)
    found, dx, dw = alone = references(1)
    np.testing.assert_allclose(found, y, atol=1e-13)
    np.testing.assert_allclose([np.vdot(dx, x), np.vdot(dw, w)], np.vdot(dy, y), rtol=1e-11)
    assert [a.tobytes() for a in references(3)] == [a.tobytes() for a in alone]
