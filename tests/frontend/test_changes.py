"""What is changed between the steps of a run holds from the next step."""

import numpy as np
import pytest

import simparallel as sp
from simparallel import Parameter, Tensor, nn, ops
from simparallel.engine import Data, Graph, Session

X = np.ones(2)


class Line(nn.Cell):
    """The gradient of w is `gain`."""

    def __init__(self):
        super().__init__()
        self.w, self.gain, self.table = Parameter(np.zeros(2)), 1.0, {"gain": 1.0}

    def construct(self, x):
        return x * self.w * self.gain * self.table["gain"]


class Batches:
    def __init__(self, between=lambda: None, x=X):
        self.between, self.x = between, x

    def get_dataset_size(self):
        return 2

    def create_tuple_iterator(self, **_):
        yield (Tensor(self.x),)
        self.between()
        yield (Tensor(self.x),)


# The first step leaves w = -1 and a velocity of 1. Unchanged, the second would leave -2.5.
CHANGES = {
    "rate": (lambda net, sgd: setattr(sgd, "learning_rate", 2.0), -4),
    "assigned rate": (lambda net, sgd: ops.assign(sgd.learning_rate, 0.0), -1),
    "momentum": (lambda net, sgd: setattr(sgd, "momentum", 0.25), -2.25),
    "loss scale": (lambda net, sgd: setattr(sgd, "loss_scale", 2.0), -2),
    "set_data": (lambda net, sgd: net.w.set_data(np.full(2, 10.0)), 8.5),
    "assigned weight": (lambda net, sgd: ops.assign(net.w, Tensor(X)), -0.5),
    "attribute": (lambda net, sgd: setattr(net, "gain", 3.0), -4.5),
    "entry": (lambda net, sgd: net.table.update(gain=3.0), -4.5),
}
every_change = pytest.mark.parametrize(("change", "expected"), CHANGES.values(), ids=CHANGES)


@every_change
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: nn.ClippedOptimizer(x, 100.0)])
def test_a_simulation_follows(change, expected, wrap):
    net = Line()
    sgd = wrap(nn.SGD([net.w], 1.0, 0.5))
    simulation = sp.Simulation(net, X, devices=2, optimizer=sgd)
    simulation.step()
    change(net, sgd)
    assert simulation.step().params["w"].full().tolist() == [expected] * 2


@every_change
def test_model_train_follows(change, expected):
    net = Line()
    sgd = nn.SGD([net.w], 1.0, 0.5)
    sp.Model(net, optimizer=sgd).train(1, Batches(lambda: change(net, sgd)))
    assert net.w.asnumpy().tolist() == [expected] * 2


def test_a_network_that_stays_as_it_is_keeps_its_plan():
    net = Line()
    simulation = sp.Simulation(net, X, optimizer=nn.SGD([net.w]))
    plan = simulation.step().plan
    net(Tensor(X))
    assert simulation.step().plan is plan


def test_the_last_of_an_edit_and_a_load_wins(tmp_path):
    net, path = Line(), tmp_path / "state"
    simulation = sp.Simulation(net, X)
    net.w.set_data(3 * X)
    sp.save(path, simulation)
    net.w.set_data(5 * X)
    sp.load(path, simulation)
    assert simulation.step().output.full().tolist() == [3, 3]
    net.w.set_data(7 * X)
    assert simulation.step().output.full().tolist() == [7, 7]
    sp.load(path, net)
    assert simulation.step().output.full().tolist() == [3, 3]


def test_training_the_network_beside_a_simulation_leaves_that_alone():
    net = Line()
    step = nn.TrainOneStepCell(net, nn.SGD([net.w], 1.0))
    simulation = sp.Simulation(step, X)
    for _ in range(2):
        step(Tensor(X))
        assert simulation.step().params["w"].full().tolist() == net.w.asnumpy().tolist()


def test_a_replaced_parameter_is_refused():
    net = Line()
    simulation = sp.Simulation(lambda x: net(x) + 1, X)
    net.w = Parameter(X)
    with pytest.raises(sp.Unsupported, match="'w' was replaced"):
        simulation.step()


def test_a_session_follows_a_new_learning_rate():
    net = Line()
    sgd = nn.SGD([net.w], 1.0)
    with Graph() as graph:
        nn.TrainOneStepCell(net, sgd)(Data("x", (2,), np.float64))
    session = Session(2)
    session.add_graph(0, graph)
    session.run_graph(0, [X])
    sgd.learning_rate = 4.0
    assert session.run_graph(0, [X]).params["w"].full().tolist() == [-5, -5]


class Counting(nn.Cell):
    calls = 0

    def construct(self, x):
        self.calls += 1
        return x * self.calls


def test_a_python_counter_counts_steps_and_not_traces():
    net = Counting()
    sp.plan(net, X)
    sp.check(net, X, steps=3)
    simulation = sp.Simulation(net, X, devices=2)
    assert [simulation.step().output.full()[0] for _ in range(3)] == [1, 2, 3]
    assert net(Tensor(X)).asnumpy()[0] == 4


def test_a_check_reaches_the_branch_that_a_counter_takes_later():
    class Late(Counting):
        def construct(self, x):
            x = super().construct(x)
            return ops.Neg().shard(((3,),))(x) if self.calls > 1 else x

    assert sp.check(Late(), X, devices=2)
    with pytest.raises(sp.StrategyError, match="Neg"):
        sp.check(Late(), X, devices=2, steps=2)


class Masked(nn.Cell):
    def __init__(self, seed):
        super().__init__()
        self.seed, self.w = seed, Parameter(np.ones(64))

    def construct(self, x):
        return ops.Dropout(0.5, self.seed)(x)[0] * self.w


def test_a_dropout_made_in_construct_draws_as_one_made_before(tmp_path):
    x, before, net = Tensor(np.ones(64)), ops.Dropout(0.5, 7), Masked(7)
    masks = [before(x)[0].asnumpy().tolist() for _ in range(3)]
    assert masks[0] != masks[1] != masks[2]
    assert [net(x).asnumpy().tolist() for _ in range(2)] == masks[:2]
    sp.save(tmp_path / "state", net)
    sp.load(tmp_path / "state", called := Masked(7))
    sp.load(tmp_path / "state", simulation := sp.Simulation(Masked(7), x))
    assert called(x).asnumpy().tolist() == simulation.step().output.full().tolist() == masks[2]


@pytest.mark.parametrize("seed", [0, 7])
def test_a_callback_changes_no_mask(seed):
    def trained(callbacks):
        sp.set_seed(1)
        net = Masked(seed)
        sp.Model(net, optimizer=nn.SGD([net.w], 0.5)).train(1, Batches(x=np.ones(64)), callbacks)
        return net.w.asnumpy().tolist()

    assert trained(None) == trained(sp.callback.Callback())
    assert set(trained(None)) == {1, 0, -1}  # kept never, once and twice


def test_a_dropout_layer_takes_a_new_probability():
    layer = nn.Dropout(0.5).set_train()
    layer.keep_prob = 0.25
    assert set(layer(Tensor(np.ones(64))).asnumpy()) == {0, 4}
