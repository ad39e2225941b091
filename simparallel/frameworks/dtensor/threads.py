"""Ranks as threads on torch's threaded process group. They live on from case to case."""

from __future__ import annotations

import contextlib
import functools
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.testing._internal.distributed import multi_threaded_pg as threaded

from simparallel.errors import TooLarge
from simparallel.frameworks.dtensor.propagation import SearchTooLong, SharedChoices
from simparallel.frameworks.framework import Crashed, Refused

_KINDS = {
    "AllReduce": "all_reduce",
    "AllGather": "all_gather",
    "ReduceScatter": "reduce_scatter",
    "AllToAll": "all_to_all",
    "AllToAllBase": "all_to_all",
}
# Ranks that use no processor for this many seconds are waiting for each other.
_STILL = 0.5
_own = threading.local()
# A rank holds it until it waits in a collective, so that ranks run one at a time.
_turn = threading.Lock()
# By sender and receiver.
_mail: dict[tuple[int, int], queue.SimpleQueue[Any]] = defaultdict(queue.SimpleQueue)


def install() -> None:
    """Give this process over to the threaded process group, and have it list its collectives."""
    threaded._install_threaded_pg()
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    start, join = threaded.ProcessLocalGroup._start_coll, threaded.Collective.join

    def listing(collective: Any, group: Any) -> Any:
        name = type(collective).__name__
        _own.collectives.add(_KINDS.get(name, name.lower()))
        return start(collective, group)

    threaded.ProcessLocalGroup._start_coll = listing
    threaded.Collective.join = _out_of_turn()(join)
    dist.batch_isend_irecv = _exchange
    threaded.ReduceScatter = ReduceScatter


@contextlib.contextmanager
def _out_of_turn() -> Iterator[None]:
    _turn.release()
    try:
        yield
    finally:
        _turn.acquire()


def _exchange(operations: list[Any]) -> list[Any]:
    """The threaded group cannot send and receive, as a convolution does for its halos."""
    _own.collectives.add("send_recv")
    rank = dist.get_rank()
    for sent in (x for x in operations if x.op is dist.isend):
        _mail[rank, sent.peer].put(sent.tensor.detach().clone())
    for wanted in (x for x in operations if x.op is dist.irecv):
        wanted.tensor.detach().copy_(_received(_mail[wanted.peer, rank]))
    return [threaded.ret_work(None)]


@_out_of_turn()
def _received(box: queue.SimpleQueue[Any]) -> Any:
    while not threaded.ProcessLocalGroup._terminate.is_set():
        with contextlib.suppress(queue.Empty):
            return box.get(timeout=_STILL / 5)
    raise SystemExit


@functools.cache
def _choices() -> SharedChoices:
    return SharedChoices()


class ReduceScatter:
    """The threaded group's own has no maximum and no minimum, which Gloo and NCCL have."""

    def __init__(self, op: Any) -> None:
        self._reduce = threaded._reduce_ops[op.op]

    @torch.no_grad()
    def work(self, data: list[Any]) -> None:
        for rank, ((output,), _) in enumerate(data):
            output.detach().copy_(self._reduce([pieces[rank] for _, (pieces,) in data]))


def collectives() -> frozenset[str]:
    """The kinds that the calling rank has taken part in, in this run."""
    return frozenset(_own.collectives)


def on_ranks(sizes: tuple[int, ...], function: Callable[[int, Any], Any]) -> list[Any]:
    """`function(rank, mesh)` on each rank of a mesh. Raises Refused, Crashed or TooLarge."""
    errors: list[BaseException] = []
    stuck = False

    def run(rank: int) -> Any:
        with _turn:
            _own.collectives = set()
            _clear_sharding_prop_cache()  # so that no case depends on an earlier one
            try:
                return None if errors else function(rank, _own.mesh)
            except SystemExit:  # how the group ends a rank that waits
                return None
            except (Exception, SearchTooLong) as error:
                errors.append(error)
                _release()

    _choices().trim()
    _mail.clear()
    pending = [thread.submit(run, rank) for rank, thread in enumerate(_threads(sizes))]
    used = time.process_time()
    while wait(pending, _STILL).not_done:
        if time.process_time() - used < _STILL / 100:
            stuck = True
            _release()
        used = time.process_time()
    threaded.ProcessLocalGroup.reset()
    if errors and isinstance(errors[0], SearchTooLong):
        raise TooLarge("DTensor would try too many placements of an operator's operands.")
    if errors:
        raise Refused(f"{type(errors[0]).__name__}: {errors[0]}")
    if stuck:
        raise Crashed("The ranks wait for each other for ever.")
    return [future.result() for future in pending]


def _release() -> None:
    with threaded.ProcessLocalGroup._coll_lock:
        threaded.ProcessLocalGroup.exception_handle(None)


@functools.cache
def _threads(sizes: tuple[int, ...]) -> list[ThreadPoolExecutor]:
    count, store = torch.Size(sizes).numel(), dist.HashStore()

    def join(rank: int) -> None:
        _own.collectives = set()
        dist.init_process_group("threaded", rank=rank, world_size=count, store=store)
        _own.mesh = init_device_mesh("cpu", sizes)

    threads = [ThreadPoolExecutor(1) for _ in range(count)]
    for joined in [thread.submit(join, rank) for rank, thread in enumerate(threads)]:
        joined.result()
    return threads
