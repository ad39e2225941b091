"""The cells that wrap a network to return its gradients, or its loss with its output."""

import numpy as np
import pytest

import simparallel as sp
from simparallel import Tensor, nn
from tests.networks import normal

W, X, Y = normal(3, 4, dtype="f4"), normal(2, 4, dtype="f4"), normal(2, 3, dtype="f4")


def dense():
    return nn.Dense(4, 3, Tensor(W), has_bias=False)


def test_with_grad_cell_returns_the_gradients_of_the_loss():
    (found,) = nn.WithGradCell(dense(), nn.MSELoss("sum"), Tensor(0.5))(Tensor(X), Tensor(Y))
    np.testing.assert_allclose(found.asnumpy(), (X @ W.T - Y).T @ X, atol=1e-5)


def test_forward_value_and_grad_returns_both():
    output, gradient = nn.ForwardValueAndGrad(dense(), sens_param=True)(Tensor(X), Tensor(Y))
    np.testing.assert_allclose(output.asnumpy(), X @ W.T, atol=1e-5)
    np.testing.assert_allclose(gradient.asnumpy(), Y @ W, atol=1e-5)


def test_with_eval_cell_can_widen_what_the_loss_takes():
    cell = nn.WithEvalCell(dense().to_float(sp.float16), nn.MSELoss(), add_cast_fp32=True)
    loss, output, label = cell(Tensor(X), Tensor(Y, sp.float16))
    assert {loss.dtype, output.dtype, label.dtype} == {sp.float32}
    np.testing.assert_allclose(float(loss), np.mean((X @ W.T - Y) ** 2), rtol=1e-2)


def test_micro_batches_add_each_of_several_outputs():
    class Both(nn.Cell):
        def construct(self, x, factor):
            return {"sum": x.sum(), "rows": x * factor}

    found = nn.MicroBatchInterleaved(Both())(Tensor([[1.0], [2.0], [3.0], [4.0]]), 10)
    assert (float(found["sum"]), found["rows"].asnumpy().tolist()) == (10, [[40], [60]])


@pytest.mark.parametrize(
    "pack", [lambda x: (x, x), lambda x: [x, X], lambda x: {0: x, 1: x}, lambda x: (X, X)]
)
def test_micro_batches_cut_nested_tensors_and_arrays_too(pack):
    class Dot(nn.Cell):
        def construct(self, x, pair):
            return (x * pair[0] * pair[1]).sum()

    net = nn.GradAccumulationCell(Dot(), 2)
    run = sp.simulate(lambda x: net(x, pack(x)), X, devices=1)
    np.testing.assert_allclose(run.output.full(), (X**3).sum(), rtol=1e-5)
