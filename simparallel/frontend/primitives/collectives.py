"""MindSpore's hand-written collectives, with its gradients.

They run on a script's ranks, and in `sp.spmd` and `sp.check_spmd`. Elsewhere they can be planned.
"""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from simparallel.arguments import one_of, whole_number
from simparallel.dtypes import checked
from simparallel.errors import CollectiveError, Unsupported
from simparallel.frontend.communication import GlobalComm, for_comm, get_group_size, require_name
from simparallel.frontend.primitive import Primitive
from simparallel.graph import Spec, Value
from simparallel.host.sites import show_site, user_site
from simparallel.host.types import Shape
from simparallel.ranks.wire import dimension, shares
from simparallel.tracing.comm import Comm, arrival, running, with_local_gradient
from simparallel.tracing.tensor import Tensor, lift, traced
from simparallel.tracing.tracer import Tracer

__all__ = [
    "AllGather",
    "AllReduce",
    "AlltoAll",
    "Broadcast",
    "NeighborExchange",
    "ReduceOp",
    "ReduceScatter",
]

_WORLD = GlobalComm.WORLD_COMM_GROUP


class ReduceOp:
    """The reductions of AllReduce and ReduceScatter."""

    SUM, MAX, MIN, PROD = "sum", "max", "min", "prod"


class _Collective(Primitive):
    def __init__(self, group: str = _WORLD) -> None:
        self.group = require_name(group)

    def shard(self, in_strategy: Any = None, out_strategy: Any = None) -> NoReturn:
        """A hand-written collective acts on one rank's tensors, so it takes no strategy."""
        raise Unsupported(f"A strategy for {self.name} is not supported.")

    def _trace(self, tracer: Tracer, x: Any) -> Any:  # type: ignore[override]
        x = self._tensor(x)
        shape, comm = self._shape(x.shape), running.get()
        if comm is None:
            return self._planned(tracer, x, Spec(shape, x.dtype))
        return self._run(comm, x, for_comm(self.group))

    def _shape(self, shape: Shape) -> Shape:
        return shape

    def _run(self, comm: Comm, x: Tensor, group: Any) -> Any:
        raise Unsupported(f"{self.name} cannot be run.")

    def _tensor(self, x: Any) -> Tensor:
        if not isinstance(x, Tensor | np.ndarray):
            raise TypeError(f"{self.name} needs a tensor, not {type(x).__name__}.")
        return x if isinstance(x, Tensor) else Tensor(x)

    def _tuple(self, xs: Any) -> list[Tensor]:
        if not isinstance(xs, tuple):
            raise TypeError(f"{self.name} needs a tuple of tensors, not {type(xs).__name__}.")
        return list(map(self._tensor, xs))

    def _planned(self, tracer: Tracer, x: Tensor | None, spec: Spec) -> Tensor:
        """A result that has a shape and no data, because there are no other ranks to ask."""
        graph, sent = tracer.graph, None if x is None else lift(x, tracer)

        def load() -> NoReturn:
            raise Unsupported(
                f"A hand-written {self.name} runs once per rank, in a graph that is not sharded: "
                "only in sp.spmd, sp.check_spmd or `simparallel run`."
            )

        def gradient(dout: Value | None) -> Value | None:
            if sent is None:
                return None
            return arrival(graph, self.name, dout, Spec(sent.shape, sent.dtype), load, None)

        graph.site = user_site()
        return traced(arrival(graph, self.name, sent, spec, load, gradient), tracer)


class _Reduction(_Collective):
    def __init__(self, op: str = ReduceOp.SUM, group: str = _WORLD) -> None:
        super().__init__(group)
        if not isinstance(op, str):
            raise TypeError(f"{self.name}'s op must be a string, not {op!r}.")
        one_of("op", op, (ReduceOp.SUM, ReduceOp.MAX, ReduceOp.MIN, ReduceOp.PROD))
        self.op = op


class AllReduce(_Reduction):
    """The group's reduction on every member. Upstream gradients are summed over the group too."""

    def _run(self, comm: Comm, x: Tensor, group: Any) -> Any:
        if self.op in (ReduceOp.MAX, ReduceOp.MIN):
            # As in MindSpore, ranks that tie each get the whole gradient.
            total = with_local_gradient(
                comm,
                "all_reduce",
                x,
                forward=lambda data: comm.all_reduce(data, group, self.op),
                backward=lambda data, result, upstream: np.where(data == result, upstream, 0),
            )
        else:
            total = comm.all_reduce(x, group, self.op)
        return comm.sum_gradient(total, group)


class ReduceScatter(_Reduction):
    """This rank's rows of the group's reduction."""

    def _shape(self, shape: Shape) -> Shape:
        return (shares(shape, dimension(0, shape), get_group_size(self.group), None)[0], *shape[1:])

    def _run(self, comm: Comm, x: Tensor, group: Any) -> Any:
        return comm.reduce_scatter(x, group, 0, self.op)


class AllGather(_Collective):
    """The members' rows, joined. Upstream gradients are summed over the group."""

    def _shape(self, shape: Shape) -> Shape:
        return (shape[dimension(0, shape)] * get_group_size(self.group), *shape[1:])

    def _run(self, comm: Comm, x: Tensor, group: Any) -> Any:
        return comm.sum_gradient(comm.all_gather(x, group), group)


class AlltoAll(_Collective):
    """Splits along `split_dim`, sends each member a piece, and joins along `concat_dim`."""

    def __init__(
        self, split_count: int, split_dim: int, concat_dim: int, group: str = _WORLD
    ) -> None:
        super().__init__(group)
        self.split_count = whole_number(split_count, "split_count")
        self.split_dim = whole_number(split_dim, "split_dim")
        self.concat_dim = whole_number(concat_dim, "concat_dim")

    def _shape(self, shape: Shape) -> Shape:
        count, sizes = get_group_size(self.group), list(shape)
        if self.split_count != count:
            raise ValueError(f"split_count is {self.split_count}, but the group has {count} ranks.")
        divided = dimension(self.split_dim, shape, "split_dim")
        joined = dimension(self.concat_dim, shape, "concat_dim")
        sizes[divided] = shares(shape, divided, count, None)[0]
        sizes[joined] *= count
        return tuple(sizes)

    def _run(self, comm: Comm, x: Tensor, group: Any) -> Any:
        return comm.all_to_all(x, group, self.split_dim, self.concat_dim)


class Broadcast(_Collective):
    """Gives every member the root's tuple of tensors. Each rank keeps its own upstream gradient."""

    def __init__(self, root_rank: int, group: str = _WORLD) -> None:
        super().__init__(group)
        self.root_rank = whole_number(root_rank, "root_rank")

    def _trace(self, tracer: Tracer, x: Any) -> Any:  # type: ignore[override]
        return tuple([_Collective._trace(self, tracer, item) for item in self._tuple(x)])

    def _run(self, comm: Comm, x: Tensor, group: Any) -> Any:
        return with_local_gradient(
            comm,
            self.name,
            x,
            forward=lambda data: comm.broadcast(data, comm.ranks(group), self.root_rank),
            backward=lambda data, result, upstream: upstream,
        )


class NeighborExchange(_Collective):
    """Sends a tuple of tensors to `send_rank_ids`, and returns one from `recv_rank_ids`."""

    def __init__(
        self,
        send_rank_ids: list[int],
        recv_rank_ids: list[int],
        recv_shapes: tuple[list[int], ...],
        send_shapes: tuple[list[int], ...],
        recv_type: Any,
        group: str = _WORLD,
    ) -> None:
        # As in MindSpore, these are validated when the network is compiled.
        self.send_rank_ids, self.recv_rank_ids = send_rank_ids, recv_rank_ids
        self.send_shapes, self.recv_shapes = send_shapes, recv_shapes
        self.recv_type, self.group = recv_type, group

    def _trace(self, tracer: Tracer, x: Any = ()) -> Any:  # type: ignore[override]
        sends = _peers("send", self.send_rank_ids, self.send_shapes)
        recvs = _peers("recv", self.recv_rank_ids, self.recv_shapes)
        if not isinstance(self.recv_type, np.dtype):
            raise TypeError(
                f"recv_type must be a dtype such as sp.float32, not {self.recv_type!r}."
            )
        require_name(self.group)
        tensors, comm = self._tuple(x), running.get()
        given, declared = [x.shape for x in tensors], [shape for _, shape in sends]
        if given != declared:
            raise ValueError(f"{self.name}'s send_shapes are {declared}, but it is given {given}.")
        specs = [Spec(shape, checked(self.recv_type)) for _, shape in recvs]
        if comm is None:
            for tensor in tensors:
                self._planned(tracer, tensor, Spec(tensor.shape, tensor.dtype))
            return tuple([self._planned(tracer, None, spec) for spec in specs])
        group = for_comm(self.group)
        for tensor, (peer, _) in zip(tensors, sends):
            comm.send(tensor, peer, group, wait=False)
        results = tuple([comm.recv(peer, group) for peer, _ in recvs])
        for result, spec, (peer, _) in zip(results, specs, recvs):
            if (result.shape, result.dtype) != spec:
                raise CollectiveError(
                    f"{self.name}{show_site(user_site())} expects {spec.dtype}{list(spec.shape)} "
                    f"from rank {peer}, which sent {result.dtype}{list(result.shape)}."
                )
        return results


def _peers(side: str, ranks: Any, shapes: Any) -> list[tuple[int, Shape]]:
    def ints(items: Any) -> bool:
        return isinstance(items, list) and all(type(item) is int for item in items)

    if not ints(ranks):
        raise TypeError(f"{side}_rank_ids must be a list of ints, not {ranks!r}.")
    if not isinstance(shapes, tuple) or not all(map(ints, shapes)):
        raise TypeError(f"{side}_shapes must be a tuple of lists of ints, not {shapes!r}.")
    if len(ranks) != len(shapes):
        raise ValueError(f"There are {len(ranks)} {side}_rank_ids and {len(shapes)} {side}_shapes.")
    return list(zip(ranks, map(tuple, shapes)))
