import contextlib
import gc
import threading
import traceback

import greenlet
import numpy as np
import pytest

import simparallel as sp
from simparallel import Tensor, ops

MESH, FOUR, TWO = sp.Mesh(dp=2, tp=3), sp.Mesh(x=4), sp.Mesh(x=2)


def results(function, mesh=FOUR):
    return [np.asarray(x).tolist() for x in sp.spmd(function, mesh)]


def test_a_rank_knows_its_place():
    found = sp.spmd(lambda c: (c.rank, c.index("tp"), c.size("tp"), c.ranks("dp")), MESH)
    assert found[4] == (4, 1, 3, (1, 4))


@pytest.mark.parametrize(
    ("op", "low", "high"),
    [("sum", 6, 15), ("mean", 2, 5), ("max", 3, 6), ("min", 1, 4), ("prod", 6, 120)],
)
def test_all_reduce_reduces_within_each_group(op, low, high):
    assert results(lambda c: c.all_reduce(c.rank + 1, "tp", op=op), MESH) == [low] * 3 + [high] * 3


def test_a_group_is_an_axis_a_tuple_of_axes_or_a_list_of_ranks():
    assert results(lambda c: c.all_gather([c.rank], ("tp", "dp")), MESH)[0] == [0, 3, 1, 4, 2, 5]

    def halves(comm):
        return comm.all_gather([comm.rank], [3, 0] if comm.rank in (0, 3) else (1, 2))

    assert results(halves) == [[3, 0], [1, 2], [1, 2], [3, 0]]


def test_an_axis_meets_the_list_of_its_ranks():
    assert results(lambda c: c.all_reduce(1, "x" if c.rank else [0, 1]), TWO) == [2, 2]


def test_a_mesh_may_skip_ranks():
    mesh = sp.Mesh(x=2, ranks=[5, 2])
    assert results(lambda c: [c.rank, *c.all_gather([c.rank], "x")], mesh) == [[2, 5, 2], [5, 5, 2]]


def test_reduce_scatter_and_all_to_all_deal_out_equal_or_given_shares():
    def data(comm):
        return np.arange(4) + 10 * comm.rank

    assert results(lambda c: c.reduce_scatter(data(c)), TWO) == [[10, 12], [14, 16]]
    assert results(lambda c: c.reduce_scatter(data(c), sizes=(4, 0)), TWO) == [[10, 12, 14, 16], []]
    assert results(lambda c: c.all_to_all(data(c)), TWO) == [[0, 1, 10, 11], [2, 3, 12, 13]]
    turned = results(lambda c: c.all_to_all(data(c)[None], "x", 1, 0, sizes=(1, 3)), TWO)
    assert turned == [[[0], [10]], [[1, 2, 3], [11, 12, 13]]]


def test_an_uneven_gather_takes_empty_shards():
    found = results(lambda c: c.all_gather(np.full(c.rank, c.rank), uneven=True))
    assert found == [[1, 2, 2, 3, 3, 3]] * 4


def test_broadcast_counts_its_root_within_the_group():
    found = results(lambda c: c.broadcast(c.rank if c.index("tp") == 2 else None, "tp", 2), MESH)
    assert found == [2, 2, 2, 5, 5, 5]


def test_messages_arrive_in_order_and_by_tag():
    def talk(comm):
        if comm.rank:
            return [comm.recv(0, tag=7), comm.recv(0), comm.recv(0)]
        buffer = np.array(1)
        comm.send(buffer, 1, wait=False)
        buffer += 1
        comm.send(buffer, 1, wait=False)
        comm.send(3, 1, tag=7)
        return []

    assert results(talk, TWO) == [[], [3, 1, 2]]


@pytest.mark.parametrize("size", [1, 2, 5])
def test_a_ring_turns_when_its_sends_do_not_wait(size):
    def turn(comm):
        comm.send(comm.rank, (comm.rank + 1) % size, "x", wait=False)
        return comm.recv((comm.rank - 1) % size, "x")

    assert results(turn, sp.Mesh(x=size)) == [size - 1, *range(size - 1)]


def test_each_rank_owns_what_it_receives():
    def bump(comm):
        total = comm.all_reduce(np.ones(1))
        total += comm.rank
        comm.barrier()
        return total

    assert results(bump) == [[4], [5], [6], [7]]


def test_ranks_take_turns_in_a_fixed_order():
    log = []

    def talk(comm):
        log.append(comm.rank)
        comm.barrier("dp")
        log.append(comm.rank)

    sp.spmd(talk, MESH)
    assert log == [*range(6), *range(6)]


X = np.ones(4)
HANGS = {
    "call": (
        lambda c: c.all_gather(X) if c.rank == 2 else c.all_reduce(X),
        "Ranks 0 and 2 disagree: one calls all_reduce and the other all_gather",
    ),
    "shape": (
        lambda c: c.all_reduce(X[: c.rank + 1]),
        r"shapes in all_reduce are \(1,\) and \(2,\)",
    ),
    "gathered shape": (lambda c: c.all_gather(X[: c.rank + 1]), "uneven=True allows that"),
    "dtype": (lambda c: c.all_reduce(X.astype("f4" if c.rank else "f8")), "float64 and float32"),
    "op": (lambda c: c.all_reduce(X, op="max" if c.rank else "sum"), "op='sum'.*op='max'"),
    "root": (lambda c: c.broadcast(X, root=c.rank), "from rank 0.*from rank 1"),
    "shape at a broadcast": (
        lambda c: c.broadcast(X[: c.rank] if c.rank else None, root=1),
        "Ranks 1 and 2 disagree",
    ),
    "group": (
        lambda c: c.all_reduce(X, [0, 1] if c.rank == 0 else None),
        "cycle: 0 -> 1 -> 0. They name different groups.*over ranks 0-1 .*over ranks 0-3",
    ),
    "absent": (lambda c: c.rank < 3 and c.barrier(), "rank 3 returned without calling it"),
    "sends": (lambda c: c.send(X, (c.rank + 1) % 4), "0 -> 1 -> 2 -> 3 -> 0.*wait=False"),
    "recvs": (lambda c: c.recv((c.rank + 1) % 4), "cycle.*rank 3: waiting in recv.. from rank 0"),
    "never sent": (lambda c: c.rank or c.recv(1), "rank 1 returned without sending it"),
    "never received": (lambda c: c.rank or c.send(X, 1), "rank 1 returned without receiving it"),
    "left in the mail": (
        lambda c: c.rank or c.send(X, 1, wait=False),
        r"never received.*rank 0: unreceived send\(float64\[4\]\) to rank 1",
    ),
    "tag": (
        lambda c: c.recv(0, tag=1) if c.rank == 1 else c.rank or c.send(X, 1),
        r"cycle.*recv\(tag=1\)",
    ),
}


@pytest.mark.parametrize(("function", "message"), HANGS.values(), ids=HANGS)
def test_what_would_hang_is_explained_with_each_ranks_line(function, message):
    with pytest.raises(sp.CollectiveError, match=f"(?s){message}") as raised:
        sp.spmd(function, FOUR)
    assert f"at test_comm.py:{function.__code__.co_firstlineno}" in str(raised.value)


def test_a_message_about_a_thousand_ranks_is_short_and_the_collector_is_as_it_was():
    threshold = gc.get_threshold()
    with pytest.raises(sp.CollectiveError) as raised:
        sp.spmd(lambda c: c.recv((c.rank + 1) % 1000), sp.Mesh(x=1000))
    assert len(str(raised.value)) < 2000
    assert gc.get_threshold() == threshold


def suspended_ranks():
    return {x for x in gc.get_objects() if type(x) is greenlet.greenlet and x and x.parent}


@pytest.mark.parametrize("kind", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_surfaces_with_its_rank_and_leaves_nothing_running(kind):
    cleaned, threads = [], threading.active_count()
    earlier = suspended_ranks()  # a rank that refuses to end stays for good

    def fail_on_two(comm):
        try:
            comm.barrier()
            if comm.rank == 2:
                raise kind("oops")
            comm.barrier()
        finally:
            cleaned.append(comm.rank)
            if comm.rank != 2:
                comm.barrier()

    with pytest.raises(kind) as raised:
        sp.spmd(fail_on_two, FOUR)
    assert raised.value.__notes__ == ["Raised on rank 2 of Mesh(x=4)."]
    assert traceback.extract_tb(raised.tb)[-1].name == "fail_on_two"
    assert (cleaned, threading.active_count()) == ([2, 0, 1, 3], threads)
    assert suspended_ranks() == earlier


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda c: c.all_reduce(X, "y"), ValueError, "has no axis 'y'"),
        (lambda c: c.all_reduce(X, ("x", "x")), ValueError, "'x' is used twice"),
        (lambda c: c.all_reduce(X, [1, 2]), ValueError, "Rank 0 is not in the group"),
        (lambda c: c.all_reduce(X, [0, 0]), ValueError, "lists a rank twice"),
        (lambda c: c.all_reduce(X, [0, 9]), ValueError, "lacks the group's rank 9"),
        (lambda c: c.all_reduce(X, op="avg"), ValueError, "op must be one of"),
        (lambda c: c.all_reduce(X > 0), TypeError, "Booleans"),
        (lambda c: c.all_reduce([[1], [2, 3]]), ValueError, "ragged"),
        (lambda c: c.all_reduce("text"), TypeError, "but is str"),
        (lambda c: c.all_gather(X, dim=1), IndexError, "dim=1 is out of range"),
        (lambda c: c.reduce_scatter(X[:3]), ValueError, "4 ranks do not divide"),
        (lambda c: c.reduce_scatter(X, sizes=(1, 1, 1, 2)), ValueError, "add up to"),
        (lambda c: c.all_to_all(X, sizes=(4, 0, 0, 0)), sp.Unsupported, "uneven all_to_all"),
        (lambda c: c.send(X, 4), ValueError, "to=4 is not a rank"),
        (lambda c: c.recv(-1, "x"), ValueError, "source=-1 is not a place"),
        (lambda c: (yield c.barrier()), TypeError, "no yield"),
        (lambda c: c.broadcast(None), ValueError, "root of this broadcast"),
    ],
)
def test_a_bad_argument_is_named(function, error, message):
    with pytest.raises(error, match=message):
        sp.spmd(function, FOUR)


def test_a_comm_does_not_outlive_its_run():
    comm = sp.spmd(lambda comm: comm, TWO)[0]
    with pytest.raises(RuntimeError, match="while it runs"):
        comm.barrier()


def test_a_tensor_comes_back_as_a_tensor_of_its_dtype():
    total = sp.spmd(lambda c: c.all_reduce(Tensor([1.5, c.rank], sp.float16)), FOUR)[1]
    assert (type(total), total.dtype, total.asnumpy().tolist()) == (Tensor, sp.float16, [6, 6])


def test_a_rank_can_take_its_own_gradient_through_a_collective():
    def gradient(comm):
        def loss(x):
            whole = comm.sum_gradient(comm.all_gather(x))
            return whole * whole * (comm.rank + 1.0)

        return ops.GradOperation()(loss)(Tensor([comm.rank + 1.0]))

    # The ranks' losses add up to (1 + 2) * sum(x ** 2).
    assert results(gradient, TWO) == [[6], [12]]


def test_a_second_derivative_through_a_collective_is_refused():
    def gradient(comm):
        first = ops.GradOperation()(lambda x: comm.all_reduce(x * x))
        return ops.GradOperation()(first)(Tensor([1.0]))

    with pytest.raises(sp.Unsupported, match="second derivative through all_reduce"):
        sp.spmd(gradient, TWO)


@pytest.mark.parametrize("value", [np.int8(100), np.float16(60000)])
def test_a_mean_does_not_overflow_where_the_sum_would(value):
    assert results(lambda c: c.all_reduce(value, op="mean")) == [value] * 4


def test_no_rank_can_write_to_an_argument_that_all_share():
    def spoil(comm, weights):
        weights["w"][0] += 1

    weights, log = {"w": np.zeros(1)}, []
    with pytest.raises(ValueError, match="read-only"):
        sp.spmd(spoil, TWO, weights)
    sp.spmd(lambda comm, log: log.append(comm.rank), TWO, log)
    assert (weights["w"].flags.writeable, log) == (True, [0, 1])


def test_an_empty_list_of_ranks_is_no_group():
    with pytest.raises(ValueError, match=r"Rank 0 is not in the group that it names, \[\]"):
        sp.spmd(lambda c: c.all_reduce(1, []), TWO)


def test_a_rank_that_retries_after_any_exception_does_not_hang():
    def retry(comm):
        while comm.rank == 0:
            with contextlib.suppress(BaseException):
                return comm.barrier()

    with pytest.raises(sp.CollectiveError, match="rank 1 returned"):
        sp.spmd(retry, TWO)
