"""An argument of a primitive's call has a default only where MindSpore gives it one."""

import numpy as np
import pytest

from simparallel import ops


@pytest.mark.parametrize(
    ("name", "missing"),
    [("TopK", "k"), ("Cast", "type"), ("CumSum", "axis"), ("Tile", "multiples")],
)
def test_a_forgotten_argument_is_named(name, missing):
    with pytest.raises(TypeError, match=f"{name} needs its argument '{missing}'"):
        getattr(ops, name)()(np.ones(3))


def test_a_reduction_needs_no_axis():
    assert float(ops.ReduceSum()(np.ones(3))) == 3
