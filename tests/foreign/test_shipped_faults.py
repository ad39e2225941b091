"""Twenty sharding faults from public bug reports, each as a minimal case, and two false reports."""

import re

import numpy as np
import pytest

import simparallel as sp
from simparallel import Parameter, Tensor, nn, ops

TWO, GRID = sp.Mesh(x=2), sp.Mesh(a=2, b=2)
ROWS, COLUMNS = TWO.layout("x", None), TWO.layout(None, "x")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def caught(check, message, error=sp.Mismatch):
    """`check(fault)` passes without the fault, and raises with it."""
    report = check(False)
    assert report is None or report.verdict == "checked"
    with pytest.raises(error) as raised:
        check(True)
    assert re.search(message, str(raised.value), re.S), str(raised.value)


def row_parallel(function, bias, **options):
    return sp.check_spmd(
        lambda x, w, b: x @ w + b,
        function,
        *(normal(2, 4), normal(4, 3), bias),
        in_layouts=[COLUMNS, ROWS, None],
        out_layouts=[None],
        **options,
    )


@pytest.mark.parametrize("bias", [normal(3), np.zeros(3)], ids=["random", "zero"])
def test_01_a_bias_added_on_every_rank(bias):
    def check(fault):
        def layer(comm, x, w, b):
            return comm.all_reduce(x @ w + b, "x") if fault else comm.all_reduce(x @ w, "x") + b

        return row_parallel(layer, bias)

    caught(check, r"The output differs on ranks 0-1.*Worst element.*Wrong elements: 6 of 6")


def test_02_a_bias_gradient_that_is_halved_while_the_forward_pass_is_right():
    def check(fault):
        def layer(comm, x, w, b):
            return comm.all_reduce(x @ w + b / 2, "x") if fault else comm.all_reduce(x @ w, "x") + b

        return row_parallel(layer, Parameter(normal(3), "b"))

    caught(check, r'The gradient of b differs.*1/2 times.*size of axis "x"')


def test_03_a_pending_sum_through_a_maximum():
    def check(fault):
        def peak(comm, x):
            return comm.all_reduce(x.max(), "x") if fault else comm.all_reduce(x, "x").max()

        pending = TWO.layout(None, partial="x")
        return sp.check_spmd(np.max, peak, [1.0, 3.0], in_layouts=[pending], out_layouts=[None])

    caught(check, "The output differs.*expected 3.0")
    with pytest.raises(sp.Mismatch, match=r"7 as the sum of ranks 0-1, expected 3"):
        sp.assert_shards([max(3, -1), max(-2, 4)], 3, TWO.layout(partial="x"))


def test_04_a_pending_sum_labelled_as_replicated():
    def check(fault):
        return sp.check_spmd(
            lambda x, a, b: x @ a @ b,
            lambda comm, x, a, b: x @ a @ b,
            *(normal(2, 4), normal(4, 3), normal(3, 2)),
            in_layouts=[COLUMNS, ROWS, None],
            out_layouts=[TWO.layout(None, None, partial=() if fault else "x")],
        )

    caught(check, r"replicas differ.*sum over ranks is still pending.*partial='x'")


def test_05_one_reduction_missing_in_a_reshard():
    def check(fault):
        def reshard(comm, g):
            rows = comm.reduce_scatter(g, "a")
            return rows if fault else comm.all_reduce(rows, "b")

        source, target = GRID.layout(None, None, partial=("a", "b")), GRID.layout("a", None)
        return sp.check_spmd(np.copy, reshard, normal(4, 4), in_layouts=source, out_layouts=target)

    caught(check, r"replicas differ, as on ranks 0 and 1.*still pending.*partial='b'")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("ranks", "found"), [(2, "3.75"), (4, "NaN")])
def test_06_a_mean_over_uneven_shards(ranks, found):
    def check(fault):
        def mean(comm, x):
            if fault:
                return comm.all_reduce(x.mean(), op="mean")
            return comm.all_reduce(x.sum()) / comm.all_reduce(x.size)

        layout = sp.Mesh(x=ranks).layout("x", split="nested")
        return sp.check_spmd(np.mean, mean, [1.0, 2, 6], in_layouts=[layout], out_layouts=[None])

    caught(check, f"{found}.*expected 3.0")


def test_07_a_global_shape_guessed_from_a_local_one():
    def check(fault):
        def rows(comm, x):
            return len(x) * comm.size() if fault else comm.all_reduce(len(x))

        layout = sp.Mesh(x=4).layout("x", None, split="nested")
        return sp.check_spmd(len, rows, normal(10, 2), in_layouts=[layout], out_layouts=[None])

    caught(check, "replicas differ, as on ranks 0 and 3.*12 on rank 0, expected 10")


def test_08_flattening_a_split_dimension():
    def check(fault):
        flat = [part.ravel() for part in sp.shard(np.arange(8).reshape(2, 4), COLUMNS).shards]
        assert flat[0].tolist() == [0, 1, 4, 5]
        sp.assert_shards(flat, np.arange(8), TWO.layout("x" if fault else sp.Strided("x", 2)))

    caught(check, r"dimension 0 is strided.*Strided\(axis='x', parts=2\)")


def test_09_the_backward_pass_of_a_stack_permuted():
    def check(fault):
        def unstack(comm, upstream):
            whole = comm.all_gather(upstream, "x", dim=2)
            da = whole[0].T if fault else whole[0]
            return da[:, comm.rank : comm.rank + 1]

        # All ones would hide it, so they are replaced.
        return sp.check_spmd(
            lambda upstream: upstream[0],
            unstack,
            np.ones((2, 2, 2)),
            in_layouts=[TWO.layout(None, None, "x")],
            out_layouts=[COLUMNS],
        )

    caught(check, "transposed.*replaced by random ones in: input 0")


def convolve(x, w, rows=1):
    padded = np.pad(x, [(0, 0), (0, 0), (rows, rows), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    return np.einsum("nchwij,ocij->nohw", windows, w)


def test_10_a_convolution_with_no_halo():
    def check(fault):
        def sharded(comm, x, w):
            if fault:
                return convolve(x, w)
            halos = []
            for peer, edge in ((comm.rank - 1, x[:, :, :1]), (comm.rank + 1, x[:, :, -1:])):
                if 0 <= peer < comm.size():
                    comm.send(edge, peer, wait=False)
                halos.append(comm.recv(peer) if 0 <= peer < comm.size() else 0 * edge)
            return convolve(np.concatenate([halos[0], x, halos[1]], 2), w, rows=0)

        layout = sp.Mesh(h=8).layout(None, None, "h", None)
        inputs = normal(8, 2, 32, 32), normal(2, 2, 3, 3)
        return sp.check_spmd(
            convolve, sharded, *inputs, in_layouts=[layout, None], out_layouts=layout
        )

    caught(check, "only at shard borders.*dimension 2.*halo")


def test_11_a_slice_whose_start_is_clamped_per_shard():
    def window(x, start, size=6):
        start = min(start, len(x) - size)
        return x[start : start + size]

    def check(fault):
        def sharded(comm, x, start):
            return window(x, (start if fault else min(start, len(x) - 6)) + 3 * comm.rank, 3)

        layouts = {"in_layouts": [None, None], "out_layouts": [TWO.layout("x")]}
        return sp.check_spmd(window, sharded, np.arange(8), 7, **layouts)

    caught(check, r"on rank 0: .*rank 0 holds the shard of rank 1.*\[0\]: 5 on rank 0, expected 2")


def test_12_batch_statistics_over_unequal_batches():
    def check(fault):
        def statistics(comm, x):
            weight = 1 / comm.size() if fault else len(x) / comm.all_reduce(len(x))
            mean = comm.all_reduce(weight * x.mean())
            return {"mean": mean, "variance": comm.all_reduce(weight * np.mean((x - mean) ** 2))}

        return sp.check_spmd(
            lambda x: {"mean": x.mean(), "variance": x.var()},
            statistics,
            np.array([0.0, 0, 0, 4]),
            in_layouts=[TWO.layout("x", sizes={0: (3, 1)})],
            out_layouts={"mean": None, "variance": None},
        )

    caught(check, "Output 'mean' differs.*2.0 on rank 0, expected 1.0")


def test_13_replicated_weights_that_drift():
    def norm(x, gain):
        return ops.LayerNorm(1, 1)(x, gain, Tensor(np.zeros(3)))[0]

    def check(fault):
        return sp.check_spmd(
            norm,
            lambda comm, x, gain: norm(x, gain if fault else comm.sum_gradient(gain, "x")),
            *(normal(4, 3), Parameter(np.ones(3), "gain")),
            in_layouts=[ROWS, None],
            out_layouts=[ROWS],
            optimizer=lambda params: nn.Momentum(params, 0.1, 0.9),
            steps=2,
        )

    caught(check, "gradient of gain at step 1 differs.*replicas differ.*sum over ranks is still")


def test_14_a_clipping_norm_that_counts_replicas():
    def check(fault):
        def norm(comm, split, copied):
            if fault:
                return np.sqrt(comm.all_reduce(split @ split + copied @ copied))
            return np.sqrt(comm.all_reduce(split @ split) + copied @ copied)

        return sp.check_spmd(
            lambda a, b: np.linalg.norm([*a, *b]),
            norm,
            *([3.0, 0.0], [4.0]),
            in_layouts=[TWO.layout("x"), None],
            out_layouts=[None],
        )

    caught(check, f"{41**0.5} on rank 0, expected 5.0")


def test_15_a_padding_row_frozen_in_every_shard_of_a_vocabulary():
    def lookup(table, ids, padding):
        rows = ops.Gather()(table, Tensor(ids), 0)
        frozen = (ids == padding)[:, None].astype(float)
        return ops.stop_gradient(rows) * frozen + rows * (1 - frozen)

    def check(fault):
        def sharded(comm, table, ids):
            local = ids - 4 * comm.rank
            mine = ((local >= 0) & (local < 4))[:, None].astype(float)
            padding = 1 if fault else 1 - 4 * comm.rank
            return comm.all_reduce(lookup(table, local.clip(0, 3), padding) * mine)

        return sp.check_spmd(
            lambda table, ids: lookup(table, ids, 1),
            sharded,
            *(Parameter(normal(8, 2), "table"), np.arange(8)),
            in_layouts=[ROWS, None],
            out_layouts=[None],
        )

    caught(check, r"gradient of table differs on rank 1.*Worst element \[5, ")


def test_16_the_order_of_ranks_lost():
    def check(fault):
        def gather(comm, x):
            return comm.all_gather(x, sorted(comm.ranks("x")) if fault else "x")

        layout = sp.Mesh(x=4, ranks=[3, 2, 1, 0]).layout("x")
        return sp.check_spmd(np.copy, gather, np.arange(4), in_layouts=layout, out_layouts=[None])

    caught(check, r"right elements in permuted order.*\[0\]: 3 on rank 3, expected 0")


def test_17_a_gradient_divided_by_the_wrong_groups_size():
    mesh = sp.Mesh(dp=2, cp=4)

    def check(fault):
        def sync(comm, gradients):
            count = comm.size("dp" if fault else ("dp", "cp"))
            return {name: comm.all_reduce(g) / count for name, g in gradients.items()}

        return sp.check_spmd(
            lambda x, w: ops.square(x * w).mean(),
            lambda comm, x, w: ops.square(x * w).mean(),
            *(normal(2, 8, 3), Parameter(normal(3), "w")),
            in_layouts=[mesh.layout("dp", "cp", None), None],
            out_layouts=[mesh.layout(partial=("dp", "cp"), reduction="mean")],
            sync=sync,
        )

    caught(check, 'gradient of w differs on ranks 0-7.*4 times.*size of axis "cp"')


@pytest.mark.parametrize(
    ("seed", "message"),
    [
        (lambda comm: 0, "ranks 0 and 2 hold different shards.*different seeds.*equal"),
        (lambda comm: comm.rank, "replicas differ: ranks 0 and 1.*same seed"),
    ],
    ids=["one seed for all", "one seed per rank"],
)
def test_18_dropout_that_ignores_the_mesh(seed, message):
    mesh = sp.Mesh(dp=2, tp=2)

    def check(fault):
        def mask(comm):
            rng = np.random.default_rng(seed(comm) if fault else comm.index("dp"))
            return rng.random((16, 32)) < 0.8

        sp.assert_independent(sp.spmd(mask, mesh), mesh.layout("dp", None))

    caught(check, message)


def test_19_a_mean_of_the_means_of_micro_batches():
    def check(fault):
        def loss(comm, tokens):
            batches = [tokens[:1], tokens[1:]]
            if fault:
                return np.mean([batch.mean() for batch in batches])
            return sum(batch.sum() for batch in batches) / len(tokens)

        layouts = {"in_layouts": [None], "out_layouts": [None], "mesh": TWO}
        return sp.check_spmd(np.mean, loss, [4.0, 0, 0, 0], **layouts)

    caught(check, "2.0 on rank 0, expected 1.0")


def test_20_only_the_experts_that_were_used_reduce_their_gradients():
    def check(fault):
        def reduce(comm, tokens, routes):
            gradients = np.zeros((2, 3))
            for expert in np.unique(routes) if fault else range(2):
                gradients[expert] = comm.all_reduce(tokens[routes == expert].sum(0))
            return gradients

        return sp.check_spmd(
            lambda tokens, routes: np.eye(2)[routes].T @ tokens,
            reduce,
            *(normal(4, 3), np.array([0, 1, 0, 0])),
            in_layouts=[ROWS, TWO.layout("x")],
            out_layouts=[None],
        )

    message = r"rank 1 returned without calling it.*rank 0: waiting in all_reduce.*faults.py:\d+"
    caught(check, message, error=sp.CollectiveError)


def test_a_bias_added_on_rank_0_before_the_all_reduce_is_right():
    def layer(comm, x, w, b):
        return comm.all_reduce(x @ w + b if comm.rank == 0 else x @ w, "x")

    assert row_parallel(layer, normal(3))


def test_a_bias_gradient_that_is_reduced_later_is_right():
    def layer(comm, x, w, b):
        return comm.reduce_scatter(x @ w, "x") + b

    def check(fault):
        return sp.check_spmd(
            lambda x, w, b: x @ w + b,
            layer,
            *(normal(2, 4), Parameter(normal(4, 3), "w"), Parameter(normal(3), "b")),
            in_layouts=[COLUMNS, ROWS, None],
            out_layouts=[ROWS],
            optimizer=lambda params: nn.Momentum(params, 0.1, 0.9),
            sync=None if fault else lambda comm, g: g | {"b": comm.all_reduce(g["b"], "x")},
            steps=3,
        )

    caught(check, "gradient of b at step 1")
