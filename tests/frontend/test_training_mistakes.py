"""A change to an optimizer takes effect or is refused, and a mistake is named."""

import numpy as np
import pytest

import simparallel as sp
from simparallel import Parameter, Tensor, nn, ops


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: nn.ClippedOptimizer(x, 100.0)])
@pytest.mark.parametrize("rate", [0.5, Tensor(0.5)])
def test_a_new_learning_rate_takes_effect(wrap, rate):
    w = Parameter(np.zeros(2), "w")
    optimizer = wrap(nn.SGD([w], 0.1))
    optimizer.learning_rate = rate
    run = sp.simulate(lambda x: x * w, np.ones(2), optimizer=optimizer)
    assert run.params["w"].full().tolist() == [-0.5, -0.5]


@pytest.mark.parametrize(
    ("rate", "name", "value"),
    [
        (0.1, "learning_rate", nn.WarmUpLR(0.1, 2)),
        (0.1, "learning_rate", Parameter(Tensor(0.5))),
        ([0.1], "learning_rate", 0.5),
        (0.1, "weight_decay", 0.5),
    ],
)
def test_a_replacement_that_would_be_ignored_is_refused(rate, name, value):
    with pytest.raises(sp.Unsupported, match=name):
        setattr(nn.SGD([Parameter(np.zeros(2))], rate), name, value)


@pytest.mark.parametrize("kind", [nn.LazyAdam, nn.FTRL])
def test_a_lazy_optimizer_keeps_the_rows_of_all_accumulated_steps(kind):
    table = Parameter(np.ones((4, 8)), "table")
    optimizer = nn.AccumulatingOptimizer(kind([table], learning_rate=0.1), 2)
    first, second = np.array([[0], [1]], np.int32)
    lookup = ops.SparseGatherV2()
    simulation = sp.Simulation(lambda rows: lookup(table, rows, 0), first, optimizer=optimizer)
    simulation.step()
    rows = simulation.step(second).params["table"].full()[:, 0]
    assert rows[0] == rows[1] != rows[2] == rows[3] == 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (nn.Adam, r"Adam takes a list of Parameters.*not Dense"),
        (lambda net: nn.Adam(net.trainable_params), r"trainable_params\(\), not method"),
        (lambda net: nn.Adam([{"params": net.weight}]), "Group 0 takes a list"),
        (lambda net: nn.TrainOneStepCell(nn.SGD([net.weight]), net), "optimizer.*not Dense"),
        (lambda net: sp.Model(net, nn.SGD([net.weight]), nn.MSELoss()), "optimizer.*not MSELoss"),
        (lambda net: ops.GradOperation(False, True)(net, net.trainable_params), "not method"),
        (lambda net: ops.clip_by_global_norm([net.weight], np.inf), "above 0 and finite"),
    ],
)
def test_a_misplaced_argument_is_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake(nn.Dense(2, 2))
