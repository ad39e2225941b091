"""Mixed precision: the scale saves small gradients, and an overflow skips the update."""

import numpy as np
import pytest

import simparallel as sp
from simparallel import Parameter, Tensor, amp, nn, ops


class Scale(nn.Cell):
    """`w * x` in float16, split over 4 ranks. The gradient of w is x."""

    def __init__(self):
        super().__init__()
        self.w = Parameter(Tensor(np.ones(8, np.float32)))
        self.mul = ops.Mul().shard(((4,), (4,)))
        self.to_float(sp.float16)

    def construct(self, x):
        return self.mul(self.w, x)


def stepper(scale_sense, x):
    net = Scale()
    optimizer = nn.SGD(net.trainable_params(), 0.125, 0.5)
    step = nn.TrainOneStepWithLossScaleCell(net, optimizer, scale_sense)
    return sp.Simulation(step, x, devices=4)


def test_an_overflow_on_one_rank_skips_the_update_on_all():
    x = np.array([1, 1, 1, 1, 1, 1, 1, 4], np.float32)
    simulation = stepper(nn.DynamicLossScaleUpdateCell(2**15, 2, 2), x)
    seen = []
    for _ in range(6):
        run = simulation.step()
        _, overflow, scale = run.output
        assert len({bool(overflow.shard(rank)) for rank in range(4)}) == 1
        state = [run.params[name].full().flat[0] for name in ("w", "accum.w", "global_step")]
        seen.append((bool(overflow.full()), float(scale.full()), *state))
    # 4 * 2**14 is just past float16's largest number.
    assert seen == [
        (True, 2**15, 1, 0, 0),
        (True, 2**14, 1, 0, 0),
        (False, 2**13, 0.875, 1, 1),
        (False, 2**13, 0.6875, 1.5, 2),
        (True, 2**14, 0.6875, 1.5, 2),
        (False, 2**13, 0.46875, 1.75, 3),
    ]


def test_the_scale_saves_a_gradient_that_would_underflow():
    class Tiny(Scale):
        def construct(self, x):
            return self.mul(self.w, x) * 2.0**-13

    found = []
    for scale in (1.0, 1024.0):
        net = Tiny()
        optimizer = nn.Momentum(net.trainable_params(), 0.1, 0.9)
        step = nn.TrainOneStepWithLossScaleCell(net, optimizer, Tensor(scale))
        run = sp.simulate(step, np.full(8, 2.0**-13, np.float32), devices=4)
        found.append(run.params["moments.w"].full()[0])
    assert found == [0, 2.0**-26]


def classifier():
    return nn.SequentialCell(nn.Dense(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dense(8, 4))


BATCH = np.random.default_rng(0).normal(size=(8, 8)).astype("f4"), np.arange(8, dtype="i4") % 4


@pytest.mark.parametrize(
    ("level", "product", "gamma", "outputs"),
    [("O0", "f4", "f4", 1), ("O2", "f2", "f4", 3), ("O3", "f2", "f2", 1)],
)
def test_each_amp_level_casts_what_it_says(level, product, gamma, outputs):
    net, loss = classifier(), nn.SoftmaxCrossEntropyWithLogits(True, "mean")
    step = amp.build_train_network(net, nn.Adam(net.trainable_params()), loss, level)
    graph = sp.plan(step, *BATCH, devices=4).partition.graph
    operands = {node.kind: node.inputs for node in graph.nodes if node.phase == "forward"}
    assert operands["MatMul"][1].dtype == product
    assert operands["BatchNorm"][1].dtype == gamma
    assert operands["SparseSoftmaxCrossEntropyWithLogits"][0].dtype == "f4"
    assert sum(result.role == "output" for result in graph.results) == outputs
    assert sp.check(step, *BATCH, devices=4, steps=2)


def test_a_fixed_scale_that_the_optimizer_undoes_changes_nothing():
    found = []
    for scale in (1, 64):
        sp.set_seed(0)
        net = nn.Dense(8, 4)
        step = amp.build_train_network(
            net,
            nn.SGD(net.trainable_params(), loss_scale=scale),
            nn.SoftmaxCrossEntropyWithLogits(True, "mean"),
            loss_scale_manager=amp.FixedLossScaleManager(scale, drop_overflow_update=False),
        )
        run = sp.simulate(step, *BATCH, devices=4)
        found.append((run.grads["weight"].full() / scale, run.params["weight"].full()))
    np.testing.assert_array_equal(*found)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"level": "O1"}, ValueError),
        ({"keep_batchnorm": True}, ValueError),
        ({"cast_model_type": sp.float64}, TypeError),
        ({"loss_scale_manager": 128}, TypeError),
        ({"boost_level": "O1"}, sp.Unsupported),
    ],
)
def test_bad_amp_options_are_refused(options, error):
    net = nn.Dense(8, 4)
    with pytest.raises(error):
        amp.build_train_network(net, nn.SGD(net.trainable_params()), **options)
