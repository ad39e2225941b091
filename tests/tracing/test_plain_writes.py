"""A write to a tensor that is no Parameter takes effect, or is refused."""

import numpy as np
import pytest

import simparallel as sp
from simparallel import Parameter, Tensor, nn, ops
from simparallel.engine import Constant, Data, Graph

ONES, ROWS = np.ones(2, np.float32), np.array([[1, 2], [3, 6]], np.float32)
FIRST = Tensor([0], sp.int32)
# Each takes a target of ones, and leaves this in it.
WRITES = {
    "Assign": (lambda t: ops.Assign()(t, Tensor(5 * ONES)), [5, 5]),
    "AssignSub": (lambda t: ops.assign_sub(t, 3), [-2, -2]),
    "ScatterAdd": (lambda t: ops.ScatterAdd()(t, FIRST, Tensor([2.0])), [3, 1]),
    "ScatterNdUpdate": (lambda t: ops.ScatterNdUpdate()(t, Tensor([[1]]), Tensor([7.0])), [1, 7]),
    "velocity": (lambda t: ops.ApplyMomentum()(Parameter(ONES), t, 0.1, ONES, 0.5), [1.5, 1.5]),
    "moving mean": (
        lambda t: ops.BatchNorm(True, momentum=0.5)(ROWS, ONES, ONES, t, Parameter(ONES))[0],
        [1.5, 2.5],
    ),
}
every_write = pytest.mark.parametrize(("write", "expected"), WRITES.values(), ids=WRITES)


class Applying(nn.Cell):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def construct(self, x):
        return self.function(x)


@every_write
def test_an_eager_write_changes_the_tensor(write, expected):
    write(target := Tensor(ONES))
    assert target.asnumpy().tolist() == expected


@every_write
def test_a_called_cell_writes_to_its_input(write, expected):
    Applying(write)(target := Tensor(ONES))
    assert target.asnumpy().tolist() == expected


@every_write
@pytest.mark.parametrize("make", [lambda x: x, lambda x: x * 1, lambda x: Tensor(ONES)])
def test_later_reads_in_the_step_see_the_write(write, expected, make):
    def step(x):
        write(target := make(x))
        return ops.stop_gradient(target)

    simulation = sp.Simulation(step, given := Tensor(ONES))
    assert [simulation.step().output.full().tolist() for _ in range(2)] == [expected] * 2
    assert given.asnumpy().tolist() == [1, 1]


@every_write
@pytest.mark.parametrize("held", [Tensor(ONES), ONES])
def test_a_write_to_a_constant_is_refused(write, expected, held):
    with pytest.raises(TypeError, match="must be a Parameter: a constant"):
        Applying(lambda x: write(held))(Tensor(ONES))


@every_write
def test_a_write_to_a_copy_that_nothing_reads_is_refused(write, expected):
    p = Parameter(ONES, "p")
    with pytest.raises(TypeError, match="must be a Parameter unless the result is used"):
        sp.simulate(lambda x: (write(p * 1), x)[1], ONES)


@every_write
@pytest.mark.parametrize(
    "view",
    [lambda p: p[0], lambda p: p.reshape(-1)[:2], lambda p: ops.Unstack()(p.T)[0]],
    ids=["row", "flat", "column"],
)
def test_a_write_to_part_of_a_parameter_is_refused(write, expected, view):
    p = Parameter(ROWS, "p")
    with pytest.raises(sp.Unsupported, match="slice or a view"):
        write(view(p))
    with pytest.raises(sp.Unsupported, match="slice or a view"):
        sp.simulate(lambda x: write(view(p)), ONES)
    with pytest.raises(sp.Unsupported, match="slice or a view"), Graph():
        write(view(p))


def test_an_inputs_gradient_is_that_of_its_value_before_the_write():
    def step(x):
        square = x * x
        ops.Assign()(x, square + 1)
        return square + x

    run = sp.simulate(step, 3 * ONES, input_grads=True)
    assert run.output.full().tolist() == [19, 19]
    assert run.input_grads[0].full().tolist() == [6, 6]


@pytest.mark.parametrize("make", [lambda: Constant(ONES), lambda: Data("mean", (2,))])
def test_a_graph_refuses_statistics_that_it_cannot_write_back(make):
    def build(norm):
        with Graph() as graph:
            graph.set_outputs(norm(Data("x", (4, 2)), ONES, ONES, make(), Parameter(ONES))[0])

    build(ops.BatchNorm(is_training=False))
    with pytest.raises(TypeError, match="input 3, which must be a Variable"):
        build(ops.BatchNorm(is_training=True))


def test_an_augmented_assignment_that_writes_nothing_is_refused():
    def descend(x):
        for p in [Parameter(ONES, "p")]:
            p -= x
        return x

    with pytest.raises(TypeError, match="does not write to 'p'"):
        sp.simulate(descend, ONES)
    w = sp.engine.Variable("w", (2,))
    with pytest.raises(TypeError, match="not write to 'w'"), Graph():
        w -= 1
