"""A wrong result never passes, and a right one never fails, even where rounding is unkind."""

import ml_dtypes
import numpy as np
import pytest

import simparallel as sp
from simparallel import engine, nn, ops
from simparallel.checking.data import spaced
from simparallel.graph import Rule
from simparallel.judging.compare import within
from simparallel.judging.tolerance import Tolerance
from simparallel.operators import REGISTRY
from simparallel.runtime import stepper
from simparallel.testing.cases import check_derivatives
from tests.networks import megatron, normal

ROW_PARALLEL = ((1, 8), (8, 1))


def product(x, w):
    return ops.MatMul().shard(ROW_PARALLEL)(x, w)


def verdict_of(*arguments, **options):
    """An inconclusive check must raise, so a report that is returned counts as checked."""
    try:
        assert sp.check(*arguments, **options)
    except sp.Inconclusive as error:
        assert not error.report and "rounding could hide" in error.report.reason
        return error.report.verdict
    return "checked"


def spoil(monkeypatch, name, change):
    """Apply `change` to each output that an operator's kernel writes."""
    kernel = REGISTRY[name].kernel

    def spoilt(op, *operands):
        kernel(op, *operands)
        change(operands[-1])

    monkeypatch.setattr(REGISTRY[name], "kernel", spoilt)


@pytest.mark.parametrize("scale", [1e-30, 1e-4, 1, 30, 1e30])
def test_a_small_fault_is_caught_and_no_right_run_fails_at_any_scale(monkeypatch, scale):
    x, w = normal(4, 32) * scale, normal(32, 6, seed=1)
    assert sp.check(product, x, w, devices=8)
    spoil(monkeypatch, "MatMul", lambda out: np.multiply(out, 1 + 1e-10, out=out))
    with pytest.raises(sp.Mismatch):
        sp.check(product, x, w, devices=8)


def test_a_small_row_beside_large_ones_has_its_own_tolerance(monkeypatch):
    x = normal(4, 32) * np.array([[1e-20], [1], [1], [1]])
    spoil(monkeypatch, "MatMul", lambda out: out[0].fill(0))
    with pytest.raises(sp.Mismatch) as caught:
        sp.check(product, x, normal(32, 6, seed=1), devices=8)
    assert (caught.value.phase, caught.value.index[0]) == ("forward", 0)


def test_one_wrong_element_of_a_large_result_is_found(monkeypatch):
    x = normal(512, 512)
    assert sp.check(lambda x: x * x, x, devices=2)
    spoil(monkeypatch, "Mul", lambda out: out[-1:, -1].__imul__(1 + 1e-12))
    with pytest.raises(sp.Mismatch) as caught:
        sp.check(lambda x: x * x, x, devices=2)
    assert caught.value.index in [(255, 511), (511, 511)]


def test_an_update_of_some_rows_of_a_large_table_is_checked():
    assert sp.check(ops.InplaceAdd((4000, 3)), normal(4096, 64), normal(2, 64), devices=2)


@pytest.mark.parametrize("name", ["MatMul", "ReLU"])
def test_one_wrong_element_of_a_large_product_or_exact_result_is_found(monkeypatch, name):
    def net(x, w):
        return ops.ReLU()(x @ w)

    x, w = abs(normal(4096, 8)), abs(normal(8, 64, seed=1))
    assert sp.check(net, x, w, devices=1)
    spoil(monkeypatch, name, lambda out: out[-1:, -1].__imul__(1 + 1e-12))
    with pytest.raises(sp.Mismatch) as caught:
        sp.check(net, x, w, devices=1)
    assert (caught.value.operator, caught.value.index) == (name, (4095, 63))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nan_and_infinity_must_be_in_the_same_places(monkeypatch, value):
    x = normal(8, 4)
    x[2, 1] = value
    assert sp.check(lambda x: x + 1, x, devices=2)
    spoil(monkeypatch, "Add", lambda out: np.nan_to_num(out, copy=False))
    with pytest.raises(sp.Mismatch, match="finite where the unsharded value is not"):
        sp.check(lambda x: x + 1, x, devices=2)


@pytest.mark.parametrize("size", [np.inf, np.nan])
def test_a_magnitude_that_is_not_finite_neither_allows_nor_forbids_everything(size):
    expected, sizes, bound = np.ones(2), np.array([1, size]), Tolerance(1e-15, 0.0)
    assert within(np.array([1, 1 + 2e-16]), expected, sizes, bound)[2] is None
    assert within(np.array([1.0, 2.0]), expected, sizes, bound)[2].wrong.tolist() == [False, True]


def test_a_shard_that_would_broadcast_is_malformed(monkeypatch):
    monkeypatch.setattr(REGISTRY["Identity"], "view", lambda op, x, shape: x[:1])
    x = np.tile(normal(1, 4), (8, 1))
    with pytest.raises(sp.Mismatch, match=r"rank 0 holds float64\[1, 4\], not float64\[4, 4\]"):
        sp.check(lambda x: ops.Identity()(x), x, devices=2)


def test_a_leaf_that_is_placed_one_bit_off_is_caught(monkeypatch):
    scatter = stepper.scatter
    monkeypatch.setattr(stepper, "scatter", lambda x, *rest: scatter(np.nextafter(x, 9), *rest))
    with pytest.raises(sp.Mismatch, match="as the step begins"):
        sp.check(megatron(), normal(8, 16), devices=8)


def test_state_that_is_not_carried_to_the_next_step_is_caught(monkeypatch):
    monkeypatch.setattr(stepper.Stepper, "commit", lambda self, outcome: None)
    net = megatron()
    optimizer = nn.Momentum(net.trainable_params(), 1e-14, 0.9)
    with pytest.raises(sp.Mismatch, match="as the step begins") as caught:
        sp.check(net, normal(8, 16), devices=8, optimizer=optimizer, steps=2)
    assert caught.value.step == 2


@pytest.mark.parametrize(
    "then",
    [lambda d: ops.ReLU()(d), lambda d: ops.Greater()(d, 0.0), lambda d: ops.Sqrt()(d)],
    ids=["kink", "boolean", "nan"],
)
@pytest.mark.parametrize("seed", range(5))
def test_a_sign_that_rounding_decides_is_no_false_alarm(then, seed):
    def net(x, w):
        y = product(x, w)
        return y, then(y - ops.MatMul().shard(((1, 1), (1, 1)))(x, w))

    x, w = normal(8, 64, seed=seed), normal(64, 8, seed=9)
    assert sp.check(net, x, w, devices=8, input_grads=False).unproven == ("the output 1",)


def test_a_result_that_shows_nothing_is_named_beside_those_that_do():
    report = sp.check(lambda x: (x * 2, ops.ReLU()(-(x * x))), normal(8, 4), devices=2)
    assert report.unproven == ("the output 1",)
    assert "nothing shown end to end by the output 1" in str(report)


@pytest.mark.parametrize(
    ("dtype", "terms", "verdict"),
    [
        (np.float16, 8, "checked"),
        (np.float16, 512, "inconclusive"),
        (ml_dtypes.bfloat16, 8, "checked"),
        (ml_dtypes.bfloat16, 64, "inconclusive"),
        (np.float32, 512, "checked"),
        (np.float32, 8192, "inconclusive"),
    ],
)
def test_a_check_is_inconclusive_where_rounding_could_hide_a_term(dtype, terms, verdict):
    x, w = normal(4, terms).astype(dtype), normal(terms, 4, seed=1).astype(dtype)
    assert verdict_of(product, x, w, devices=8, precision="native") == verdict


def test_a_lost_term_shows_in_the_reduction_even_in_bfloat16():
    x, w = (normal(*shape).astype(ml_dtypes.bfloat16) for shape in [(4, 512), (512, 4)])
    with pytest.raises(sp.Mismatch), sp.inject_fault("drop", collective="all_reduce"):
        sp.check(product, x, w, devices=8, precision="native")


def test_an_overflow_is_right_only_where_the_dtype_cannot_hold_the_value(monkeypatch):
    x = np.array([[300, 2], [-300, 3]], np.float16)
    assert sp.check(lambda x: x * x, x, devices=2, precision="native")
    spoil(monkeypatch, "Mul", lambda out: out.fill(np.inf))
    with pytest.raises(sp.Mismatch, match="infinite where") as caught:
        sp.check(lambda x: x * x, x, devices=2, precision="native")
    assert caught.value.index[1] == 1


def test_a_sum_that_is_never_reduced_is_named(monkeypatch):
    rule = REGISTRY["MatMul"].rule

    def forgetful(op, a, b):
        return Rule(rule(op, a, b).text, device_order="mkn")

    monkeypatch.setattr(REGISTRY["MatMul"], "rule", forgetful)
    with pytest.raises(sp.Mismatch, match=r"replicas differ.*partial sum that was never") as caught:
        sp.check(product, normal(4, 32), normal(32, 6), devices=8)
    assert caught.value.ranks == tuple(range(8))


def test_a_wrong_gradient_rule_needs_finite_differences(monkeypatch):
    assert check_derivatives(sp.check(megatron(), normal(8, 16), devices=8))
    gradient = REGISTRY["MatMul"].gradient
    monkeypatch.setattr(
        REGISTRY["MatMul"], "gradient", lambda *args: [x * 1.001 for x in gradient(*args)]
    )
    report = sp.check(megatron(), normal(8, 16), devices=8)
    with pytest.raises(sp.Mismatch, match="not the derivative") as caught:
        check_derivatives(report)
    assert caught.value.operator == "fc2"


def test_finite_differences_do_not_judge_a_kink():
    x = np.array([[0.0, 1], [0, -1]])
    assert check_derivatives(sp.check(lambda x: ops.ReLU()(x), x, devices=2)) is False


@pytest.mark.parametrize("size", [2, 7, 100])
def test_drawn_values_have_both_signs_and_no_near_ties(size):
    values = spaced(np.random.default_rng(size), (size,), -1, 1)
    assert values.min() < 0 < values.max()
    assert np.diff(np.sort([0, *values])).min() >= 0.5 / (size + 1)


def test_a_wrong_product_among_subnormal_numbers_is_not_called_checked(monkeypatch):
    x, w = normal(8, 16).astype(np.float16), normal(16, 8, seed=1).astype(np.float16)
    assert sp.check(product, x, w, devices=8, precision="native")
    spoil(monkeypatch, "MatMul", lambda out: out.shape == (8, 8) and out.__imul__(0.5))
    tiny = np.float16(2e-4)
    with pytest.raises(sp.Inconclusive, match="missing term of MatMul"):
        sp.check(product, x * tiny, w * tiny, devices=8, precision="native")


def test_a_step_that_only_writes_is_judged_by_what_it_writes():
    def verdict(x):
        with engine.Graph() as graph:
            engine.Assign(engine.Variable("v", (8, 4)), engine.Data("x", (8, 4)) * 2)
        session = engine.Session(4)
        session.add_graph(0, graph)
        return session.check_graph(0, [x.astype(np.float32)]).verdict

    assert verdict(normal(8, 4)) == "checked"
    with pytest.raises(sp.Inconclusive, match="Every new value is zero"):
        verdict(normal(8, 4) * np.inf)


@pytest.mark.parametrize(("mean", "verdict"), [(1, "checked"), (1e6, "inconclusive")])
def test_cancellation_that_leaves_less_than_the_bound_is_inconclusive(mean, verdict):
    x = (normal(4, 8) + mean).astype(np.float32)
    assert verdict_of(nn.LayerNorm((8,)), x, devices=2, precision="native") == verdict


def test_a_loss_scale_does_not_vouch_for_a_loss_that_is_nan():
    net = nn.SequentialCell(nn.Dense(4, 4), nn.ReLU())
    loss = nn.WithLossCell(net, lambda y, _: ops.log(-y - 1).sum())
    scale = nn.DynamicLossScaleUpdateCell(8, 2, 2)
    step = nn.TrainOneStepWithLossScaleCell(loss, nn.SGD(net.trainable_params()), scale)
    with pytest.raises(sp.Inconclusive, match="Every output"):
        sp.check(step, normal(8, 4, dtype=np.float32), normal(8, 4), devices=2)


@pytest.mark.parametrize("beside", [sp.Tensor(np.ones(3)), sp.Parameter(np.ones(3), "p", False)])
def test_an_output_that_is_only_handed_on_does_not_vouch_for_zeros(beside):
    with pytest.raises(sp.Inconclusive, match="Every output is zero"):
        sp.check(lambda x: (x * 0, beside), normal(8, 4), devices=2, input_grads=False)
