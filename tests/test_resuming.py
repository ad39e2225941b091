"""A run that is saved and loaded goes on as if it had not stopped, whatever holds its state."""

import numpy as np
import pytest

import simparallel as sp
from simparallel import Parameter, Tensor, nn, ops
from tests.networks import Mlp, normal

X = normal(8, 16)


def cells():
    net = nn.SequentialCell(Mlp(), nn.Dropout(0.5))  # which draws another seed each time
    return net, nn.Momentum(net.trainable_params(), 0.01, 0.9)


def with_optimizer():
    net, optimizer = cells()
    simulation = sp.Simulation(net, X, devices=2, optimizer=optimizer)
    return [simulation], lambda: simulation.step().output.full()


def wrapped():
    net, optimizer = cells()
    step = nn.TrainOneStepCell(nn.GradAccumulationCell(net, 1), optimizer)
    simulation = sp.Simulation(step, X, devices=4)
    return [simulation], lambda: simulation.step().output.full()


def called():
    net, optimizer = cells()
    step = nn.TrainOneStepCell(net, optimizer).set_train()
    return [net, optimizer], lambda: step(Tensor(X)).asnumpy()


@pytest.mark.parametrize("before", [with_optimizer, wrapped, called])
@pytest.mark.parametrize("after", [with_optimizer, wrapped, called])
def test_dropout_and_momentum_resume(tmp_path, before, after):
    (saved, step), (loaded, resumed) = before(), after()
    step()
    sp.save(tmp_path / "state", *saved)
    sp.load(tmp_path / "state", *loaded)
    for _ in range(2):
        np.testing.assert_allclose(resumed(), step(), atol=1e-9)


def test_the_draws_of_a_branch_that_is_not_taken_resume(tmp_path):
    class Alternating(nn.Cell):
        def __init__(self):
            super().__init__()
            self.count, self.drop = Parameter(Tensor(0), requires_grad=False), nn.Dropout(0.5)

        def construct(self, x):
            return x * 2 if ops.AssignAdd()(self.count, 1) % 2 == 1 else self.drop(x)

    first, second = sp.Simulation(Alternating(), X), sp.Simulation(Alternating(), X, devices=2)
    for _ in range(3):
        first.step()
    sp.save(tmp_path / "state", first)
    sp.load(tmp_path / "state", second)
    assert (second.step().output.full() == first.step().output.full()).all()


def test_a_pipeline_with_a_sharded_optimizer_resumes_on_one_rank(tmp_path):
    def simulation(**options):
        stages = nn.SequentialCell(Mlp(), nn.Dropout(0.5))
        stages[0].pipeline_stage, stages[1].pipeline_stage = 0, 1
        lamb = nn.Lamb(stages.trainable_params(), nn.WarmUpLR(0.1, 3), weight_decay=0.1)
        return sp.Simulation(nn.PipelineCell(stages, 2), X, optimizer=lamb, **options)

    sharded = {"enable_parallel_optimizer": True, "parallel_optimizer_threshold": 0}
    first, second = simulation(devices=4, pipeline_stages=2, **sharded), simulation()
    first.step(), first.step()
    sp.save(tmp_path / "state", first)
    sp.load(tmp_path / "state", second)
    expected = first.step().params
    for name, array in second.step().params.items():
        np.testing.assert_allclose(array, expected[name], atol=1e-9)
