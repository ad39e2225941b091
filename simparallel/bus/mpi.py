"""The bus of an MPI job. Each process hosts a block of ranks, and holds only their shards."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np

from simparallel.bus import collectives, processes, transfers
from simparallel.bus.bus import Bus, Collective, Shards
from simparallel.bus.simulated import SimulatedBus
from simparallel.host.buffers import frozen
from simparallel.host.types import Array
from simparallel.layout import Route, part

Group = tuple[int, ...]
_CHECKSUM_CHUNK = 1 << 20


class MpiBus(Bus):
    """Groups within one process go by the simulated bus, and the others by MPI's collectives."""

    def __init__(self, devices: int) -> None:
        self.world = world = processes.world()
        if devices % world.count:
            raise ValueError(
                f"{world.count} MPI processes cannot host {devices} rank{'s' * (devices > 1)} in "
                f"equal blocks. Start a number of processes that divides {devices}."
            )
        self.block = devices // world.count
        super().__init__(devices, range(world.index * self.block, (world.index + 1) * self.block))
        self.neighbours = world.on_this_machine
        self._local = SimulatedBus(devices)
        self._local.buffers = self.buffers

    def together(self) -> AbstractContextManager[None]:
        return self.world.together()

    def require_same(self, name: str, array: Array) -> None:
        checksum = zlib.crc32(repr((name, array.shape)).encode())
        flags: Any = ["external_loop", "buffered", "zerosize_ok"]
        for chunk in np.nditer(array, flags, order="C", buffersize=_CHECKSUM_CHUNK):
            checksum = zlib.crc32(np.asarray(chunk).tobytes(), checksum)
        if len(set(self.world.gather(checksum))) > 1:
            raise ValueError(
                f"The MPI processes hold different values of {name}. Each must build the same "
                "network, inputs and parameters: call sp.set_seed before making them."
            )

    def everywhere(self, shards: Shards) -> Shards:
        self.world.roll_call("gathering a tensor")
        held = [(rank, shards[rank]) for rank in self.hosted if shards[rank] is not None]
        distinct = {id(shard): shard for _, shard in held}
        places = {key: place for place, key in enumerate(distinct)}
        owners = self.world.comm.allgather([(rank, places[id(shard)]) for rank, shard in held])
        result: list[Any] = [None] * self.devices
        for pairs, arrays in zip(
            owners, transfers.all_gather(self.world.comm, [*distinct.values()])
        ):
            for rank, place in pairs:
                result[rank] = arrays[place]
        return result

    def carry(self, collective: Collective, shards: Shards) -> tuple[Shards, int]:
        result: list[Any] = [None] * self.devices
        if collective.kind == "slice":
            for group in collective.groups:
                for member, rank in enumerate(group):
                    if rank in self.hosted:
                        bounds = collective.bounds[member : member + 2]
                        (view,) = collectives.cut(shards[rank], collective.divided, bounds)
                        result[rank] = _packed(view)
            return result, 0
        self.world.roll_call(f"{collective.kind} over {collective.groups[:2]}")
        if collective.routes:
            size = self._exchange(collective.routes, shards, result)
        else:
            inside = tuple(group for group in collective.groups if self._hosts(group) == (self.me,))
            local, size = self._local.carry(replace(collective, groups=inside), list(shards))
            result = list(local)
            alike = len({self._seats(group) for group in collective.groups}) == 1
            for group in collective.groups:
                if self.me in (hosts := self._hosts(group)) and len(hosts) > 1:
                    size += self._across(collective, group, alike, shards, result)
        return result, self.world.comm.allreduce(size)

    @property
    def me(self) -> int:
        return self.world.index

    def _hosts(self, group: Group) -> tuple[int, ...]:
        return tuple(sorted({rank // self.block for rank in group}))

    def _seats(self, group: Group) -> tuple[Group, ...]:
        """For each process with members, their places in the group."""
        seats: dict[int, list[int]] = {host: [] for host in self._hosts(group)}
        for member, rank in enumerate(group):
            seats[rank // self.block].append(member)
        return tuple(map(tuple, seats.values()))

    def _across(
        self,
        collective: Collective,
        group: Group,
        alike: bool,
        shards: Shards,
        result: list[Any],
    ) -> int:
        """Fill in `result` for this process's members. Returns their share of the bytes.

        MPI does the adding only if all groups are seated `alike`: otherwise replicas would add in
        different orders. Its maximum may drop a NaN, so that is never left to it.
        """
        hosts, seats, kind = self._hosts(group), self._seats(group), collective.kind
        comm = self.world.subset(hosts)
        mine = seats[comm.rank]
        parts = [shards[group[member]] for member in mine]

        def cut(array: Array) -> list[Array]:
            return collectives.cut(array, collective.divided, collective.bounds)

        def in_order(lists: Sequence[Sequence[Array]]) -> list[Array]:
            found = {m: x for members, arrays in zip(seats, lists) for m, x in zip(members, arrays)}
            return [found[member] for member in range(len(group))]

        def join(pieces: list[Array]) -> Array:
            return frozen(np.ascontiguousarray(np.concatenate(pieces, collective.joined)))

        def fold(terms: list[Array]) -> Array:
            return _packed(collectives.reduce(terms, collective.reduction, self.buffers))

        native = alike and collective.reduction == "sum" and _has_mpi_type(parts[0].dtype)
        combine = fold if "reduce" in kind else join
        if kind == "reduce_scatter" and native:
            pieces = cut(fold(parts))
            outputs = transfers.sum_and_scatter(comm, [[pieces[m] for m in x] for x in seats])
        elif kind in ("reduce_scatter", "all_to_all"):
            rows = list(map(cut, parts))
            received = transfers.all_to_all(
                comm, [[row[to] for to in members for row in rows] for members in seats]
            )
            outputs = [
                combine(
                    in_order([x[i * len(s) : (i + 1) * len(s)] for x, s in zip(received, seats)])
                )
                for i in range(len(mine))
            ]
        elif kind == "all_reduce" and native:
            outputs = [transfers.sum_everywhere(comm, fold(parts))] * len(mine)
        elif kind == "broadcast":
            root = hosts.index(group[0] // self.block)
            whole = transfers.broadcast(comm, parts[0] if root == comm.rank else None, root)
            outputs = [whole] * len(mine)
        else:
            outputs = [combine(in_order(transfers.all_gather(comm, parts)))] * len(mine)
        for member, output in zip(mine, outputs):
            result[group[member]] = output
        if kind == "all_to_all":
            return sum(x.nbytes - cut(x)[member].nbytes for x, member in zip(parts, mine))
        if kind == "reduce_scatter":
            return sum(output.nbytes for output in outputs) * (len(group) - 1)
        return outputs[0].nbytes * (len(mine) - (0 in mine)) * (2 if kind == "all_reduce" else 1)

    def _exchange(self, routes: tuple[Route, ...], shards: Shards, result: list[Any]) -> int:
        comm = self.world.comm
        sent: list[list[Array]] = [[] for _ in range(comm.size)]
        for route in routes:
            for piece in route.pieces:
                if piece.sender in self.hosted:
                    view = part(shards[piece.sender], piece.source)
                    sent[route.receiver // self.block].append(view)
        held = [shards[rank].dtype for rank in self.hosted if shards[rank] is not None]
        dtype = next(found[0] for found in comm.allgather(held[:1]) if found)
        received, size = list(map(iter, transfers.all_to_all(comm, sent))), 0
        for route in routes:
            if route.receiver in self.hosted:
                output = self.buffers.empty(route.shape, dtype)
                for piece in route.pieces:
                    output[piece.target] = view = next(received[piece.sender // self.block])
                    size += view.nbytes * (piece.sender != route.receiver)
                result[route.receiver] = frozen(output)
        return size


def _has_mpi_type(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "fiu" and dtype.itemsize >= 4


def _packed(view: Array) -> Array:
    return view if view.flags.c_contiguous else frozen(view.copy())
