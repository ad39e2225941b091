"""Operators that users define: right rules pass, and wrong rules, kernels and gradients do not."""

import numpy as np
import pytest

import simparallel as sp
from simparallel.frontend.custom import define_operator
from simparallel.operators import REGISTRY
from simparallel.testing.custom import fuzz_operator

RNG = np.random.default_rng(0)
A, B = RNG.normal(size=(4, 8)), RNG.normal(size=(8, 6))
pytestmark = pytest.mark.usefixtures("forget_definitions")


def product(**keywords):
    keywords = {"sum": "k", "gradient": lambda a, b, y, dy: (dy @ b.T, a.T @ dy), **keywords}
    return define_operator("Product", "mk,kn->mn", np.matmul, **keywords)


def test_a_defined_product_gives_numpys_values_and_matmuls_collectives():
    strategy = ((2, 2), (2, 2))
    run, builtin = (
        sp.simulate(kind().shard(strategy), A, B, devices=8, input_grads=True)
        for kind in (product(), sp.ops.MatMul)
    )
    np.testing.assert_allclose(run.output.full(), A @ B)
    np.testing.assert_allclose(run.input_grads[1].full(), A.T @ np.ones((4, 6)))
    assert sorted((e.kind, e.groups) for e in run.trace) == sorted(
        (e.kind, e.groups) for e in builtin.trace
    )
    assert sp.ops.Product is type(sp.ops.Product())


def test_fuzzing_reaches_reduced_uneven_and_empty_splits():
    reached = fuzz_operator(product(), 60, rules="any")
    assert {"reduced dimension", "uneven shards", "empty shards"} <= set(reached)


@pytest.mark.parametrize(
    ("rule", "function", "keywords"),
    [
        (
            "...k->...",
            lambda x: x.max(-1),
            {"max": "k", "gradient": lambda x, y, dy: (x == y[..., None]) * dy[..., None]},
        ),
        ("...->", np.sum, {"sum": "...", "gradient": lambda x, y, dy: np.full(x.shape, dy)}),
        (
            "ab->ab,a",
            lambda x: (np.log(x), x.sum(1)),
            {
                "sum": "b",
                "domains": [(1, 2)],
                "gradient": lambda x, y, z, dy, dz: dy / x + dz[:, None],
            },
        ),
        (
            "a->an",
            lambda x: np.stack([x, 2 * x], 1),
            {"sizes": {"n": 2}, "gradient": lambda x, y, dy: dy @ [1, 2]},
        ),
        ("baa->b1", lambda x: np.trace(x, 0, 1, 2)[:, None], {"whole": "a"}),
        (
            "vd,b->bd",
            lambda t, i: t[i],
            {
                "whole": "v",
                "domains": [None, "v"],
                "gradient": lambda t, i, y, dy: ((np.arange(len(t))[:, None] == i) @ dy, None),
            },
        ),
        (
            "ab->ab",
            lambda x, offsets: x + offsets[0][1] + np.arange(x.shape[1]),
            {"positional": True, "gradient": lambda x, y, dy, offsets: dy},
        ),
    ],
    ids=["max", "sum-of-all", "two-outputs", "new-dimension", "diagonal", "indices", "positional"],
)
def test_true_rules_pass(rule, function, keywords):
    assert fuzz_operator(define_operator("Mine", rule, function, **keywords), 25)


@pytest.mark.parametrize(
    ("define", "told"),
    [
        (
            lambda: define_operator("Mine", "ab->ab", lambda x: x - x.mean(1, keepdims=True)),
            "differs",
        ),
        (lambda: define_operator("Mine", "ab->a", lambda x: x.mean(1), sum="b"), "differs"),
        (lambda: product(kernel=lambda a, b: a @ b * (1 + 1e-9)), "differs"),
        (lambda: product(gradient=lambda a, b, y, dy: (dy @ b.T, 2 * a.T @ dy)), "derivative"),
        (
            lambda: define_operator("Mine", "ab->ab", lambda x: x[:1]),
            "where its rule needs|but its rule",
        ),
    ],
    ids=["missing-whole", "mean-as-sum", "kernel", "gradient", "shape"],
)
def test_faults_are_found(define, told):
    with pytest.raises(sp.Mismatch, match=told):
        fuzz_operator(define(), 40)


def test_an_operator_may_share_its_name_with_a_function_of_ops():
    assert sp.check(
        define_operator("square", "a->a", np.negative)(), B[0], devices=2, input_grads=False
    )
    assert sp.ops.square(sp.Tensor([3.0])).asnumpy() == 9


def test_a_sum_that_cancels_is_no_mismatch():
    x = RNG.normal(size=64)
    total = define_operator(
        "Total", "a->", lambda x: x.sum(), sum="a", gradient=lambda x, y, dy: x * 0 + dy
    )
    assert sp.check(total().shard(((8,),)), x - x.mean() + 1e-12, devices=8).verdict == "checked"


def test_a_whole_dimension_is_refused_and_a_missing_gradient_is_unsupported():
    kind = define_operator("Mine", "ab->ab", np.sort, whole="b")
    with pytest.raises(sp.StrategyError) as refusal:
        sp.plan(kind().shard(((1, 2),)), A, devices=2)
    assert (refusal.value.operator, refusal.value.rule) == ("Mine", "unsplittable")
    with pytest.raises(sp.Unsupported, match="gradient of Mine"):
        sp.plan(kind(), A, devices=2, input_grads=True)


def test_a_function_cannot_change_its_inputs():
    with pytest.raises(ValueError, match="read-only"):
        define_operator("Mine", "ab->ab", lambda x: np.negative(x, x))()(A)


@pytest.mark.parametrize(
    ("name", "rule", "keywords", "told"),
    [
        ("MatMul", "a->a", {}, "own operators"),
        ("two words", "a->a", {}, "identifier"),
        ("Mine", "a,b", {}, "not of the form"),
        ("Mine", "ab->a", {}, "lacks dimension 'b'"),
        ("Mine", "a->ab", {}, "sizes="),
        ("Mine", "a->a", {"whole": "z"}, "no dimension 'z'"),
        ("Mine", "aa->a", {}, "twice"),
        ("Mine", "ab->", {"sum": "a", "max": "b"}, "mixes sum and max"),
        ("Mine", "a->a", {"domains": [(2, 1)]}, "A domain is"),
    ],
)
def test_a_bad_definition_is_refused_and_registers_nothing(name, rule, keywords, told):
    before = dict(REGISTRY)
    with pytest.raises(ValueError, match=told):
        define_operator(name, rule, np.negative, **keywords)
    assert before == REGISTRY


@pytest.mark.parametrize(("precision", "huge"), [("float64", -1e30), ("native", -1e9)])
@pytest.mark.parametrize("share", [0.1, 0.9])
@pytest.mark.parametrize(
    "masked", [lambda x, mask: np.where(mask, mask, x), np.add], ids=["filled", "added"]
)
def test_huge_elements_excuse_no_error_in_the_others(precision, huge, share, masked):
    x = np.random.default_rng(0).normal(size=64).astype(np.float32)
    mask = np.where(np.linspace(0, 1, 64) < share, huge, 0).astype(np.float32)

    def check(function, kernel=None):
        kind = define_operator("Masked", "a,a->a", function, kernel=kernel)
        net = kind().shard(((2,), (2,)))
        return sp.check(net, x, mask, devices=2, input_grads=False, precision=precision)

    assert check(masked, masked)
    with pytest.raises(sp.Mismatch):
        check(masked, lambda x, mask: masked(x * 1.1, mask))
    with pytest.raises(sp.Mismatch):
        check(lambda x, mask: masked(np.cumsum(x), mask))


@pytest.mark.parametrize("precision", ["float64", "native"])
@pytest.mark.parametrize("scale", [1, 10, 1e4])
def test_a_tail_that_cancels_against_a_constant_is_no_mismatch(precision, scale):
    x = (np.random.default_rng(0).normal(size=4096) * scale).astype(np.float32)
    swish = define_operator(
        "Swish",
        "a->a",
        lambda x: x / (1 + np.exp(-x)),
        kernel=lambda x: x * (1 + np.tanh(x / 2)) / 2,
    )
    assert sp.check(swish().shard(((2,),)), x, devices=2, input_grads=False, precision=precision)


def test_a_kernel_is_checked_in_its_own_dtype_too():
    operator = product(kernel=lambda a, b: a @ b * (1 if a.dtype == np.float64 else 2))
    sp.check(operator().shard(((2, 1), (1, 1))), A, B, devices=2)
    with pytest.raises(sp.Mismatch, match="2 times"):
        sp.check(operator().shard(((2, 1), (1, 1))), *(x.astype("f") for x in (A, B)), devices=2)
