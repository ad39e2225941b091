"""Every graph that Model's loop runs is checked, and none twice."""

import numpy as np
import pytest

import simparallel as sp
from simparallel import context, nn, ops
from simparallel.testing.watch import Watch
from tests.networks import normal


class Batches:
    def __init__(self, *arrays):
        self.items = [(sp.Tensor(x, np.float32),) for x in arrays]

    def create_tuple_iterator(self, num_epochs, do_copy):
        return self.items

    def get_dataset_size(self):
        return len(self.items)


class Net(nn.Cell):
    def __init__(self, branches=False):
        super().__init__()
        self.dense, self.branches = nn.Dense(8, 8), branches

    def construct(self, x):
        y = self.dense(x)
        if self.branches and x.sum() < 0:
            y = ops.Tanh()(y)
        return (y * y).mean()


def train(net, batches, callbacks=None):
    context.set_auto_parallel_context(
        parallel_mode="semi_auto_parallel", device_num=4, full_batch=True
    )
    optimizer = nn.Momentum(net.trainable_params(), 0.1, 0.9)
    sp.Model(net, optimizer=optimizer).train(2, Batches(*batches), callbacks)


def verdicts(*arguments):
    with Watch() as watch:
        train(*arguments)
    return [record["verdict"] for record in watch.records]


@pytest.mark.parametrize("callbacks", [None, sp.callback.Callback()])
@pytest.mark.parametrize(("rows", "jobs"), [((8, 8, 8), 1), ((8, 8, 4), 2), ((8, 4, 8, 12), 3)])
def test_each_shape_of_batch_is_checked_once(rows, jobs, callbacks):
    assert verdicts(Net(), [normal(n, 8) for n in rows], callbacks) == ["checked"] * jobs


def test_a_branch_that_only_a_later_batch_takes_is_checked():
    x = abs(normal(8, 8))
    assert verdicts(Net(branches=True), [x, x, -x]) == ["checked"] * 2


def test_a_strategy_that_a_callback_sets_is_checked():
    class Resharding(sp.callback.Callback):
        def epoch_end(self, run_context):
            net.dense.matmul.shard(((1, 4), (1, 4)))

    net = Net()
    assert verdicts(net, [normal(8, 8)], Resharding()) == ["checked"] * 2


def test_watching_changes_no_weight():
    def weights(run):
        sp.set_seed(0)
        net, x = Net(branches=True), abs(normal(8, 8))
        run(net, [x, -x, x[:4]])
        return net.dense.weight.asnumpy()

    np.testing.assert_array_equal(weights(verdicts), weights(train))
