"""What a gradient counts, and when it reuses a call. The reference shares both, so NumPy judges."""

import numpy as np
import pytest

import simparallel as sp
from simparallel import Parameter, Tensor, nn, ops
from tests.networks import normal

X, W = normal(4, 8), normal(4, 8) + 1


class Weighted(nn.Cell):
    def construct(self, a, b):
        return a * 2 + b * 3


class Normed(nn.Cell):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)
        self.drop = nn.Dropout(0.5)

    def construct(self, a, b):
        return self.drop(b) + 0 * self.norm(a.astype(np.float32))


def moving_mean(run):
    return next(array.full() for name, array in run.params.items() if name.endswith("mean"))


def test_a_parameter_that_is_passed_as_an_input_gets_its_gradient():
    w = Parameter(W, "w")
    run = sp.simulate(lambda a, b: a * b, X, w, devices=2, optimizer=nn.SGD([w], 0.5))
    np.testing.assert_allclose(run.grads["w"], X)
    np.testing.assert_allclose(run.params["w"], W - 0.5 * X)


def test_a_parameter_that_is_passed_as_an_input_can_be_written():
    total = Parameter(W, "total", requires_grad=False)
    run = sp.simulate(lambda a, b: ops.AssignAdd()(b, a), X, total, devices=2)
    np.testing.assert_allclose(run.params["total"], W + X)


def test_a_weight_counts_all_its_uses_and_an_argument_only_its_own():
    w = Parameter(W, "w")
    gradient = ops.GradOperation(get_all=True, get_by_list=True)(lambda b: b * 2 + w * 3, [w])
    (of_argument,), (of_weight,) = sp.simulate(lambda: gradient(w)).output
    assert (of_argument.full() == 2).all()
    assert (of_weight.full() == 5).all()


def test_a_closure_over_the_argument_is_a_constant():
    run = sp.simulate(lambda a: ops.GradOperation()(lambda b: b * a)(a), X, devices=2)
    np.testing.assert_allclose(run.output, X)


def test_one_tensor_passed_twice_has_a_gradient_for_each_place():
    both = nn.ForwardValueAndGrad(Weighted(), get_all=True)
    first, second = sp.simulate(lambda a: both(a, a)[1], X, devices=2).output
    assert (first.full() == 2).all()
    assert (second.full() == 3).all()


def test_a_call_that_is_traced_again_has_the_same_mask_and_updates_once():
    both = nn.ForwardValueAndGrad(Normed(), get_all=True)
    run = sp.simulate(lambda a: both(a, a), X, devices=2)
    output, (_, mask) = run.output
    np.testing.assert_allclose(output, mask.full() * X)
    np.testing.assert_allclose(moving_mean(run), 0.1 * X.mean(0), atol=1e-6)


class CountsSteps(nn.TrainOneStepCell):
    def __init__(self, network, optimizer):
        super().__init__(network, optimizer)
        self.count = Parameter(Tensor(0), "count", requires_grad=False)

    def construct(self, *inputs):
        loss = self.network(*inputs)
        ops.AssignAdd()(self.count, 1)
        self.optimizer(self.grad(self.network, self.weights)(*inputs, 1.0))
        return loss


@pytest.mark.parametrize(
    "make",
    [
        CountsSteps,
        lambda net, optimizer: nn.TrainOneStepCell(net.construct, optimizer),
        lambda net, sgd: nn.TrainOneStepWithLossScaleCell(net.construct, sgd, Tensor(2.0)),
    ],
    ids=["a write in between", "a function", "a function with a loss scale"],
)
def test_a_training_step_runs_its_network_once(make):
    net = Normed()
    run = sp.simulate(make(net, nn.SGD(net.trainable_params())), X, X, devices=2)
    np.testing.assert_allclose(moving_mean(run), 0.1 * X.mean(0), atol=1e-6)


def test_a_gradient_sees_a_write_to_what_the_network_reads():
    class Scaled(nn.Cell):
        def __init__(self):
            super().__init__()
            self.w = Parameter(W)

        def construct(self, a):
            return a * self.w

    net = Scaled()

    def step(a):
        before = net(a)
        ops.AssignAdd()(net.w, 1.0)
        return before, ops.GradOperation()(net)(a)

    before, gradient = sp.simulate(step, X).output
    np.testing.assert_allclose(before, X * W)
    np.testing.assert_allclose(gradient, W + 1)
