import ml_dtypes
import numpy as np
import pytest

import simparallel as sp

MESH = sp.Mesh(dp=2, tp=2)
ROWS = MESH.layout("dp", None)
HALVES = sp.Mesh(x=2).layout("x")
X = np.random.default_rng(0).standard_normal((4, 6))


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("form", [np.array, np.ndarray.tolist, OnlyDlpack, sp.Tensor])
def test_shards_come_in_any_form_and_every_replica_is_checked(form):
    shards = [X[:2], X[:2], X[2:], X[2:].copy()]
    sp.assert_shards(map(form, shards), X, ROWS)
    shards[3][1, 4] *= 1 + 1e-8
    with pytest.raises(sp.Mismatch, match="replicas differ, as on ranks 2 and 3") as raised:
        sp.assert_shards(map(form, shards), X, ROWS)
    assert (raised.value.ranks, raised.value.index) == ((3,), (3, 4))


def test_an_empty_list_is_an_empty_shard_of_any_shape():
    sp.assert_shards({0: [[1, 2]], 1: []}, [[1, 2]], sp.Mesh(x=2).layout("x", None, split="ceil"))


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_no_tolerance_is_absolute(scale):
    x, w = (scale * X).astype("f4"), X.T.astype("f4")
    layout = sp.Mesh(k=2).layout(None, None, partial="k")
    terms = [x[:, :3] @ w[:3], x[:, 3:] @ w[3:]]
    for options in ({"expected": x @ w}, {"expected": np.matmul, "inputs": (x, w)}):
        sp.assert_shards(terms, layout=layout, **options)
        with pytest.raises(sp.Mismatch):
            sp.assert_shards([terms[0], terms[1] * np.float32(1.001)], layout=layout, **options)


def test_a_masks_huge_values_hide_no_fault():
    scores = np.where(np.tri(4, 6), X, -1e9).astype("f4")
    wrong = np.where(np.tri(4, 6), 1.01 * X, -1e9).astype("f4")
    with pytest.raises(sp.Mismatch):
        sp.assert_shards(sp.shard(wrong, ROWS), scores, ROWS)


def test_with_a_function_small_rows_are_judged_on_their_own_scale():
    x = (X * [[1e6], [1], [1e-6], [1]]).astype("f4")
    wrong = x @ X.T.astype("f4") * np.float32([[1], [1], [2], [1]])
    with pytest.raises(sp.Mismatch, match="on ranks 2-3"):
        sp.assert_shards(sp.shard(wrong, ROWS), np.matmul, ROWS, inputs=(x, X.T))


def test_exact_allows_no_rounding_and_integers_never_get_any():
    nudged = sp.shard(np.nextafter(X, 9), ROWS)
    sp.assert_shards(nudged, X, ROWS)
    with pytest.raises(sp.Mismatch):
        sp.assert_shards(nudged, X, ROWS, exact=True)
    with pytest.raises(sp.Mismatch):
        sp.assert_shards([2**62 + 1] * 4, 2**62, MESH.layout())


def test_nan_and_infinity_must_coincide():
    values = np.array([[np.nan, np.inf], [1, -np.inf]])
    sp.assert_shards(sp.shard(values, ROWS), values, ROWS)
    with pytest.raises(sp.Mismatch):
        sp.assert_shards(sp.shard(np.abs(values), ROWS), values, ROWS)


def test_shards_that_are_split_along_another_dimension_are_recognised():
    with pytest.raises(sp.Mismatch, match=r"fit layout \(None, 'dp'\), and in that layout it is"):
        sp.assert_shards(sp.shard(X, MESH.layout(None, "dp")), X, ROWS)


def test_a_sum_that_is_labelled_pending_but_done_is_recognised():
    with pytest.raises(sp.Mismatch, match="sum has been carried out already"):
        sp.assert_shards(sp.shard(X, ROWS), X, MESH.layout("dp", None, partial="tp"))


@pytest.mark.parametrize("value", [0, np.nan, np.inf])
def test_values_that_show_nothing_are_inconclusive(value):
    with pytest.raises(sp.Inconclusive):
        sp.assert_shards([[value]] * 4, [value], MESH.layout(None))


def test_terms_that_drown_their_sum_are_inconclusive():
    with pytest.raises(sp.Inconclusive):
        sp.assert_shards([1e30, -1e30], 1.0, sp.Mesh(x=2).layout(partial="x"))


def test_a_gradient_after_a_step_can_be_asked_for_in_any_layout():
    net = sp.nn.Dense(6, 2)
    gradient = sp.simulate(net, X.astype("f4"), devices=2).grads["weight"]
    halves = np.split(np.tile(X.sum(0), (2, 1)), 2, axis=1)
    sp.assert_shards(halves * 2, gradient, MESH.layout(None, "tp"))


@pytest.mark.parametrize(
    ("shards", "error", "message"),
    [
        ([X[:2], X[2:]], ValueError, "There are 2 shards, but the layout has 4 ranks"),
        ({0: X, 1: X, 2: X, 4: X}, ValueError, r"keys \[0, 1, 2, 4\]"),
        ([X[:2], [[1, 2], [3]], X[2:], X[2:]], ValueError, "on rank 1 is a ragged list"),
        ([X[:2], None, X[2:], X[2:]], TypeError, "on rank 1 must hold floats.*NoneType"),
        ([X[:2], X[:2], X[2:], X[3:]], sp.Mismatch, r"rank 3 holds \(1, 6\).*is \(2, 6\)"),
        ([X[:2], X[:2], X[2:], X[2:].astype("f2")], sp.Mismatch, "float16 on rank 3"),
        (3.0, TypeError, "one array per rank"),
    ],
)
def test_bad_shards_are_named(shards, error, message):
    with pytest.raises(error, match=message):
        sp.assert_shards(shards, X, ROWS)


def test_draws_that_are_merely_correlated_are_caught():
    noise = np.random.default_rng(0).standard_normal((3, 4000))
    layout = sp.Mesh(x=2).layout("x")
    sp.assert_independent(noise[:2], layout)
    with pytest.raises(sp.Mismatch, match="correlated"):
        sp.assert_independent(noise[:2] + noise[2], layout)


@pytest.mark.parametrize("draws", [[[0, 1, 1, 0]] * 2, np.ones((2, 500))], ids=["few", "constant"])
def test_draws_that_could_be_equal_by_chance_are_inconclusive(draws):
    with pytest.raises(sp.Inconclusive):
        sp.assert_independent(draws, sp.Mesh(x=2).layout("x"))


def test_a_shard_that_is_constant_among_random_ones_is_inconclusive():
    mask = np.random.default_rng(0).random(999) < 0.5
    with pytest.raises(sp.Inconclusive, match="constant on rank 1"):
        sp.assert_independent([mask, np.ones(999, bool)], HALVES)


@pytest.mark.parametrize("mask", [-1e4, -1e9])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_an_added_mask_hides_no_fault_even_if_it_covers_most_elements(mask, dtype):
    bias = np.where(np.arange(6) < 2, 0, mask)
    expected = (X + bias).astype(dtype)
    sp.assert_shards(sp.shard((X + bias).astype("f4"), ROWS), expected, ROWS)
    wrong = np.where(bias, X + bias, 1.05 * X).astype("f4")
    with pytest.raises(sp.Mismatch):
        sp.assert_shards(sp.shard(wrong, ROWS), expected, ROWS)


def test_a_shard_too_small_to_judge_does_not_pass():
    large, small = X[0].astype("f4"), 1e-7 * X[1].astype("f4")
    expected, rounded = np.concatenate([large, small]), large * np.float32(1 + 1e-6)
    sp.assert_shards([rounded, small], expected, HALVES)
    with pytest.raises(sp.Inconclusive, match="differs on rank 1"):
        sp.assert_shards([rounded, -small], expected, HALVES)


@pytest.mark.parametrize(("held", "expected"), [("f4", "i8"), ("i8", "f4")])
def test_a_float_must_round_to_the_integer_that_it_is_compared_with(held, expected):
    counts = np.array([100001, 7], expected)
    sp.assert_shards(np.array([[100001.01], [7]], held), counts, HALVES)
    with pytest.raises(sp.Mismatch):
        sp.assert_shards(np.array([[100000], [7]], held), counts, HALVES)


def test_sixteen_bits_do_not_pass_a_lost_share_among_many_ranks():
    terms, layout = np.ones((64, 6)) + X[0] ** 2, sp.Mesh(x=64).layout(None)
    sp.assert_shards([terms.sum(0).astype(ml_dtypes.bfloat16)] * 64, terms.sum(0), layout)
    sp.assert_shards([X.astype(ml_dtypes.bfloat16)] * 512, X, sp.Mesh(x=512).layout(None, None))
    with pytest.raises(sp.Inconclusive, match="one of the 64 ranks"):
        sp.assert_shards([terms[1:].sum(0).astype(ml_dtypes.bfloat16)] * 64, terms.sum(0), layout)


def test_zeros_can_be_asserted_exactly():
    sp.assert_shards([[0.0], [0.0]], [0, 0], HALVES, exact=True)
    with pytest.raises(sp.Mismatch):
        sp.assert_shards([[0.0], [1e-300]], [0, 0], HALVES, exact=True)


def test_the_reference_cannot_mend_the_shards_through_a_shared_buffer():
    out = 3 * X[0]
    with pytest.raises(sp.Mismatch):
        sp.assert_shards(np.split(out, 2), lambda x: np.add(x, x, out), HALVES, inputs=[X[0]])
