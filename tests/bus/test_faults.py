import numpy as np
import pytest

import simparallel as sp
from simparallel import nn, ops
from simparallel.bus.faults import FAULTS
from tests.networks import Convolution, megatron, normal

X, W = normal(4, 8), normal(8, 6, seed=1)
TERMS = [X[:, k : k + 2] @ W[k : k + 2] for k in range(0, 8, 2)]


def product(x, w):
    return ops.MatMul().shard(((1, 4), (4, 1)))(x, w)


@pytest.mark.parametrize(
    ("fault", "expected", "words"),
    [
        ("drop", X @ W - TERMS[2], "lacks the term of rank 2"),
        ("duplicate", X @ W + TERMS[2], "the term of rank 2 is counted twice"),
        ("reorder", X @ W - TERMS[2] + TERMS[2][[2, 3, 0, 1]], "reduced for 'MatMul'"),
        ("wrong_group", TERMS[2], "partial sum that was never reduced"),
        ("wrong_reduction", np.max(TERMS, 0), "maximum of the 4 ranks' terms"),
        ("corrupt", X @ W * np.where(np.arange(24) == 12, -2, 1).reshape(4, 6), "one element"),
    ],
)
def test_a_fault_does_what_it_says_and_is_diagnosed(fault, expected, words):
    with sp.inject_fault(fault, collective="all_reduce", rank=2) as injection:
        run = sp.simulate(product, X, W, devices=4)
    np.testing.assert_allclose(run.output.shard(2), expected, atol=1e-12)
    assert (injection.event.kind, injection.rank) == ("all_reduce", 2)
    assert 2 in injection.changed
    with (
        pytest.raises(sp.Mismatch, match=words),
        sp.inject_fault(fault, collective="all_reduce", rank=2),
    ):
        sp.check(product, X, W, devices=4)


def test_a_lost_halo_is_wrong_at_the_borders():
    net = Convolution(((1, 1, 1, 2), (1, 1, 1, 1)))
    fault = sp.inject_fault("drop", collective="neighbor_exchange")
    with pytest.raises(sp.Mismatch, match="only at shard borders") as caught, fault:
        sp.check(net, normal(2, 8, 4, 16), devices=2)
    assert (caught.value.operator, caught.value.ranks, caught.value.index[3]) == ("conv", (1,), 7)


@pytest.mark.parametrize("fault", FAULTS)
def test_operator_phase_and_nth_choose_the_collective(fault):
    net = megatron()
    options = {"optimizer": nn.Momentum(net.trainable_params(), 0.01, 0.9), "steps": 3}
    where = {"operator": "fc2", "phase": "forward", "collective": "all_reduce", "nth": 1}
    with pytest.raises(sp.Mismatch) as caught, sp.inject_fault(fault, **where):
        sp.check(net, normal(8, 16), devices=8, **options)
    assert (caught.value.operator, caught.value.phase, caught.value.step) == ("fc2", "forward", 2)


def test_a_fault_strikes_once_and_only_inside_its_block():
    simulation = sp.Simulation(product, X, W, devices=4)
    with sp.inject_fault("drop", collective="all_reduce"):
        first, second = simulation.step(), simulation.step()
    with sp.inject_fault("drop", collective="all_to_all", phase="update") as idle:
        third = simulation.step()
    right = [np.allclose(run.output.full(), X @ W) for run in (first, second, third)]
    assert (right, idle.event, idle.met) == ([False, True, True], None, 0)


@pytest.mark.parametrize(
    ("fault", "where", "words"),
    [
        ("lose", {}, "fault must be one of drop"),
        ("drop", {"collective": "allreduce"}, "collective must be one of"),
        ("drop", {"phase": "later"}, "phase must be one of"),
        ("drop", {"nth": -1}, "at least 0"),
    ],
)
def test_a_bad_argument_is_named(fault, where, words):
    with pytest.raises(ValueError, match=words), sp.inject_fault(fault, **where):
        pass


def test_faults_do_not_nest():
    with sp.inject_fault("drop"), pytest.raises(sp.Unsupported), sp.inject_fault("corrupt"):
        pass


def test_a_fault_that_can_never_strike_is_refused():
    with pytest.raises(ValueError, match="no rank 4 among 4"), sp.inject_fault("drop", rank=4):
        sp.check(product, X, W, devices=4)
    with pytest.raises(TypeError, match="a path"), sp.inject_fault("drop", operator=ops.MatMul):
        pass
