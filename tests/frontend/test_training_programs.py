"""Programs written the way MindSpore's users write them."""

import numpy as np
import pytest

import simparallel as sp
from simparallel import Model, Parameter, Tensor, context, nn, ops
from simparallel.compat.executor import _cell_graph_executor
from simparallel.testing.watch import Watch
from tests.networks import Mlp, megatron, normal


class Batches:
    def __init__(self, *items, count=2):
        self.items, self.count = tuple(map(Tensor, items)), count

    def get_dataset_size(self):
        return self.count

    def create_tuple_iterator(self, num_epochs, do_copy):
        return [self.items] * self.count


def parallel(mode="semi_auto_parallel"):
    context.set_auto_parallel_context(parallel_mode=mode, device_num=8)


def test_model_train_takes_one_ranks_batch_and_updates_the_parameters():
    x, labels = normal(2, 16), np.array([1, 5], np.int32)
    net, loss = megatron(), nn.SoftmaxCrossEntropyWithLogits(True, "mean")
    optimizer = nn.Momentum(net.trainable_params(), 0.1, 0.9)
    whole = np.tile(x, (8, 1)), np.tile(labels, 8)
    twin = Mlp()
    expected = sp.simulate(
        nn.WithLossCell(twin, loss),
        *whole,
        optimizer=nn.Momentum(twin.trainable_params(), 0.1, 0.9),
        steps=6,
    )
    parallel()
    Model(net, loss, optimizer).train(3, Batches(x, labels), dataset_sink_mode=False)
    np.testing.assert_allclose(net.w2.asnumpy(), expected.params["w2"].full(), atol=1e-12)
    assert not np.allclose(net.w2.asnumpy(), Mlp().w2.asnumpy())


@pytest.mark.parametrize(
    ("dataset", "error", "message"),
    [
        (Batches(normal(2, 16), normal(2, 8), count=0), ValueError, "empty"),
        (Batches(normal(2, 16)), ValueError, r"\(data, label\)"),
        (3, TypeError, "dataset"),
    ],
)
def test_a_bad_dataset_is_named(dataset, error, message):
    net = Mlp()
    model = Model(net, nn.MSELoss(), nn.Momentum(net.trainable_params(), 0.1, 0.9))
    with pytest.raises(error, match=message):
        model.train(1, dataset)


def test_batch_norm_shares_its_statistics_and_updates_them_once_a_step():
    x, norm = normal(8, 4, 2, 2, dtype=np.float32) + 3, nn.BatchNorm2d(4)
    step = nn.TrainOneStepCell(norm, nn.Momentum(norm.trainable_params(), 0.1, 0.9))
    run = sp.simulate(step, x, devices=8)
    mean, variance = x.mean((0, 2, 3), keepdims=True), x.var((0, 2, 3), keepdims=True)
    np.testing.assert_allclose(run.output.full(), (x - mean) / np.sqrt(variance + 1e-5), atol=1e-5)
    np.testing.assert_allclose(run.params[norm.moving_mean.name].shard(7), mean.ravel() / 10, 1e-5)
    moved = run.params[norm.moving_variance.name].shard(0)
    np.testing.assert_allclose(moved, 0.9 + variance.ravel() / 10, 1e-5)


class Flattening(nn.Cell):
    def __init__(self, before, after):
        super().__init__()
        self.relu = ops.ReLU().set_strategy(before)
        self.product = ops.MatMul().set_strategy(after)
        self.weight = Parameter(np.ones((64, 8), np.float32))

    def construct(self, x):
        return ops.VirtualLoss()(self.product(ops.Reshape()(self.relu(x), (16, 64)), self.weight))


class InputGradients(nn.Cell):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def construct(self, *inputs):
        return ops.GradOperation(get_all=True)(self.net)(*inputs)


class MixedPrecision(nn.Cell):
    def __init__(self):
        super().__init__()
        self.norm1, self.prelu = nn.BatchNorm2d(8), nn.PReLU(8)
        self.dense = nn.Dense(64, 8).add_flags_recursive(fp16=True)
        self.norm2 = nn.BatchNorm1d(8)

    def construct(self, x):
        flat = nn.Flatten()(self.prelu(self.norm1(x)))
        return ops.VirtualLoss()(self.norm2(self.dense(flat)) + 1)


@pytest.mark.parametrize("mode", ["semi_auto_parallel", "auto_parallel"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: Flattening(((8, 1, 1, 1),), ((1, 8), (8, 1))),
        lambda: Flattening(((1, 2, 2, 2),), ((2, 1), (1, 4))),
        lambda: Flattening(None, ((2, 2), (2, 2))),
        MixedPrecision,
    ],
)
def test_compiling_global_tensors_is_checked_under_a_watch(mode, make):
    parallel(mode)
    net = InputGradients(make()).set_auto_parallel().set_train()
    with Watch() as watch:
        _cell_graph_executor.compile(net, Tensor(np.ones((16, 8, 4, 2), np.float32)))
    (record,) = watch.records
    assert (record["verdict"], record["devices"]) == ("checked", 8)
    assert record["worst_error"] < 1e-9


def test_virtual_loss_is_the_mean_of_squares():
    x = normal(8, 4)
    np.testing.assert_allclose(
        sp.simulate(ops.VirtualLoss(), x, devices=8).output.full(), [np.mean(x * x)]
    )
