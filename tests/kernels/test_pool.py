"""Max pooling picks the first maximum, or the first NaN, on rows long enough to be vectorised."""

import numpy as np
import pytest

import simparallel as sp


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("stride", [1, 2, 3])
def test_ties_nan_and_infinities_go_to_the_first(stride, dtype):
    levels, odds = [-np.inf, 0, 1, np.inf, np.nan], [0.7, 0.1, 0.1, 0.05, 0.05]
    x = np.random.default_rng(0).choice(levels, (1, 2, 9, 300), p=odds).astype(dtype)
    y, argmax = (out.asnumpy() for out in sp.ops.MaxPoolWithArgmax(3, stride)(sp.Tensor(x)))
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))[:, :, ::stride, ::stride]
    down, across = np.divmod(windows.reshape(*y.shape, 9).argmax(-1), 3)
    rows, columns = np.indices(y.shape[2:]) * stride
    np.testing.assert_array_equal(y, windows.max((-2, -1)))
    channels = np.arange(2).reshape(-1, 1, 1)
    np.testing.assert_array_equal(argmax, (channels * 9 + rows + down) * 300 + columns + across)
