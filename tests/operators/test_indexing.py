"""What the generated tests of the structural and indexing operators cannot reach."""

import numpy as np
import pytest

import simparallel as sp
from simparallel import Parameter, Tensor, ops
from tests.networks import normal

TABLE = np.arange(48.0).reshape(6, 8)
ANY = {"devices": 4, "rules": "any"}


def traffic(run, phase="forward"):
    return [(event.kind, event.bytes) for event in run.trace if event.phase == phase]


@pytest.mark.parametrize("wrong", [6, -7, 2**40, -(2**63)])
@pytest.mark.parametrize(
    "net",
    [
        lambda x, i: ops.Gather().shard(((4, 1), (1,)))(x, i, 0),
        lambda x, i: ops.GatherD()(x[:, :1], 0, i[:, None]),
        lambda x, i: ops.GatherNd()(x, i[:, None]),
        lambda x, i: ops.ScatterNd()(i[:, None], x[:3], (6, 8)),
        lambda x, i: ops.TensorScatterUpdate()(x, i[:, None], x[:3]),
        lambda x, i: ops.UnsortedSegmentSum()(x[:3], i, 6),
        lambda x, i: ops.UnsortedSegmentMax()(x[:3], i, 6),
    ],
)
def test_an_index_out_of_range_is_named_though_no_rank_holds_it(net, wrong):
    with pytest.raises(IndexError, match=f"index {wrong} is outside dimension 0"):
        sp.simulate(net, TABLE, np.array([0, wrong, 1]), **ANY)


def test_a_failed_scatter_leaves_its_parameter():
    table = Parameter(TABLE, "table")
    with pytest.raises(IndexError, match="index -1"):
        ops.ScatterAdd()(table, Tensor([0, -1]), Tensor(TABLE[:2]))
    assert (table.asnumpy() == TABLE).all()
    ops.ScatterAdd()(table, Tensor([1, 1]), Tensor(np.ones((2, 8), np.float32)))
    assert (table.asnumpy() == TABLE + 2 * (np.arange(6) == 1)[:, None]).all()


def test_embedding_lookup_gives_zeros_for_rows_that_it_lacks():
    lookup, indices = ops.EmbeddingLookup().shard(((4, 1), (1,))), np.array([1, 2, 7, 8, -5])
    run = sp.simulate(lambda x: lookup(x, Tensor(indices), 2), TABLE, input_grads=True, **ANY)
    assert (run.output.full()[:, 1] == [0, 1, 41, 0, 0]).all()
    assert (run.input_grads[0].full()[:, 0] == [1, 0, 0, 0, 0, 1]).all()


def test_gather_d_counts_negative_indices_from_the_end():
    index = np.array([[-1, 0], [-8, 7]] * 3)
    run = sp.simulate(lambda x: ops.GatherD().shard(((1, 4), (1, 1)))(x, 1, index), TABLE, **ANY)
    assert (run.output.full() == np.take_along_axis(TABLE, index, 1)).all()


def test_infinities_of_other_rows_stay_out_of_a_split_gather():
    table = np.array([[np.inf], [1.0], [np.nan], [2.0]])
    gather = ops.Gather().shard(((4, 1), (1,)))
    run = sp.simulate(lambda x: gather(x, Tensor([3, 1, 0]), 0), table, **ANY)
    assert run.output.full().tolist() == [[2.0], [1.0], [np.inf]]


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint16, np.float16, np.int64])
def test_every_dtype_is_moved_unchanged(dtype):
    def net(x):
        joined = ops.Concat(1)((x, ops.Tile()(x[::-1, :2], (1, 2))))
        return ops.Gather()(ops.Pad(((1, 0), (0, 0)))(joined).T, Tensor([9, 0, 4]), 0)

    x = (TABLE % 5).astype(dtype)
    expected = np.pad(np.hstack([x, np.tile(x[::-1, :2], 2)]), ((1, 0), (0, 0))).T[[9, 0, 4]]
    found = sp.simulate(net, x, **ANY).output.full()
    assert found.dtype == dtype
    assert (found == expected).all()


def test_a_transposition_wider_than_the_kernels_strips_is_whole():
    x = normal(3, 37, 50)
    assert (Tensor(x).transpose(2, 0, 1).asnumpy() == x.transpose(2, 0, 1)).all()


def test_a_shift_along_a_split_dimension_moves_only_the_edges():
    shift = ops.StridedSlice().shard(((4, 1),))
    x = normal(17, 3).astype(np.float64)
    run = sp.simulate(
        lambda x: shift(x, (0, 0), (16, 3), (1, 1)), x, dataset_strategy="as_used", **ANY
    )
    # Shards of 5, 4, 4 and 4 rows become four of 4: each of three ranks fetches one row.
    assert traffic(run) == [("neighbor_exchange", 3 * 3 * 8)]
    assert (run.output.full() == x[:16]).all()


def test_concat_joins_more_tensors_than_an_alphabet_has_letters():
    parts = [np.full((1 + i % 3, 2), float(i)) for i in range(70)]
    run = sp.simulate(lambda *xs: ops.Concat()(xs), *parts, **ANY)
    assert (run.output.full() == np.concatenate(parts)).all()


def test_an_unused_part_of_a_split_has_a_zero_gradient():
    run = sp.simulate(lambda x: ops.Split(1, 4)(x)[2], TABLE, input_grads=True, **ANY)
    assert (run.input_grads[0].full() == [0, 0, 0, 0, 1, 1, 0, 0]).all()


def test_one_part_still_comes_in_a_tuple():
    (part,), (row,) = ops.Split()(Tensor(TABLE)), ops.Unstack()(Tensor(TABLE[:1]))
    assert (part.shape, row.shape) == ((6, 8), (8,))


def test_the_last_of_equal_indices_wins_and_alone_gets_the_gradient():
    def net(x, updates):
        return ops.TensorScatterUpdate()(x, Tensor([[2], [0], [2]]), updates)

    run = sp.simulate(net, np.ones(4), np.array([5.0, 6.0, 7.0]), input_grads=True, **ANY)
    assert run.output.full().tolist() == [6, 1, 7, 1]
    assert [g.full().tolist() for g in run.input_grads] == [[0, 1, 0, 1], [0, 1, 1]]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int32])
def test_an_empty_segment_holds_the_limit_of_the_dtype(dtype):
    limits = (np.iinfo if dtype is np.int32 else np.finfo)(dtype)
    x, ids = Tensor(np.array([3, 5], dtype)), Tensor([0, 0])
    assert ops.UnsortedSegmentMax()(x, ids, 2).asnumpy().tolist() == [5, limits.min]
    assert ops.UnsortedSegmentMin()(x, ids, 2).asnumpy().tolist() == [3, limits.max]


@pytest.mark.parametrize(
    ("name", "x", "gradient"),
    [
        ("UnsortedSegmentMax", [2, 2, 1, 4, 0, 0], [0.5, 0.5, 0, 1, 0, 0]),
        ("UnsortedSegmentProd", [2, 0, 3, 4, 0, 0], [0, 6, 0, 0, 0, 0]),
    ],
)
def test_ties_and_zeros_on_different_ranks_get_the_right_gradient(name, x, gradient):
    reduce, ids = getattr(ops, name)().shard(((4,), (4,))), Tensor([0, 0, 0, 1, 1, 1])
    run = sp.simulate(lambda x: reduce(x, ids, 2), np.array(x, float), input_grads=True, **ANY)
    assert run.input_grads[0].full().tolist() == gradient


def test_top_k_ranks_nan_first_and_keeps_ties_in_order():
    x = Tensor([1.0, 3.0, np.nan, 3.0, -np.inf, 1.0])
    assert ops.TopK(True)(x, 4)[1].asnumpy().tolist() == [2, 1, 3, 0]
    assert ops.Sort()(x)[1].asnumpy().tolist() == [4, 0, 5, 1, 3, 2]


@pytest.mark.parametrize("bounds", [(0, 8, 1), (9, -3, -2), (-1.0, 1.1, 0.25)])
def test_each_rank_counts_its_own_part_of_a_range(bounds):
    expected = np.arange(*bounds)
    add = ops.Add().shard(((4,), (4,)))

    def net(x):
        return add(x, ops.Range()(*map(Tensor, bounds)))

    run = sp.simulate(net, np.zeros(len(expected)), **ANY)
    assert (run.output.full() == expected).all()
    assert not run.trace


@pytest.mark.parametrize(
    ("dtype", "expected"), [(np.float32, [0, 0.1, 0.2, 0.3]), (np.float64, [0, 0.1, 0.2])]
)
def test_a_range_counts_its_rounded_bounds_in_float64(dtype, expected):
    # MindSpore 1.7's Range.infer_value calls np.arange on the bounds as Python floats, and its CPU
    # kernel only fills the output that it is given. In float32, 0.3 is more than 3 times 0.1.
    found = ops.Range()(*[Tensor(x, dtype) for x in (0.0, 0.3, 0.1)]).asnumpy()
    np.testing.assert_array_equal(found, np.array(expected, dtype), strict=True)


@pytest.mark.parametrize("unique", [True, False])
def test_candidates_are_uniform_among_the_classes_that_are_not_true(unique):
    sampler = ops.UniformCandidateSampler(2, 3, unique, 8, seed=5, remove_accidental_hits=True)
    simulation = sp.Simulation(sampler, np.array([[1, 6], [6, 6]]), devices=2)
    runs = [simulation.step().output for _ in range(400)]
    drawn = np.array([run[0].full() for run in runs])
    assert all(len(set(row)) == 3 for row in drawn) == unique
    expected = [200, 0, 200, 200, 200, 200, 0, 200]
    np.testing.assert_allclose(np.bincount(drawn.ravel()), expected, rtol=0.25)
    assert (runs[0][1].full() == 3 / 8).all()


X = Tensor(TABLE)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: ops.Transpose()(X, (0, 0)), ValueError, "names a dimension twice"),
        (lambda: ops.Transpose()(X, (0,)), ValueError, "each of 2 dimensions"),
        (lambda: ops.Squeeze(1)(X), ValueError, "size 8, not 1"),
        (lambda: ops.ExpandDims()(X, 1.0), TypeError, "must be an int"),
        (lambda: ops.BroadcastTo((6, 4))(X), ValueError, "does not broadcast"),
        (lambda: ops.Tile()(X, (2,)), ValueError, "entry per dimension"),
        (lambda: ops.Slice()(X, (4, 0), (3, 8)), ValueError, "not inside"),
        (lambda: ops.StridedSlice()(X, (0,), (2,), (0,)), ValueError, "no stride can be 0"),
        (lambda: ops.StridedSlice()(X, (3,), (2,), (1,)), ValueError, "would be empty"),
        (lambda: ops.StridedSlice(0, 0, 0, 0, 1)(X, (6,), (7,), (1,)), ValueError, "index 6"),
        (lambda: ops.Pad(((1, -1), (0, 0))), ValueError, "pairs of counts"),
        (lambda: ops.Concat()(X), TypeError, "tuple or list"),
        (lambda: ops.Concat()([X, X.T]), ValueError, "is 6 where 8 is needed"),
        (lambda: ops.Stack()([X, X > 0]), TypeError, "one dtype"),
        (lambda: ops.Split(0, 4)(X), ValueError, "4 does not divide its 6"),
        (lambda: ops.Gather()(X, X, 0), TypeError, "must be integers"),
        (lambda: ops.GatherNd()(X, Tensor([[0, 0, 0]])), ValueError, "from 1 to 2"),
        (lambda: ops.InplaceAdd((6,))(X, X[:1]), ValueError, "must be rows"),
        (lambda: ops.TopK()(X, 9), ValueError, "from 1 to 8"),
        (lambda: ops.Range()(0, 5, 0), ValueError, "must not be 0"),
        (lambda: ops.Range(4)(0, 5, 1), ValueError, "maxlen 4"),
        (lambda: sp.plan(lambda n: ops.Range()(0, n, 1), Tensor(3)), sp.Unsupported, "constants"),
    ],
)
def test_bad_arguments_are_named(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
