"""A pass of check_spmd covers the kernels, the dtypes and the gradients that it was given."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import simparallel as sp
from simparallel import Parameter, Tensor, ops
from simparallel.operators import REGISTRY

LINE = sp.Mesh(tp=2)
ROWS, COLUMNS = LINE.layout("tp", None), LINE.layout(None, "tp")
NARROW = [np.float32, np.float16, ml_dtypes.bfloat16]


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def by_rows(reference, function, x, **options):
    return sp.check_spmd(reference, function, x, in_layouts=[ROWS], out_layouts=[ROWS], **options)


def doubling(kernel):
    return sp.define_operator(
        "Doubling", "ab->ab", lambda x: 2 * x, kernel=kernel, gradient=lambda x, y, dy: (2 * dy,)
    )


@pytest.mark.usefixtures("forget_definitions")
@pytest.mark.parametrize("form", [Tensor, np.asarray])
def test_ranks_run_a_custom_kernel_and_the_reference_does_not(form):
    wrong = doubling(lambda x: 3 * x)
    with pytest.raises(sp.Mismatch, match=r"1\.5 times the unsharded value"):
        by_rows(lambda x: wrong()(x), lambda _, x: wrong()(x), form(normal(4, 6)))


@pytest.mark.usefixtures("forget_definitions")
def test_a_kernel_that_is_wrong_in_one_dtype_is_caught():
    wrong = doubling(lambda x: x if x.dtype == np.float32 else 2 * x)
    assert by_rows(wrong(), lambda _, x: wrong()(x), Tensor(normal(4, 6)), precision="float64")
    with pytest.raises(sp.Mismatch, match="right in float64 but is run in float32"):
        by_rows(wrong(), lambda _, x: wrong()(x), Tensor(normal(4, 6)))


def test_ranks_run_the_built_in_kernels(monkeypatch):
    kernel = REGISTRY["MatMul"].kernel

    def twice(op, a, b, out):
        kernel(op, a, b, out)
        out *= 2

    monkeypatch.setattr(REGISTRY["MatMul"], "kernel", twice)
    w = Tensor(normal(6, 2))
    with pytest.raises(sp.Mismatch, match="2 times the unsharded value"):
        by_rows(lambda x: ops.MatMul()(x, w), lambda _, x: ops.MatMul()(x, w), Tensor(normal(4, 6)))


def softmax(x):
    e = np.exp(x - x.max(1, keepdims=True))
    return e / e.sum(1, keepdims=True)


def unshifted_softmax(comm, x):
    return np.exp(x) / comm.all_reduce(np.exp(x).sum(1, keepdims=True))


def shifted_softmax(comm, x):
    return unshifted_softmax(comm, x - comm.all_reduce(x.max(1, keepdims=True), op="max"))


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("offset", [120, -120], ids=["overflow", "underflow"])
@np.errstate(all="ignore")
def test_what_only_the_given_dtype_spoils_is_a_mismatch(dtype, offset):
    x = (normal(4, 6) + offset).astype(dtype)
    layouts = {"in_layouts": [COLUMNS], "out_layouts": [COLUMNS]}
    assert sp.check_spmd(softmax, shifted_softmax, x, **layouts)
    assert sp.check_spmd(softmax, unshifted_softmax, x, precision="float64", **layouts)
    with pytest.raises(sp.Mismatch, match=r"right in float64 but is run in .*NaN"):
        sp.check_spmd(softmax, unshifted_softmax, x, **layouts)


def test_a_variance_that_cancels_in_float32_is_a_mismatch():
    def by_squares(comm, x):
        mean, square = (comm.all_reduce(v.mean(1), op="mean") for v in (x, x * x))
        return square - mean * mean

    x = normal(4, 64) + np.float32(3000)
    with pytest.raises(sp.Mismatch, match="is run in float32"):
        sp.check_spmd(lambda x: x.var(1), by_squares, x, in_layouts=[COLUMNS], out_layouts=[None])


@np.errstate(all="ignore")
def test_an_overflow_on_both_sides_is_inconclusive():
    def root_of_square(x):
        return np.sqrt(x * x)

    with pytest.raises(sp.Inconclusive, match="infinite or NaN, and so is the reference"):
        by_rows(root_of_square, lambda _, x: root_of_square(x), 1000 * normal(4, 6, dtype="f2"))


@pytest.mark.parametrize("dtype", NARROW)
def test_a_right_deep_network_passes_in_any_dtype(dtype):
    def network(total, x, up, down):
        for _ in range(24):
            x = x + total((np.maximum(x @ up, 0) @ down).astype(x.dtype))
        return x

    up, down = ((normal(*shape) / 16).astype(dtype) for shape in ((16, 32), (32, 16)))
    assert sp.check_spmd(
        lambda *inputs: network(np.asarray, *inputs),
        lambda comm, *inputs: network(comm.all_reduce, *inputs),
        normal(4, 16, dtype=dtype),
        up,
        down,
        in_layouts=[None, COLUMNS, ROWS],
        out_layouts=[None],
    )


@dataclasses.dataclass
class Weights:
    w: object


@pytest.mark.parametrize("holder", [lambda w: {"w": w}, lambda w: (w,), Weights])
def test_a_parameter_inside_a_container_is_refused(holder):
    with pytest.raises(sp.Unsupported, match="gradients would go unchecked"):
        sp.check_spmd(
            lambda x, _: x,
            lambda comm, x, _: x,
            Tensor(normal(4, 6)),
            holder(Parameter(normal(6, 2), "w")),
            in_layouts=[ROWS, None],
            out_layouts=[ROWS],
        )


def test_ranks_that_tie_for_a_maximum_share_its_gradient():
    x = Tensor(np.float32([[1, 5], [1, 2]]))
    assert sp.check_spmd(
        lambda x: x.max(0),
        lambda comm, x: comm.all_reduce(x.max(0), op="max"),
        x,
        in_layouts=[ROWS],
        out_layouts=[None],
    )
