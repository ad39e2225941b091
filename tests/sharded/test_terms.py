import functools
import itertools

import ml_dtypes
import numpy as np
import pytest

from simparallel.layout.mesh import Mesh
from simparallel.sharded.array import shard

FLOATS = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16]
FOLDS = {"sum": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}


def values(dtype):
    rng = np.random.default_rng(0)
    if dtype in FLOATS:
        info = ml_dtypes.finfo(dtype)
        edges = [0, 1, -3, info.max, -info.max, info.smallest_subnormal, np.inf, -np.inf, np.nan]
        return np.array([*rng.standard_normal(200), *map(float, edges)]).astype(dtype)
    return np.array([*range(50), np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)


@pytest.mark.parametrize("reduction", FOLDS)
@pytest.mark.parametrize("dtype", [*FLOATS, np.int8, np.uint8, np.int64, np.uint64])
def test_terms_reduce_to_exactly_the_values_in_any_order(dtype, reduction):
    layout = Mesh(x=4).layout(None, partial="x", reduction=reduction)
    for total in (values(dtype), values(dtype)[:40]):
        terms = shard(total, layout).shards
        assert all(term.dtype == dtype for term in terms)
        for order in itertools.permutations(terms):
            with np.errstate(invalid="ignore"):
                found = functools.reduce(FOLDS[reduction], order)
            wide = float if dtype in FLOATS else dtype
            np.testing.assert_array_equal(found.astype(wide), total.astype(wide))


@pytest.mark.parametrize("total", [np.arange(6), np.zeros(6), np.linspace(0.1, 3, 6), 2.5])
def test_terms_of_a_sum_have_both_signs(total):
    layout = Mesh(x=2).layout(*[None] * np.ndim(total), partial="x")
    a, b = shard(total, layout).shards
    assert np.all(a * b < 0)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_terms_of_a_mean_differ_and_average_to_the_values(dtype):
    total = np.arange(8, dtype=dtype)
    held = shard(total, Mesh(x=4).layout(None, partial="x", reduction="mean"))
    assert np.mean(held.shards, axis=0, dtype=float).tolist() == held.full().tolist() == [*range(8)]
    assert not np.array_equal(held.shard(0), held.shard(1))


def test_redistributing_carries_out_the_pending_sum():
    mesh, total = Mesh(a=2, b=2), np.arange(16.0).reshape(4, 4)
    moved = shard(total, mesh.layout(None, "a", partial="b")).redistribute(mesh.layout("b", None))
    assert [x.tolist() for x in moved.shards] == [total[:2].tolist(), total[2:].tolist()] * 2
