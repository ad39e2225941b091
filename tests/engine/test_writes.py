"""A write reaches its variable, unrounded, or is refused."""

import numpy as np
import pytest

import simparallel as sp
from simparallel import ops
from simparallel.engine import Assign, Constant, Graph, Session, Variable

W, V = Variable("w", (2,), np.float64), Variable("v", (2,), np.float64)
ONES = Constant(np.ones(2))


def after(body):
    """The first elements of w and v, which start as 1."""
    with Graph() as graph:
        Assign(W, ONES)
        Assign(V, ONES)
        body()
    session = Session(2)
    session.add_graph(0, graph)
    session.run_graph(0)
    return tuple(session.variables[name].full()[0] for name in "wv")


def momentum(weight, velocity):
    return ops.ApplyMomentum()(weight, velocity, 0.5, ONES, 0.5)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda: momentum(Assign(W, W * 2), V), (1.25, 1.5)),
        (lambda: momentum(W, Assign(V, V * 4)), (-0.5, 3)),
        (lambda: momentum(momentum(W, V), V), (-0.625, 1.75)),
        (lambda: ops.AssignAdd()(Assign(W, W + 1), ONES), (3, 1)),
        (lambda: ops.AssignSub()(ops.AssignSub()(W, ONES), ONES), (-1, 1)),
        (lambda: ops.ScatterAdd()(Assign(W, W + 1), Constant([0, 0]), ONES), (4, 1)),
        (lambda: ops.AssignAdd()((Assign(W, W * 2), Assign(W, W * 10))[0], ONES), (21, 1)),
        (lambda: Assign(V, ops.AssignAdd()(W * 2, ONES)), (1, 3)),
        (lambda: Assign(W, momentum(W.astype(W.dtype), V)), (0.25, 1.5)),
    ],
)
def test_the_result_of_a_write_stands_for_its_variable(body, expected):
    assert after(body) == expected


def test_a_network_writes_through_the_result_of_a_write():
    p = sp.Parameter(np.ones(2), "p")
    run = sp.simulate(lambda x: ops.AssignAdd()(ops.Assign()(p, p + 1), x), ONES, devices=1)
    assert run.params["p"].full().tolist() == [3, 3]


def test_a_call_outside_any_network_writes_through_too():
    p = sp.Parameter(np.ones(2), "p")
    ops.AssignAdd()(ops.Assign()(p, ONES * 2), ONES)
    assert p.asnumpy().tolist() == [3, 3]


@pytest.mark.parametrize(
    ("body", "operand"),
    [
        (lambda: momentum(W, V * 1), 1),
        (lambda: momentum(W.astype(W.dtype), V), 0),
        (lambda: ops.AssignSub()(W * 1, ONES), 0),
        (lambda: ops.Assign()(ONES, W), 0),
        (lambda: ops.ScatterAdd()(W * 1, Constant([0, 0]), ONES), 0),
    ],
)
def test_a_write_that_would_be_lost_is_refused(body, operand):
    with pytest.raises(TypeError, match=f"input {operand}, which must be a Variable"):
        after(body)


def test_one_variable_is_not_both_weight_and_velocity():
    with pytest.raises(ValueError, match="would write 'w' twice"):
        after(lambda: momentum(W, W))


@pytest.mark.parametrize("number", [float, np.float64])
def test_numbers_beside_float64_tensors_are_not_rounded_to_float32(number):
    found = after(lambda: ops.ApplyMomentum()(W, V, number(0.1), ONES, number(0.9)))
    assert found == pytest.approx((0.81, 1.9), rel=1e-15, abs=0)


@pytest.mark.parametrize("value", [2.7, np.float32(2.7), float("nan")])
def test_a_fraction_is_not_truncated_into_integers(value):
    with Graph():
        Assign(count := Variable("count", (), np.int32), 2.0)
        with pytest.raises(TypeError, match="would truncate"):
            Assign(count, value)
