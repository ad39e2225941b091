"""Ranks as threads on torch's threaded process group. They live on from case to case."""

from __future__ import annotations

import functools
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.testing._internal.distributed import multi_threaded_pg as threaded

from simparallel.errors import TooLarge
from simparallel.frameworks.dtensor.propagation import SearchTooLong, SharedChoices
from simparallel.frameworks.dtensor.relay import Relay, wait_until
from simparallel.frameworks.framework import Crashed, Refused

_KINDS = {
    "AllReduce": "all_reduce",
    "AllGather": "all_gather",
    "ReduceScatter": "reduce_scatter",
    "AllToAll": "all_to_all",
    "AllToAllBase": "all_to_all",
}
_own = threading.local()
# By sender and receiver.
_mail: dict[tuple[int, int], deque[Any]] = defaultdict(deque)


def install() -> None:
    """Give this process over to the threaded process group, and have it list its collectives."""
    threaded._install_threaded_pg()
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    start = threaded.ProcessLocalGroup._start_coll

    def listing(collective: Any, group: Any) -> Any:
        name = type(collective).__name__
        _own.collectives.add(_KINDS.get(name, name.lower()))
        return start(collective, group)

    threaded.ProcessLocalGroup._start_coll = listing
    threaded.Collective.join = _join
    dist.batch_isend_irecv = _exchange
    threaded.ReduceScatter = ReduceScatter


def _join(meeting: Any, rank: int, data: Any) -> Any:
    """The last rank to come carries the collective out, and goes on."""
    meeting._data[rank] = data
    meeting._count += 1
    if meeting._count == meeting._world_size:
        meeting._collective.work(meeting._data)
    wait_until(lambda: meeting._count == meeting._world_size)
    return threaded.ret_work(data)


def _exchange(operations: list[Any]) -> list[Any]:
    """The threaded group cannot send and receive, as a convolution does for its halos."""
    _own.collectives.add("send_recv")
    rank = dist.get_rank()
    for sent in (x for x in operations if x.op is dist.isend):
        _mail[rank, sent.peer].append(sent.tensor.detach().clone())
    for wanted in (x for x in operations if x.op is dist.irecv):
        wanted.tensor.detach().copy_(_received(_mail[wanted.peer, rank]))
    return [threaded.ret_work(None)]


def _received(box: deque[Any]) -> Any:
    wait_until(lambda: bool(box))
    return box.popleft()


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
    results: dict[int, Any] = {}

    def run(rank: int) -> None:
        _own.collectives = set()
        _clear_sharding_prop_cache()  # so that no case depends on an earlier one
        results[rank] = function(rank, _own.mesh)

    _choices().trim()
    _mail.clear()
    error = _ranks(sizes).run(run)
    threaded.ProcessLocalGroup.reset()
    if isinstance(error, SearchTooLong):
        raise TooLarge("DTensor would try too many placements of an operator's operands.")
    if isinstance(error, Crashed):
        raise error
    if error is not None:
        raise Refused(f"{type(error).__name__}: {error}")
    return [results[rank] for rank in sorted(results)]


@functools.cache
def _ranks(sizes: tuple[int, ...]) -> Relay:
    count, store = torch.Size(sizes).numel(), dist.HashStore()

    def join(rank: int) -> None:
        _own.collectives = set()
        dist.init_process_group("threaded", rank=rank, world_size=count, store=store)
        _own.mesh = init_device_mesh("cpu", sizes)

    return Relay(count, join)
