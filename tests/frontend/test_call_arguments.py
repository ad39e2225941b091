"""What a primitive or a function is called with, and what it says about any other call."""

import re

import numpy as np
import pytest

import simparallel as sp
from simparallel import Tensor, ops
from simparallel.frontend.primitives import functional

X = np.array([[1, -2], [3, 4]], np.float32)
T = Tensor(X)


@pytest.mark.parametrize(
    ("name", "missing"),
    [("TopK", "k"), ("Cast", "type"), ("CumSum", "axis"), ("Tile", "multiples")],
)
def test_a_forgotten_argument_is_named(name, missing):
    with pytest.raises(TypeError, match=f"{name} needs its argument '{missing}'"):
        getattr(ops, name)()(np.ones(3))


def test_a_reduction_needs_no_axis():
    assert float(ops.ReduceSum()(np.ones(3))) == 3


@pytest.mark.parametrize("name", functional.__all__)
def test_a_call_that_does_not_fit_names_the_function(name):
    calls = [((T,), {"colour": 1})]
    if name != "make_tuple":
        calls.append(((), {}))
    if name not in ("make_tuple", "partial"):
        calls.append(((T,) * 5, {}))
    for args, kwargs in calls:
        with pytest.raises(TypeError, match=rf"^ops\.{name}\(.*\) cannot take this call: "):
            getattr(ops, name)(*args, **kwargs)


@pytest.mark.parametrize(
    ("call", "start", "end"),
    [
        (lambda: ops.stack((T, T), 1), "stack(input_x)", "To set axis, construct ops.Stack(...)."),
        (lambda: ops.squeeze(T, 0), "squeeze(x)", "To set axis, construct ops.Squeeze(...)."),
        (
            lambda: ops.reduce_sum(T, keep_dims=True),
            "reduce_sum(x, axis=())",
            "To set keep_dims, construct ops.ReduceSum(...).",
        ),
        (lambda: ops.cumsum(T), "cumsum(x, axis)", "missing a required argument: 'axis'."),
        (lambda: ops.reshape(T, (4,), shape=(4,)), "reshape(x, shape)", "argument 'shape'."),
    ],
)
def test_the_error_shows_what_the_function_takes_and_the_remedy(call, start, end):
    with pytest.raises(TypeError, match=f"^ops.{re.escape(start)} .*{re.escape(end)}$"):
        call()


@pytest.mark.parametrize("name", ["shape", "dtype", "rank", "size", "tuple_to_array"])
def test_a_query_names_itself_when_given_a_number(name):
    with pytest.raises(TypeError, match=f"(?i)^{name.replace('_', '')} needs a .*, not int"):
        getattr(ops, name)(3)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: ops.select(cond=T > 0, x=T, y=0.0), X.clip(0)),
        (lambda: ops.reduce_sum(x=T, axis=1), X.sum(1)),
        (lambda: ops.identity(x=T), X),
        (lambda: ops.matmul(x1=T, x2=T), X @ X),
        (lambda: ops.clip_by_value(T, clip_value_max=2), X.clip(None, 2)),
        (lambda: ops.fill(value=3, shape=(2,), type=np.float32), [3, 3]),
        (lambda: ops.gather_d(T, index=Tensor([[1, 0]]), dim=0), [[3, -2]]),
    ],
)
def test_arguments_may_be_named(call, expected):
    np.testing.assert_array_equal(call().asnumpy(), expected)


@pytest.mark.parametrize(
    ("left", "right", "dtype", "expected"),
    [
        (np.float16, np.float16, None, np.float16),
        (np.float32, np.float32, np.float16, np.float16),
        (np.float16, np.float32, None, np.float32),
        (np.int32, np.float64, None, np.float32),
        (np.int32, np.float16, np.int32, np.int32),
    ],
)
def test_matmul_has_mindspores_dtypes(left, right, dtype, expected):
    def net(a, b):
        return ops.matmul(a, b, dtype=dtype)

    a, b = Tensor(X.astype(left)), Tensor(X.astype(right))
    for found in (net(a, b).asnumpy(), sp.simulate(net, a, b, devices=2).output.full()):
        assert found.dtype == expected
        np.testing.assert_array_equal(found, X @ X)


def test_matmul_leaves_arrays_to_numpy():
    assert ops.matmul(np.array([[0.1]]), np.array([[1]])).item() == 0.1


def test_matmul_names_an_operand_that_is_no_tensor():
    with pytest.raises(TypeError, match="matmul needs a tensor as x2, not NoneType"):
        ops.matmul(T, None)
