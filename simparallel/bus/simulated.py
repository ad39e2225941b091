"""The bus that hosts every rank in this process."""

from __future__ import annotations

import numpy as np

from simparallel.bus import collectives, stacked
from simparallel.bus.bus import Bus, Collective, Shards
from simparallel.bus.collectives import Copies
from simparallel.bus.stack import Stack
from simparallel.host.buffers import frozen
from simparallel.host.threads import run_all
from simparallel.host.types import Array
from simparallel.layout import Route

# Copying this many elements takes about as long as making a view of them.
_SMALL_PIECE = 512


class SimulatedBus(Bus):
    """Groups share a result only when they contribute the very same objects."""

    def __init__(self, devices: int) -> None:
        super().__init__(devices, range(devices))

    def carry(self, collective: Collective, shards: Shards) -> tuple[Shards, int]:
        if type(shards) is Stack and (found := stacked.carry(collective, shards, self.buffers)):
            return found
        shards = list(shards)
        if collective.routes:
            return self._exchange(collective.routes, shards)
        result: list[Array | None] = [None] * self.devices
        copies = Copies(self.buffers)
        done: dict[tuple[int, ...], tuple[list[Array], int]] = {}
        total = 0
        for group in collective.groups:
            parts = [shards[rank] for rank in group]
            key = tuple(map(id, parts))
            if key not in done:
                done[key] = self._within(collective, parts, copies)
            outputs, size = done[key]
            total += size
            for rank, output in zip(group, outputs):
                result[rank] = output
        copies.finish()
        return result, total

    def _within(
        self, collective: Collective, parts: list[Array], copies: Copies
    ) -> tuple[list[Array], int]:
        """One group's results, and the bytes that its members receive."""
        kind, size, bounds = collective.kind, len(parts), collective.bounds
        joined, divided = collective.joined, collective.divided
        if kind == "slice":
            lead = (slice(None),) * divided
            views = [part[(*lead, slice(*bounds[i : i + 2]))] for i, part in enumerate(parts)]
            return [copies.packed(view) for view in views], 0
        if kind in ("all_gather", "broadcast"):
            whole = parts[0] if kind == "broadcast" else copies.join(parts, joined)
            return [whole] * size, whole.nbytes * (size - 1)
        if kind == "all_to_all":
            return _all_to_all(collective, parts, copies)
        whole = collectives.reduce(parts, collective.reduction, self.buffers)
        if kind == "all_reduce":
            return [whole] * size, 2 * whole.nbytes * (size - 1)
        if kind == "reduce":
            return [whole] * size, whole.nbytes * (size - 1)
        views = collectives.cut(whole, divided, bounds)
        return [copies.packed(view) for view in views], whole.nbytes * (size - 1)

    def _exchange(self, routes: tuple[Route, ...], shards: Shards) -> tuple[Shards, int]:
        result: list[Array | None] = [None] * self.devices
        dtype = next(shard.dtype for shard in shards if shard is not None)
        done: dict[tuple[int, ...], Array] = {}
        tasks = []
        total = 0
        for receiver, block, shape, pieces in routes:
            views = [shards[piece.sender][(*piece.source, ...)] for piece in pieces]
            total += sum([v.nbytes for v, piece in zip(views, pieces) if piece.sender != receiver])
            key = (block, *[id(shards[piece.sender]) for piece in pieces])
            if key not in done:
                done[key] = self.buffers.empty(shape, dtype)
                tasks.append((done[key], [piece.target for piece in pieces], views))
            result[receiver] = done[key]
        run_all(_paste, tasks, sum([out.size for out in done.values()]))
        return result, total


def _all_to_all(
    collective: Collective, parts: list[Array], copies: Copies
) -> tuple[list[Array], int]:
    joined, divided, bounds = collective.joined, collective.divided, collective.bounds
    if joined != divided and sum(part.size for part in parts) < _SMALL_PIECE * len(parts) ** 2:
        # One more copy of everything costs less than a view for each pair of ranks.
        shares = collectives.cut(np.concatenate(parts, joined), divided, bounds)
        outputs = [copies.packed(frozen(share)) for share in shares]
    else:
        sent = [collectives.cut(part, divided, bounds) for part in parts]
        outputs = [copies.join(pieces, joined) for pieces in zip(*sent)]
    received = 0
    for member, part in enumerate(parts):
        (kept,) = collectives.cut(part, divided, bounds[member : member + 2])
        received += part.nbytes - kept.nbytes
    return outputs, received


def _paste(out: Array, boxes: list[tuple[slice, ...]], views: list[Array]) -> None:
    for box, view in zip(boxes, views):
        out[box] = view
    frozen(out)
