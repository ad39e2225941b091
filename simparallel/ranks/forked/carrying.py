"""Carries the flat buffers of a match over the bus."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from simparallel.bus import Bus, Collective
from simparallel.host.buffers import frozen
from simparallel.host.sites import show_site
from simparallel.host.types import Array
from simparallel.layout import Piece, Route
from simparallel.ranks.forked import elements
from simparallel.ranks.forked.messages import Delivery
from simparallel.ranks.matching import Match

# What one rank sends to another: the sender, the receiver, and where in the sender's buffer.
_Run = tuple[int, int, range]


def carry(match: Match, data: Sequence[Array | None], bus: Bus) -> list[Delivery]:
    """The delivery to each post of a match, given each one's data.

    Buffers travel as bytes, since a pickle knows few dtypes; the posts name the real one.
    """
    first = match[0]
    kind, root = first.request.kind, first.request.peer
    if all(buffer is None for buffer in data):
        return [Delivery(None)] * len(match)
    shards: list[Any] = [None] * bus.devices
    for post, buffer in zip(match, data):
        if buffer is not None:
            shards[post.rank] = frozen(buffer.view(elements.resolved(first.dtype)))
    if kind == "broadcast":  # the bus expects an array from every member
        for post in match:
            shards[post.rank] = shards[root]
    cause = kind + show_site(first.site), first.phase
    results = bus.run(_collective(match, shards), shards, cause)
    deliveries = []
    for post in match:
        receives = {"broadcast": post.rank != root, "send": post is not first}.get(kind, True)
        if kind in ("reduce", "gather"):
            receives = post.rank == root
        result = results[post.rank].view("uint8") if receives else None
        deliveries.append(Delivery(result, first.rank))
    return deliveries


def _collective(match: Match, shards: Sequence[Array]) -> Collective:
    request = match[0].request
    kind, root = request.kind, request.peer
    ranks = tuple(post.rank for post in match)
    if kind == "send":
        return _exchange("send_recv", [(ranks[0], root, range(shards[ranks[0]].size))])
    if kind == "gather":
        return _exchange(kind, [(rank, root, range(shards[rank].size)) for rank in ranks])
    if kind == "scatter":
        sizes = [shards[root].size // len(ranks)] * len(ranks)
        return _exchange(kind, _runs(root, dict(zip(ranks, sizes))))
    if kind == "all_to_all":
        runs = []
        for post in match:
            assert post.splits
            runs += _runs(post.rank, dict(zip(ranks, post.splits[0])))
        return _exchange(kind, runs)
    if kind == "broadcast":
        ranks = (root, *[rank for rank in ranks if rank != root])
    # A mean is a sum that its receiver divides, and a scaled sum one that its senders multiply.
    reduction = "sum" if request.op in ("", "avg", "premul_sum") else request.op
    bounds = (0, *itertools.accumulate(request.sizes))
    return Collective(kind, (ranks,), reduction, joined=0, divided=0, bounds=bounds)


def _runs(sender: int, sizes: Mapping[int, int]) -> list[_Run]:
    """Consecutive runs of a sender's buffer, with the size for each receiver."""
    runs, start = [], 0
    for receiver, size in sizes.items():
        runs.append((sender, receiver, range(start, start + size)))
        start += size
    return runs


def _exchange(kind: str, runs: Sequence[_Run]) -> Collective:
    """Each receiver gets its runs one after another."""
    pieces: dict[int, list[Piece]] = {receiver: [] for _, receiver, _ in runs}
    filled = dict.fromkeys(pieces, 0)
    pairs = []
    for sender, receiver, run in runs:
        if not run:
            continue
        start = filled[receiver]
        filled[receiver] += len(run)
        source, target = slice(run.start, run.stop), slice(start, filled[receiver])
        pieces[receiver].append(Piece(sender, (source,), (target,)))
        if sender != receiver:
            pairs.append((sender, receiver))
    routes = tuple(Route(rank, rank, (filled[rank],), tuple(pieces[rank])) for rank in pieces)
    return Collective(kind, tuple(pairs), routes=routes)
