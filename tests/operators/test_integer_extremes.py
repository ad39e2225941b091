"""A reduction's starting value must lose to every integer, whatever its sign."""

import numpy as np
import pytest

import simparallel as sp
from simparallel import ops


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("end", ["min", "max"])
@pytest.mark.parametrize(("op", "extreme"), [(ops.ReduceMax, np.max), (ops.ReduceMin, np.min)])
def test_integers_at_either_end_of_their_range_have_their_own_extreme(op, extreme, end, dtype):
    steps = np.arange(8, dtype=dtype).reshape(2, 4)
    x = np.iinfo(dtype).min + steps if end == "min" else np.iinfo(dtype).max - steps
    run = sp.simulate(lambda x: op().shard(((1, 2),))(x, 1), x, devices=2)
    np.testing.assert_array_equal(run.output.full(), extreme(x, 1))
