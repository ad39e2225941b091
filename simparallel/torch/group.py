"""The process group that stands in for NCCL's and Gloo's."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from simparallel.errors import Unsupported
from simparallel.ranks.posts import ANY, Request
from simparallel.torch import flights, sparse, store
from simparallel.torch.communicator import Communicator
from simparallel.torch.flights import Flight
from simparallel.torch.work import Work

NAME = "simparallel"
# A list of tensors, or the one tensor that the short forms of a group's methods take.
Tensors = Any


def _collective(method: Callable[..., Work]) -> Any:
    """Hide a method from modes and the compiler, and give it plain tensors."""

    @torch.compiler.disable
    @functools.wraps(method)
    def call(self: Group, *args: Any, **kwargs: Any) -> Work:
        with torch._C.DisableTorchFunction():
            return method(self, *_plain(args), **kwargs)

    return call


def _plain(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return [_plain(part) for part in item]
    if isinstance(item, AsyncCollectiveTensor):
        return item.trigger_wait()
    if isinstance(item, Tensor) and (item.is_meta or hasattr(item, "__tensor_flatten__")):
        kind = "meta tensor" if item.is_meta else type(item).__name__
        raise Unsupported(f"A collective takes a tensor that has memory of its own, not a {kind}.")
    return item


def _one(tensors: Tensors) -> Any:
    """The only entry of a list that has one for each of the process's devices."""
    if not isinstance(tensors, list):
        return tensors
    if len(tensors) != 1:
        raise Unsupported(f"A collective on {len(tensors)} devices of one rank is not supported.")
    return tensors[0]


def _list(tensors: Tensors) -> list[Tensor]:
    """A list of tensors, which the long forms wrap in another."""
    return _one(tensors) if tensors and isinstance(tensors[0], list) else tensors


def _reduction(options: Any) -> tuple[str, float | None]:
    """The operation's name, and the factor of a scaled sum."""
    op = getattr(options, "reduceOp", options)
    if op is None:
        return "sum", None
    name = getattr(op, "op", op).name.lower()
    if name == "premul_sum":
        return name, float(op.__getstate__()[1])
    return "prod" if name == "product" else name, None


class Group(dist.ProcessGroup):
    """Torch's C++ and its Python both call these methods, under several spellings."""

    supports_splitting = supports_coalescing = supports_time_estimate = False

    def __init__(self, communicator: Communicator) -> None:
        super().__init__(communicator.me, len(communicator.group.ranks))
        self._comm, self._members = communicator, communicator.group.ranks
        self._name = self._description = ""
        self._monitored = itertools.count()

    def _is_asynchronous(self, options: Any) -> bool:
        return getattr(options, "asyncOp", True) or self._comm.coalesced is not None

    def _call(
        self, request: Request, options: Any, *sides: Sequence[Tensor], **more: Any
    ) -> Flight:
        return self._comm.call(request, *sides, asynchronous=self._is_asynchronous(options), **more)

    def _work(self, calls: Sequence[Flight], result: Sequence[Any], options: Any = None) -> Work:
        if self._comm.coalesced is not None:  # `_end_coalescing` gives their handle
            return Work([], result)
        work = Work(calls, result, self._members)
        if not self._is_asynchronous(options):
            work.wait()
        return work

    def _root(self, options: Any) -> int:
        root = getattr(options, "rootRank", options) or 0
        return self._member(root, "root")

    def _member(self, index: int, role: str) -> int:
        if not 0 <= index < len(self._members):
            raise ValueError(f"There is no {role} {index} in a group of {self.size()} ranks.")
        return self._members[index]

    def _require_parts(self, kind: str, parts: Sequence[Tensor], own: Tensor, even: bool) -> None:
        """A list has a tensor for each member, and this rank's is the size of its own tensor."""
        if len(parts) != self.size():
            raise ValueError(f"{kind} needs a list of {self.size()} tensors, not {len(parts)}.")
        for index, part in enumerate(parts):
            if (even or index == self.rank()) and part.numel() != own.numel():
                raise ValueError(
                    f"Tensor {index} in the list of {kind} has shape {tuple(part.shape)}, and "
                    f"this rank's own has shape {tuple(own.shape)}."
                )

    def _require_whole(self, kind: str, whole: Tensor, own: Tensor) -> None:
        if whole.numel() != own.numel() * self.size():
            raise ValueError(
                f"{kind} over {self.size()} ranks needs {self.size()} times the elements of a "
                f"rank's tensor {tuple(own.shape)}, and has a tensor of shape {tuple(whole.shape)}."
            )

    @_collective
    def allreduce(self, tensors: Tensors, opts: Any = None, op: Any = None) -> Work:
        tensor = _one(tensors)
        if tensor.is_sparse:
            return sparse.all_reduce(self._comm, tensor, _reduction(opts or op)[0])
        return self.allreduce_coalesced([tensor], opts or op)  # type: ignore[no-any-return]

    @_collective
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        op, factor = _reduction(opts)
        request = Request("all_reduce", op)
        calls = [self._call(request, opts, [x], [x], model=x, factor=factor) for x in tensors]
        return self._work(calls, tensors, opts)

    @_collective
    def reduce(self, tensors: Tensors, opts: Any = None, op: Any = None) -> Work:
        tensor, root = _one(tensors), self._root(opts)
        name, factor = _reduction(op if isinstance(opts, int) else opts)
        outputs = [tensor] if root == self._members[self.rank()] else []
        request = Request("reduce", name, peer=root)
        call = self._call(request, opts, [tensor], outputs, model=tensor, factor=factor)
        return self._work([call], [tensor], opts)

    @_collective
    def broadcast(self, tensors: Tensors, opts: Any = None, root: int | None = None) -> Work:
        tensor, source = _one(tensors), self._root(opts or root)
        sides = ([tensor], []) if source == self._members[self.rank()] else ([], [tensor])
        call = self._call(Request("broadcast", peer=source), opts, *sides, model=tensor)
        return self._work([call], [tensor], opts)

    def _all_gather(self, parts: list[Tensor], own: Tensor, options: Any) -> Flight:
        self._require_parts("all_gather", parts, own, even=False)
        sizes = tuple(part.numel() for part in parts)
        model = own if len(set(sizes)) == 1 else None
        request = Request("all_gather", sizes=() if model is not None else sizes)
        return self._call(request, options, [own], parts, model=model, copied=parts)

    @_collective
    def allgather(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        parts = _list(outputs)
        return self._work([self._all_gather(parts, _one(inputs), opts)], parts, opts)

    @_collective
    def allgather_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        if any(len(parts) != len(inputs) for parts in outputs):
            raise ValueError(f"all_gather_coalesced needs {len(inputs)} outputs for each rank.")
        calls = [
            self._all_gather([parts[index] for parts in outputs], own, opts)
            for index, own in enumerate(inputs)
        ]
        return self._work(calls, [part for parts in outputs for part in parts], opts)

    @_collective
    def all_gather_single_coalesced(self, wholes: Tensors, owns: Tensors, opts: Any = None) -> Work:
        calls = []
        for whole, own in zip(wholes, owns, strict=True):
            self._require_whole("all_gather", whole, own)
            calls.append(self._call(Request("all_gather"), opts, [own], [whole], model=own))
        return self._work(calls, wholes, opts)

    def all_gather_single(self, whole: Tensor, own: Tensor, opts: Any = None) -> Any:
        return self.all_gather_single_coalesced([whole], [own], opts)

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced

    def _reduce_scatter(
        self, own: Tensor, inputs: list[Tensor], sizes: tuple[int, ...], options: Any, **more: Any
    ) -> Flight:
        op, factor = _reduction(options)
        request = Request("reduce_scatter", op, sizes=sizes)
        model = own if len(set(sizes)) == 1 else None
        return self._call(request, options, inputs, [own], model=model, factor=factor, **more)

    @_collective
    def reduce_scatter(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        own, parts = _one(outputs), _list(inputs)
        self._require_parts("reduce_scatter", parts, own, even=False)
        sizes = tuple(part.numel() for part in parts)
        return self._work(
            [self._reduce_scatter(own, parts, sizes, opts, copied=parts)], [own], opts
        )

    @_collective
    def reduce_scatter_single_coalesced(
        self, owns: Tensors, wholes: Tensors, opts: Any = None
    ) -> Work:
        calls = []
        for own, whole in zip(owns, wholes, strict=True):
            self._require_whole("reduce_scatter", whole, own)
            calls.append(self._reduce_scatter(own, [whole], (own.numel(),) * self.size(), opts))
        return self._work(calls, owns, opts)

    def reduce_scatter_single(self, own: Tensor, whole: Tensor, opts: Any = None) -> Any:
        return self.reduce_scatter_single_coalesced([own], [whole], opts)

    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    @_collective
    def gather(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        parts, own, root = _list(outputs), _one(inputs), self._root(opts)
        if root == self._members[self.rank()]:
            self._require_parts("gather", parts, own, even=True)
        call = self._call(Request("gather", peer=root), opts, [own], parts, model=own)
        return self._work([call], parts, opts)

    @_collective
    def scatter(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        own, parts, root = _one(outputs), _list(inputs), self._root(opts)
        if root == self._members[self.rank()]:
            self._require_parts("scatter", parts, own, even=True)
        call = self._call(Request("scatter", peer=root), opts, parts, [own], model=own)
        return self._work([call], [own], opts)

    @_collective
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        if not len(inputs) == len(outputs) == self.size():
            raise ValueError(f"all_to_all needs two lists of {self.size()} tensors.")
        splits = tuple(x.numel() for x in inputs), tuple(x.numel() for x in outputs)
        call = self._call(Request("all_to_all"), opts, inputs, outputs, splits=splits)
        return self._work([call], outputs, opts)

    @_collective
    def all_to_all_single(
        self, output: Tensor, source: Tensor, received: list[int], sent: list[int], opts: Any = None
    ) -> Work:
        splits = self._splits(source, sent, "input"), self._splits(output, received, "output")
        call = self._call(Request("all_to_all"), opts, [source], [output], splits=splits)
        return self._work([call], [output], opts)

    alltoall_base = all_to_all_single

    def _splits(self, tensor: Tensor, rows: list[int], side: str) -> tuple[int, ...]:
        """The elements for each member, given the rows."""
        rows = [int(count) for count in rows] or [len(tensor) // self.size()] * self.size()
        if len(rows) != self.size() or sum(rows) != len(tensor) or min(rows) < 0:
            raise RuntimeError(
                f"The {side} splits {rows} of all_to_all do not divide {len(tensor)} rows among "
                f"{self.size()} ranks."
            )
        return tuple(count * math.prod(tensor.shape[1:]) for count in rows)

    @_collective
    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        request = Request("send", peer=self._member(peer, "destination"), tag=tag)
        return self._work([self._call(request, None, tensors, model=_one(tensors))], tensors)

    @_collective
    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        request = Request("recv", peer=self._member(peer, "source"), tag=tag)
        return self._work([self._call(request, None, [], tensors, model=_one(tensors))], tensors)

    @_collective
    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        if self._comm.is_nccl:
            raise RuntimeError("NCCL cannot receive from any rank. Give recv a src.")
        request = Request("recv", peer=ANY, tag=tag)
        return self._work([self._call(request, None, [], tensors, model=_one(tensors))], tensors)

    @_collective
    def barrier(self, opts: Any = None) -> Work:
        """On either backend it also completes the group's earlier collectives."""
        self._call(Request("barrier"), opts)
        calls = [flight for flight in flights.pending if flight.post.group == self._comm.group]
        return self._work(calls, [], opts)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """It raises where a barrier would hang, in the words that scripts look for."""
        name = f"{self._comm.group} barrier {next(self._monitored)}"
        absent = store.find_absent(name, self.rank(), self.size(), timeout)
        if absent and self.rank():
            raise RuntimeError(
                f"Rank {self.rank()} successfully reached monitoredBarrier. Others did not."
            )
        if absent:
            who = f"Ranks {', '.join(map(str, absent))}" if wait_all_ranks else f"Rank {absent[0]}"
            raise RuntimeError(f"{who} failed to pass monitoredBarrier.")
        self.barrier().wait()

    def _start_coalescing(self, device: torch.device) -> None:
        self._comm.coalesced = []

    def _end_coalescing(self, device: torch.device) -> Work:
        calls, self._comm.coalesced = self._comm.coalesced, None
        return Work(calls or [])

    def getBackendName(self) -> str:
        """Not "gloo" or "nccl", for which DDP's logger would ask for the C++ backend."""
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]

    def _get_backend(self, device: torch.device) -> Group:
        return self

    def _get_backend_name(self) -> str:
        return "nccl" if self._comm.is_nccl else "gloo"

    name = _get_backend_name

    def _set_default_timeout(self, timeout: Any) -> None:
        """The host sees a deadlock at once, so no call needs a timeout."""

    set_timeout = _set_default_timeout
