"""The functional forms, the functions of functions, and primitives' attributes."""

import numpy as np
import pytest

import simparallel as sp
from simparallel import Tensor, nn, ops
from simparallel.frontend.primitives import functional

X = np.random.default_rng(0).standard_normal((8, 4))


def test_every_function_stands_for_a_primitive_that_exists():
    missing = {name for name in functional._PRIMITIVES.values() if not hasattr(ops, name)}
    assert missing == set()


def test_functions_compute_inside_and_outside_a_trace():
    def net(x):
        clipped = ops.clip_by_value(ops.tensor_mul(x, 2), -1, 0.5)
        return ops.reduce_sum(ops.depend(clipped, None), ops.make_range(1, ops.rank(x)))

    expected = np.clip(2 * X, -1, 0.5).sum(1)
    np.testing.assert_allclose(net(Tensor(X)).asnumpy(), expected)
    np.testing.assert_allclose(sp.simulate(net, X, devices=4).output.full(), expected)


def test_matmul_takes_batches_as_numpy_does():
    a, b = X.reshape(2, 2, 2, 4), X.reshape(2, 4, 4)
    np.testing.assert_allclose(ops.matmul(Tensor(a), Tensor(b)).asnumpy(), a @ b)


def test_python_numbers_become_32_bit_tensors():
    assert ops.tuple_to_array((1, 2)).dtype == ops.scalar_to_array(1).dtype == np.int32
    assert ops.tuple_to_array((1.0, 2.0)).dtype == ops.scalar_to_array(1.0).dtype == np.float32


def test_an_overloaded_function_chooses_by_type():
    kind = ops.MultitypeFuncGraph("kind")
    kind.register("Bool", "Tensor")(lambda a, b: "flag")
    kind.register("Number", "Tensor")(lambda a, b: "number")
    assert ops.HyperMap()(kind, (True, 2.0), (Tensor(X),) * 2) == ("flag", "number")
    with pytest.raises(ValueError, match=r"kind has no overload for \(int, int\)"):
        kind(1, 2)
    with pytest.raises(sp.Unsupported, match="'Matrix'"):
        kind.register("Matrix")


def test_hyper_map_descends_and_map_does_not():
    nested = (1, [2, (3,)])
    assert ops.HyperMap(ops.partial(pow, 2))(nested) == (2, [4, (8,)])
    assert ops.Map()(str, nested) == ("1", "[2, (3,)]")
    seen = []
    assert ops.Map(lambda x: seen.append(x) or -x, reverse=True)([1, 2]) == [-1, -2]
    assert seen == [2, 1]
    with pytest.raises(ValueError, match=r"one length, not \[2, 1\]"):
        ops.HyperMap(max)((1, 2), (1,))


def test_marked_functions_are_traced_as_plain_python():
    @ops.constexpr(reuse_result=False)
    def half(size):
        return size // 2

    @ops.ms_function
    def net(x):
        return x.reshape(-1, half(x.shape[1]))

    np.testing.assert_array_equal(sp.simulate(net, X, devices=4).output.full(), X.reshape(16, 2))


def test_an_attribute_changes_the_operator_or_is_refused():
    matmul = ops.MatMul().add_prim_attr("transpose_b", True).recompute()
    assert matmul.transpose_b and matmul.attrs["recompute"]
    np.testing.assert_allclose(matmul(Tensor(X), Tensor(X)).asnumpy(), X @ X.T)
    with pytest.raises(sp.Unsupported, match="MatMul's attribute 'accuracy'"):
        matmul.add_prim_attr("accuracy", 3)


def test_print_shows_whole_tensors_when_a_step_runs(capsys):
    def net(x):
        ops.Print()("doubled:", x * 2)
        return x

    simulation = sp.Simulation(net, np.arange(4.0), devices=4)
    assert capsys.readouterr().out == ""
    simulation.step()
    assert capsys.readouterr().out == "doubled:\n[0. 2. 4. 6.]\n"


def test_get_next_is_checked_on_random_data_but_cannot_be_run():
    class Fed(nn.Cell):
        def __init__(self):
            super().__init__()
            self.next, self.fc = ops.GetNext([sp.float32], [[8, 4]], 1, ""), nn.Dense(4, 2)

        def construct(self):
            return self.fc(*self.next())

    report = sp.check(Fed(), devices=4, randomize=True)
    assert [event.kind for event in report.trace] == ["all_reduce"] * 2
    with pytest.raises(sp.Unsupported, match="no queue"):
        sp.simulate(Fed(), devices=4)


@pytest.mark.parametrize(
    ("number", "dtype"),
    [(0.1, "f8"), (2**24 + 1.0, "i4"), (2**31 + 1, "i8"), (-2.7, "i4"), (0.5, "?"), (True, "f2")],
)
def test_a_number_is_cast_in_one_step(number, dtype):
    found, expected = ops.cast(number, dtype).asnumpy(), np.asarray(number).astype(dtype)
    assert (found.dtype, found.item()) == (expected.dtype, expected.item())


def test_stop_gradient_takes_a_tuple():
    def net(x):
        a, (b,) = ops.stop_gradient((x * 2, [x * 3]))
        return a * x + b

    np.testing.assert_allclose(ops.GradOperation()(net)(Tensor(X)).asnumpy(), 2 * X)
    first, second = ops.stop_gradient((Tensor(X), Tensor(-X)))
    np.testing.assert_array_equal(first.asnumpy(), -second.asnumpy())
