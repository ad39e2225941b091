"""Tensor's operators, methods and indexing mean what NumPy's do."""

import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import simparallel as sp
from simparallel import Parameter, Tensor

X = np.random.default_rng(0).normal(size=(4, 3, 5))
Y = np.random.default_rng(1).uniform(0.5, 2, size=(3, 5))


def assert_same(ours, theirs):
    assert ours.shape == np.shape(theirs)
    np.testing.assert_allclose(ours.asnumpy(), theirs, rtol=1e-12)


@pytest.mark.parametrize(
    "name",
    ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "eq", "ne", "lt", "le", "gt", "ge"],
    ids=str,
)
def test_a_binary_operator_takes_tensors_arrays_and_numbers_on_either_side(name):
    apply, a = getattr(operator, name), np.abs(X)
    assert_same(apply(Tensor(a), Tensor(Y)), apply(a, Y))
    assert_same(apply(a, Tensor(Y)), apply(a, Y))
    assert_same(apply(1.5, Tensor(Y)), apply(1.5, Y))
    assert_same(apply(Tensor(Y), 2), apply(Y, 2))


@pytest.mark.parametrize("apply", [operator.and_, operator.or_, operator.xor])
def test_bit_operators_are_logical_on_booleans(apply):
    for a, b in ((X > 0, Y > 1), (np.arange(6), np.arange(6)[::-1] + 3)):
        found = apply(Tensor(a), Tensor(b))
        assert found.dtype == a.dtype
        assert_same(found, apply(a, b))


def test_a_tensor_stays_a_key_and_differs_from_other_things():
    weight = Parameter(X, "weight")
    assert {weight: 1}[weight] == 1
    assert (weight == None) is False  # noqa: E711
    assert weight != "weight"
    with pytest.raises(TypeError, match="unsupported operand"):
        weight + "1"


@pytest.mark.parametrize(
    "call",
    [
        lambda x: abs(-x),
        lambda x: ~(x > 0),
        lambda x: x @ x.swapaxes(-1, 1),
        lambda x: x[0].T @ x[1],
        lambda x: x @ x[0, 0],
        lambda x: x[0, :, 0] @ x,
        lambda x: x[0, 0] @ x[1, 1],
        lambda x: x[0].T @ x,
        lambda x: [1, 2, 3, 4, 5] - x * (5, 4, 3, 2, 1),
        lambda x: x.flatten("F"),
        lambda x: x.astype(np.float64, copy=False),
        lambda x: x.sum(1, keepdims=1, initial=0.1),
        lambda x: x.max(1, initial=0.3),
        lambda x: x.min(0, initial=0.7, where=Y > 1),
        lambda x: (x > 0).cumsum(1, np.float64),
        lambda x: x.transpose(1, 2, 0),
        lambda x: x.transpose(),
        lambda x: x.reshape(4, 1, -1).squeeze(1),
        lambda x: x.flatten(),
        lambda x: x.clip(-0.5, None),
        lambda x: x.clip(-0.5, 0.25),
        lambda x: x.sum(1, None, keepdims=True),
        lambda x: (x > 0).sum(),
        lambda x: x.var((0, 2), ddof=1),
        lambda x: x.std(),
        lambda x: x.max(1) - x.min(1),
        lambda x: (x > -1).all(0) | (x > 1).any(0),
        lambda x: x.argmax() + x.argmin(1),
        lambda x: x.cumsum(1),
        lambda x: sum(row * row for row in x),
    ],
)
def test_methods_agree_with_numpy(call):
    assert_same(call(Tensor(X)), call(X))


def test_running_sums_of_narrow_integers_do_not_wrap():
    assert Tensor([100, 100], np.int8).cumsum().asnumpy().tolist() == [100, 200]


def test_clip_keeps_the_dtype_unless_it_is_given_one():
    x = Tensor([0, 2, 5])
    assert x.clip(1.0, Tensor(3.5)).dtype == x.dtype
    assert repr(x.clip(1.0, Tensor(3.5), np.float64).asnumpy().tolist()) == "[1.0, 2.0, 3.0]"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.clip(None, None), "xmin, xmax or both"),
        (lambda x: x.flatten("K"), "not 'K'"),
        (lambda x: x.max(where=X > 0), "needs an `initial`"),
        (lambda x: x @ 2, "0-d"),
    ],
)
def test_a_bad_argument_of_a_method_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(Tensor(X))


def test_masked_fill_keeps_the_dtype():
    found = Tensor(X, np.float32).masked_fill(Tensor(Y > 1), -np.inf)
    assert found.dtype == np.float32
    assert_same(found, np.where(Y > 1, -np.inf, X.astype(np.float32)))


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(arrays.basic_indices(X.shape, allow_newaxis=True), st.data())
def test_indexing_agrees_with_numpy(key, data):
    items = list(key) if isinstance(key, tuple) else [key]
    places = [i for i, item in enumerate(items) if item is not None and item is not ...]
    if places and data.draw(st.booleans()):
        listed = data.draw(st.sampled_from([[2, -1, 0], [[0], [-3]], np.array([1, 1])]))
        items[data.draw(st.sampled_from(places))] = listed
    expected = X[tuple(items)]
    if expected.size:
        assert_same(Tensor(X)[tuple(items)], expected)
    else:
        with pytest.raises(ValueError, match="leaves nothing"):
            Tensor(X)[tuple(items)]


def test_indexing_by_a_traced_tensor_is_differentiated_on_many_ranks():
    rows = np.array([[3, 0, 3], [1, 3, 2]])
    run = sp.simulate(lambda x, i: x[i, 1:, -1], X, rows, devices=3, rules="any", input_grads=True)
    expected = np.zeros_like(X)
    expected[:, 1:, -1] = np.bincount(rows.ravel())[:, None]
    assert (run.output.full() == X[rows, 1:, -1]).all()
    assert (run.input_grads[0].full() == expected).all()


@pytest.mark.parametrize(
    ("key", "kind", "message"),
    [
        (4, IndexError, "index 4 is outside dimension 0"),
        ((0, [-4]), IndexError, "index -4 is outside dimension 1"),
        ((0, 0, 0, 0), IndexError, "cannot take 4 indices"),
        ((..., 0, ...), IndexError, "only one ellipsis"),
        (0.5, IndexError, "not 0.5"),
        (X > 0, sp.Unsupported, "booleans"),
        (([0], [1]), sp.Unsupported, "several arrays"),
    ],
)
def test_a_bad_index_is_named(key, kind, message):
    with pytest.raises(kind, match=message):
        Tensor(X)[key]


def test_a_tensor_cannot_be_assigned_to():
    with pytest.raises(sp.Unsupported, match="TensorScatterUpdate"):
        Tensor(X)[0] = 1


@pytest.mark.parametrize(
    "read",
    [
        float,
        Tensor,
        Tensor.asnumpy,
        np.abs,
        lambda count: count,
        int,
        sp.ops.scalar_to_tensor,
        lambda count: Tensor(1.0) * [count],
        lambda count: sp.ops.clip_by_global_norm([Tensor(9.0)], count)[0],
    ],
)
@pytest.mark.parametrize("reads_first", [False, True])
def test_a_trace_reads_a_parameters_present_value(read, reads_first):
    count = Parameter(Tensor(1.0), "count", requires_grad=False)

    def net(x):
        if reads_first:
            x = x * read(count)
        sp.ops.assign_add(count, 1.0)
        return x if reads_first else x * read(count)

    third = sp.simulate(net, np.ones(2), devices=2, steps=3).output.full()
    np.testing.assert_allclose(third, 3 if reads_first else 4, 1e-6)
    assert sp.check(net, np.ones(2), devices=2, steps=3)
    assert float(count) == 1


def test_a_trained_parameter_is_read_anew_at_each_step_and_the_reading_has_no_gradient():
    w = Parameter(np.array([1.0, np.nan, 4.0, 0.0], np.float32), "w")
    options = {"devices": 2, "optimizer": sp.nn.SGD([w], 0.5), "steps": 2, "rules": "any"}
    run = sp.simulate(lambda: (w * w.asnumpy())[::2], **options)
    np.testing.assert_array_equal(run.params["w"].full()[::2], [0.25, 1])
    assert sp.check(lambda: (w * w.asnumpy())[::2], **options)


def test_parameters_that_are_only_read_as_data_may_share_a_name():
    a, b, c = (Parameter(Tensor(x)) for x in (2.0, 3.0, 5.0))
    run = sp.simulate(lambda x: x * float(a) * b * float(c), np.ones(2), devices=2, steps=2)
    assert run.output.full().tolist() == [30, 30]


def test_set_data_inside_a_step_is_a_write_that_leaves_the_network_as_it_was():
    w = Parameter(Tensor(1.0), "w", requires_grad=False)

    def net(x):
        y = x * w
        w.set_data(Tensor(5.0))
        return y

    simulation = sp.Simulation(net, np.ones(2), devices=2)
    assert [simulation.step().output.full()[0] for _ in range(2)] == [1, 5]
    assert float(w) == 1


@pytest.mark.parametrize("used", [False, True])
def test_set_data_after_a_reading_is_a_write_that_happens_once_a_step(used):
    w = Parameter(Tensor(8.0), "w")

    def net(x):
        w.set_data(w.asnumpy() / 2)
        return x * (w if used else float(w))

    simulation = sp.Simulation(net, np.ones(2), devices=2)
    assert [simulation.step().output.full()[0] for _ in range(3)] == [4, 2, 1]
    assert float(w) == 8


def test_a_parameter_that_only_an_earlier_trace_wrote_is_read_as_it_was_left():
    scale = Parameter(Tensor(1.0), "scale", requires_grad=False)
    due = Parameter(Tensor(True), "due", requires_grad=False)

    def net(x):
        if due:
            sp.ops.assign(scale, 5.0)
            sp.ops.assign(due, Tensor(False))
        return x * float(scale)

    simulation = sp.Simulation(net, np.ones(2), devices=2)
    assert [simulation.step().output.full()[0] for _ in range(3)] == [5, 5, 5]


def test_a_copy_by_set_data_follows_its_source_from_step_to_step():
    source, copy = (Parameter(Tensor(1.0), name, requires_grad=False) for name in "ab")

    def net(x):
        copy.set_data(source.asnumpy())
        sp.ops.assign_add(source, 1.0)
        return x * copy

    simulation = sp.Simulation(net, np.ones(2), devices=2)
    assert [simulation.step().output.full()[0] for _ in range(3)] == [1, 2, 3]


def test_a_gradient_does_not_reuse_a_call_that_read_a_parameter_before_a_write():
    scale = Parameter(Tensor(2.0), "scale", requires_grad=False)

    class Scaled(sp.nn.Cell):
        def construct(self, x):
            return x * float(scale)

    cell = Scaled()

    def net(x):
        cell(x)
        sp.ops.assign(scale, 7.0)
        return sp.ops.GradOperation()(cell)(x)

    assert sp.simulate(net, np.ones(2), devices=2).output.full().tolist() == [7, 7]


@pytest.mark.parametrize("call", [sp.simulate, sp.check])
def test_a_reading_that_no_trace_fits_is_refused_instead_of_traced_for_ever(call):
    total, traces = Parameter(Tensor(1.0), "total", requires_grad=False), []

    def net(x):
        traces.append(None)
        assert len(traces) < 100
        sp.ops.assign_add(total, float(len(traces)))
        return x * float(total)

    with pytest.raises(sp.Unsupported, match="'total' is read as Python data after a write"):
        call(net, np.ones(2), devices=2, steps=2)
