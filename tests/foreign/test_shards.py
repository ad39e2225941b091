import numpy as np
import pytest

import simparallel as sp

MESH = sp.Mesh(dp=2, tp=2)
ROWS = MESH.layout("dp", None)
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
