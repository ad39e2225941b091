"""What a Watch does with the jobs that it is shown."""

import numpy as np
import pytest

import simparallel as sp
from simparallel import Tensor, context, nn, ops
from simparallel.operators import REGISTRY
from simparallel.testing.watch import Watch

X = Tensor(np.random.default_rng(0).standard_normal((8, 8)))


def cell(function):
    context.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=4)
    return type("Net", (nn.Cell,), {"construct": lambda _, x: function(x)})().set_auto_parallel()


def test_a_loss_is_compared_even_if_only_its_gradient_is_returned(monkeypatch):
    net = cell(ops.GradOperation()(lambda x: ops.VirtualLoss()(ops.Floor()(x))))
    with Watch() as watch:
        net.compile(X)
    assert watch.summary()["verdict"] == "checked"
    monkeypatch.setattr(REGISTRY["Floor"], "kernel", lambda op, x, out: out.fill(1))
    with Watch(), pytest.raises(sp.Mismatch, match="Floor"):
        net.compile(X)


@pytest.mark.parametrize("plan", ["all", "oversized"])
def test_a_job_that_is_only_planned_returns_shapes_without_data(plan):
    with Watch(plan=plan) as watch:
        output = cell(ops.Neg())(Tensor(shape=(1 << 22, 1 << 22)))
    assert (watch.summary()["verdict"], output.shape) == ("planned", (1 << 24, 1 << 22))
    with pytest.raises(ValueError, match="no data"):
        output.asnumpy()


def test_by_default_an_oversized_job_is_not_passed_over():
    with Watch(), pytest.raises(sp.TooLarge):
        cell(ops.Neg())(Tensor(shape=(1 << 22, 1 << 22)))


def test_a_job_that_compiles_but_cannot_run_is_planned():
    net = cell(ops.AllReduce())
    context.set_auto_parallel_context(parallel_mode="stand_alone", device_num=1)
    with Watch() as watch:
        net.compile(X)
    assert watch.summary()["verdict"] == "planned"
    assert "sp.spmd" in watch.summary()["message"]


def test_an_error_that_the_caller_swallows_is_kept():
    with Watch() as watch, pytest.raises(ValueError):
        cell(lambda x: x.reshape(5, 5)).compile(X)
    assert watch.summary()["errors"][0].startswith("ValueError: Reshape")


def test_the_branch_that_the_jobs_own_data_takes_is_checked(monkeypatch):
    net = cell(lambda x: ops.Floor()(x) + x if x.min() > 100 else x * 2)
    monkeypatch.setattr(REGISTRY["Floor"], "kernel", lambda op, x, out: out.fill(1))
    with Watch(), pytest.raises(sp.Mismatch, match="Floor"):
        net(X + 200)


def test_the_last_step_of_a_list_of_learning_rates_is_checked():
    net = nn.Dense(2, 2)
    step = nn.TrainOneStepCell(net, nn.SGD(net.trainable_params(), [0.1]))
    with Watch() as watch:
        step.compile(Tensor([[1.0, 2.0]]))
    assert (watch.summary()["verdict"], watch.summary()["steps"]) == ("checked", 1)


def test_a_check_too_coarse_to_show_a_missing_term_is_not_checked(monkeypatch):
    # In float64 that takes a sum of some 50 million terms.
    monkeypatch.setattr("simparallel.checking.local.could_hide_a_term", lambda *_: True)
    with Watch() as watch:
        cell(ops.ReduceSum()).compile(X)
    assert watch.summary()["verdict"] == "none"
    assert "rounding could hide" in watch.summary()["message"]
