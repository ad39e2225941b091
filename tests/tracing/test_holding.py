"""Parameters and cells in containers are listed, trained, saved and loaded."""

import dataclasses
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

import simparallel as sp
from simparallel import Parameter, Tensor, nn
from tests.networks import normal

X = normal(4, 4).astype(np.float32)


@dataclasses.dataclass
class Pair:
    first: object
    second: object


CONTAINERS = {
    "list": (lambda a, b: [a, None, b], lambda c: (c[0], c[2])),
    "dict": (lambda a, b: {1: a, "1": b}, dict.values),
    "nested": (
        lambda a, b: {"x": ([a], {"y": deque([b])})},
        lambda c: (*c["x"][0], *c["x"][1]["y"]),
    ),
    "namespace": (lambda a, b: SimpleNamespace(a=a, b=b), lambda c: (c.a, c.b)),
    "dataclass": (Pair, lambda c: (c.first, c.second)),
}


class Holder(nn.Cell):
    def __init__(self, kind):
        super().__init__()
        pack, self.unpack = CONTAINERS[kind]
        layers = [nn.SequentialCell(nn.Dense(4, 4), nn.Dropout(0.8)) for _ in range(2)]
        self.layers = pack(*layers)
        self.gains = pack(*[Parameter(sp.initializer("normal", (4,))) for _ in range(2)])

    def construct(self, x):
        for layer, gain in zip(self.unpack(self.layers), self.unpack(self.gains)):
            x = layer(x) + gain
        return x


@pytest.mark.parametrize("kind", CONTAINERS)
def test_all_of_them_train_and_resume(kind, tmp_path):
    def training():
        net = nn.SequentialCell(Holder(kind), Holder(kind))
        return net, nn.TrainOneStepCell(net, nn.Momentum(net.trainable_params(), 0.1, 0.9))

    (net, step), (_, resumed) = training(), training()
    before = {name: p.asnumpy() for name, p in net.parameters_dict().items()}
    step.set_train()(Tensor(X))
    assert len(before) == 12
    assert all((p.asnumpy() != before[p.name]).any() for p in net.get_parameters())
    sp.save(tmp_path / "state", step)
    sp.load(tmp_path / "state", resumed.set_train())
    for _ in range(2):
        np.testing.assert_array_equal(resumed(Tensor(X)), step(Tensor(X)))


def test_a_list_that_is_filled_later_runs_and_gets_the_mode():
    class Stack(nn.Cell):
        def __init__(self):
            super().__init__()
            self.layers = []
            self.layers += [nn.Dense(1, 1, 2.0, 1.0), nn.Dense(1, 1, 3.0, 1.0)]

        def construct(self, x):
            return self.layers[1](self.layers[0](x))

    assert Stack()(Tensor([[1.0]])).asnumpy().item() == 10
    assert Stack().set_train().layers[1].training


def test_only_names_that_clash_give_way_to_paths():
    inner, outer = nn.Cell(), nn.Cell()
    inner.items = {"a": Parameter(X, "own"), "b": Parameter(X, "w"), "c": Parameter(X, "w")}
    outer.both = [inner, {Parameter(X, "z"), Parameter(X, "y")}, outer]
    outer.inner = inner
    assert sorted(outer.parameters_dict()) == ["items['b']", "items['c']", "own", "y", "z"]


def test_a_set_whose_members_cannot_be_told_apart_is_refused():
    with pytest.raises(sp.Unsupported, match="Use a list or a dict"):
        nn.Cell().layers = {nn.Dense(2, 2), nn.Dense(2, 2)}


def test_a_dict_of_parameters_never_drops_one():
    net = nn.Cell()
    net.a, net.b = Parameter(X, "w"), Parameter(X, "w")
    with pytest.raises(ValueError, match="Two parameters are named 'w'"):
        net.parameters_dict()
