"""Every fault of communication is reported at once, with its ranks and lines."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import simparallel as sp
from simparallel.torch import run


def skips(rank):
    if rank != 2:
        dist.all_reduce(torch.ones(2))


def reorders(rank):
    calls = [lambda: dist.all_reduce(torch.ones(2)), lambda: dist.broadcast(torch.ones(2), 0)]
    for call in calls[:: -1 if rank == 1 else 1]:
        call()


def crosses_groups(rank):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups[:: -1 if rank else 1]:
        dist.barrier(group)


def sends_in_a_ring(rank):
    dist.send(torch.ones(1), (rank + 1) % 3)
    dist.recv(torch.ones(1), (rank - 1) % 3)


def splits(rank):
    dist.all_to_all_single(torch.ones(3), torch.ones(3), [1, 1, 1], [rank, 1, 2 - rank])


def reads_early(rank):
    work = dist.all_reduce(x := torch.ones(2), async_op=True)
    x[1:].sum()
    work.wait()


def writes_early(rank):
    work = dist.all_gather_single(torch.ones(6), x := torch.ones(2), async_op=True)
    x.add_(1)
    work.wait()


def writes_through_numpy(rank):
    array = (x := torch.ones(2)).numpy()
    work = dist.all_reduce(x, async_op=True)
    array[0] = 3
    work.wait()


def posts_twice(rank):
    x = torch.ones(2)
    for work in [dist.all_reduce(x, async_op=True) for _ in range(2)]:
        work.wait()


def leaves(how):
    def function(rank):
        if rank == 1:
            how()
        dist.barrier()

    return function


def waits_for_a_key(rank):
    dist.TCPStore("localhost", 1).get("never")


FAULTS = [
    (skips, r"rank 2 returned without calling it.\n  ranks 0-1: waiting in all_reduce.*\.py:\d+"),
    (reorders, "one calls all_reduce and the other broadcast"),
    (lambda rank: dist.all_reduce(torch.ones(2 + rank // 2)), r"shapes .* \(2,\) and \(3,\)"),
    (lambda rank: dist.all_reduce(torch.ones((3, 2) if rank else (2, 3))), "shapes"),
    (
        lambda rank: dist.all_reduce(torch.ones(2).to(torch.half if rank else torch.bfloat16)),
        "dtypes",
    ),
    (
        lambda rank: dist.all_reduce(
            torch.ones(2), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM
        ),
        "sum and max",
    ),
    (lambda rank: dist.broadcast(torch.ones(2), rank), "the roots are 0 and 1"),
    (crosses_groups, "They name different groups"),
    (sends_in_a_ring, "cycle: 0 -> 1 -> 2 -> 0"),
    (splits, "rank 0 sends 0 elements to rank 0, which expects 1"),
    (reads_early, "read its buffer with sum"),
    (writes_early, "wrote its buffer with add_"),
    (writes_through_numpy, "changed its buffer"),
    (posts_twice, "passed its buffer to all_reduce"),
    (
        lambda: dist.barrier(async_op=True) and None,
        "Ranks 0-2 ended with a call that was never waited for",
    ),
    (lambda: dist.all_reduce(torch.ones(2, 3).T), "non-contiguous tensor"),
    (leaves(lambda: os._exit(7)), "Rank 1 exited with status 7.\n  ranks 0, 2: waiting in barrier"),
    (leaves(lambda: os.kill(os.getpid(), signal.SIGKILL)), r"Rank 1 died of signal 9 \(SIGKILL\)"),
    (waits_for_a_key, r"ranks 0-2: waiting for the keys \['never'\]"),
]


@pytest.mark.parametrize(("function", "report"), FAULTS)
def test_a_fault_is_reported(function, report):
    with pytest.raises(sp.CollectiveError, match=report):
        run(function, ranks=3)


def test_a_rank_cannot_swallow_its_fault():
    def function():
        try:
            dist.broadcast(torch.ones(4)[::2], 0)
        except BaseException:
            return "went on"

    with pytest.raises(sp.CollectiveError, match="non-contiguous"):
        run(function, ranks=2)


@pytest.mark.parametrize("idle", [lambda: None, lambda: time.sleep(0.01)])
def test_a_rank_that_spins_meets_the_time_limit(idle):
    def function(rank):
        while rank == 1:
            idle()
        dist.barrier()

    with pytest.raises(sp.CollectiveError, match=r"(?s)Rank 1 reached the time limit: 2 s.*py:\d+"):
        run(function, ranks=2, timeout=2)


def swap(rank, batched):
    x, y = torch.full((2,), float(rank)), torch.empty(2)
    calls = [dist.P2POp(dist.isend, x, 1 - rank), dist.P2POp(dist.irecv, y, 1 - rank)]
    works = dist.batch_isend_irecv(calls) if batched else [c.op(c.tensor, c.peer) for c in calls]
    for work in works:
        work.wait()
    return y.tolist()


def test_nccl_runs_a_pairs_messages_in_order_unless_they_are_batched():
    swapped = [[1, 1], [0, 0]]
    assert run(lambda rank: swap(rank, False), ranks=2, backend="gloo") == swapped
    assert run(lambda rank: swap(rank, True), ranks=2, backend="nccl") == swapped
    with pytest.raises(sp.CollectiveError, match="unless they share a batch_isend_irecv"):
        run(lambda rank: swap(rank, False), ranks=2, backend="nccl")


def tagged(rank):
    buffers = {tag: torch.tensor([tag * (1 - rank)]) for tag in ((1, 2) if rank else (2, 1))}
    call = dist.irecv if rank else dist.isend
    for work in [call(x, 1 - rank, tag=tag) for tag, x in buffers.items()]:
        work.wait()
    return {tag: x.item() for tag, x in buffers.items()}


def test_only_gloo_honours_tags():
    assert run(tagged, ranks=2)[1] == {1: 1, 2: 2}
    with pytest.raises(sp.CollectiveError, match="NCCL ignores tags"):
        run(tagged, ranks=2, backend="nccl")


def test_on_nccl_a_wait_completes_the_calls_before_it():
    def function():
        x, y = torch.ones(1), torch.ones(1)
        dist.all_reduce(x, async_op=True)
        dist.all_reduce(x, async_op=True)
        dist.all_reduce(y)
        return x.item()

    assert run(function, ranks=2, backend="nccl") == [4, 4]


def test_what_does_not_use_a_buffers_values_is_no_fault():
    def function():
        flat = torch.ones(2, 4)
        work = dist.all_reduce(flat[0, :2], async_op=True)
        flat[:, 2:] *= 3
        flat[1] = torch.zeros_like(flat[0]) + flat.view(-1).shape[0]
        while not work.is_completed():
            pass
        return flat.tolist()

    assert run(function, ranks=2)[0] == [[2, 2, 3, 3], [8, 8, 8, 8]]


def test_a_fault_can_be_injected_into_the_bus():
    def function():
        dist.all_reduce(x := torch.ones(1))
        return x.item()

    with sp.inject_fault("drop", collective="all_reduce") as injection:
        assert run(function, ranks=3) == [2, 2, 2]
    assert injection.event.groups == ((0, 1, 2),)


def test_a_monitored_barrier_names_the_absent_rank():
    def function(rank):
        dist.monitored_barrier()
        if rank != 1:
            dist.monitored_barrier()

    with pytest.raises(RuntimeError, match="Rank 1 failed to pass monitoredBarrier"):
        run(function, ranks=3)
