"""Runs each hosted rank as a greenlet, in rounds, so that the order is fixed and nothing can hang.

In a round every rank that can go on does, lowest first, until it posts a call or ends. The
processes then swap their news, all match it alike, and the bus carries the matches' data.
"""

from __future__ import annotations

import contextlib
import contextvars
import gc
import itertools
import pickle
import sys
import traceback
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
from greenlet import GreenletExit, getcurrent, greenlet

from simparallel.bus import Bus, Collective, Shards
from simparallel.bus.mpi import MpiBus
from simparallel.errors import CollectiveError
from simparallel.host.buffers import frozen
from simparallel.host.sites import show_site
from simparallel.host.types import Array
from simparallel.layout import Piece, Route
from simparallel.layout.mesh import Mesh
from simparallel.ranks.matching import Match, Matcher
from simparallel.ranks.posts import Ended, Group, Post
from simparallel.ranks.torch_state import TorchState

_OBJECTS_PER_RANK = 64
# A rank that catches this many GreenletExits retries in a loop with a bare `except`. It is kept
# suspended for good, because freeing a greenlet would resume it.
_MOST_REFUSALS = 1000
_abandoned: list[greenlet] = []


class Scheduler:
    """One run of a function on the ranks of `mesh` that `bus` hosts."""

    def __init__(self, mesh: Mesh, bus: Bus) -> None:
        self.mesh, self.bus = mesh, bus
        self.serials = itertools.count()
        self.everyone = Group(tuple(sorted(mesh.ranks)))
        self._groups = {self.everyone.ranks: self.everyone}
        self._along: dict[tuple[str, ...], dict[int, Group]] = {}
        self._tasks: dict[int, greenlet] = {}
        self._news: list[Post | Ended] = []
        self._data: dict[tuple[int, int], Array | None] = {}
        self._torch = TorchState()
        self._closed, self._refusals = False, Counter[int]()

    def group(self, ranks: tuple[int, ...]) -> Group:
        if ranks not in self._groups:
            self._groups[ranks] = Group(ranks)
        return self._groups[ranks]

    def group_along(self, axes: tuple[str, ...], rank: int) -> Group:
        if axes not in self._along:
            groups = map(self.group, self.mesh.groups(axes))
            self._along[axes] = {member: group for group in groups for member in group.ranks}
        return self._along[axes][rank]

    def post(self, post: Post, data: Array | None) -> tuple[Array | None, Match]:
        """Called by a rank: its read-only result and the posts that met, once they have."""
        if getcurrent() is not self._tasks.get(post.rank):
            raise RuntimeError(
                f"The comm of rank {post.rank} serves only that rank's function, on its own "
                "thread, while it runs."
            )
        if self._closed:
            self._refusals[post.rank] += 1
            if self._refusals[post.rank] > _MOST_REFUSALS:
                _abandoned.append(getcurrent())
                self._main.switch()
            raise GreenletExit
        if "torch" not in sys.modules:
            return self._post(post, data)
        with self._torch.set_aside():
            return self._post(post, data)

    def _post(self, post: Post, data: Array | None) -> tuple[Array | None, Match]:
        self._news.append(post)
        self._data[post.rank, post.serial] = data
        if not post.request.wait:
            return None, ()
        reply: tuple[Array | None, Match] = self._main.switch()
        return reply

    def run(self, function: Callable[[int], Any]) -> list[Any]:
        """Every rank's result, from the lowest rank to the highest."""
        self._main, matcher = getcurrent(), Matcher(self.mesh.ranks)
        results: dict[int, Any] = {}
        ready: dict[int, Any] = {r: r for r in self.everyone.ranks if r in self.bus.hosted}
        for rank in ready:
            self._tasks[rank] = task = greenlet(function)
            task.gr_context = contextvars.copy_context()
        # A round keeps a few dozen objects alive per rank. Collecting more often than that would
        # walk over all of them many times a round, and free none.
        young, *older = gc.get_threshold()
        if patient := 0 < young < _OBJECTS_PER_RANK * len(ready):
            gc.set_threshold(_OBJECTS_PER_RANK * len(ready), *older)
        try:
            while True:
                failure = self._advance(ready, results)
                news = [item for items in self._share(self._news) for item in items]
                self._news = []
                if failure:
                    raise failure
                for item in news:
                    if isinstance(item, Ended) and item.failure:
                        raise CollectiveError(f"Rank {item.rank} failed:\n{item.failure}")
                if not (matches := matcher.feed(news)):
                    break
                ready = self._carry(matches)
        finally:
            if patient:
                gc.set_threshold(young, *older)
            self._close()
        for others in self._share(results):
            results = results | others
        return [results[rank] for rank in self.everyone.ranks]

    def _share(self, item: Any) -> list[Any]:
        """Every process's item. This, and the bus, are all that cross processes."""
        if not isinstance(self.bus, MpiBus):
            return [item]
        with self.bus.together():  # a result that cannot be pickled fails every process
            packed = pickle.dumps(item)
        return list(map(pickle.loads, self.bus.world.gather(packed)))

    def _advance(self, ready: dict[int, Any], results: dict[int, Any]) -> BaseException | None:
        for rank in sorted(ready):
            task = self._tasks[rank]
            try:
                result = task.switch(ready[rank])
            except BaseException as error:
                note = f"Raised on rank {rank} of {self.mesh}."
                error.__notes__ = [*getattr(error, "__notes__", ()), note]
                self._news.append(Ended(rank, "".join(traceback.format_exception(error))))
                return error
            if task.dead:
                self._torch.restore()
                results[rank] = result
                self._news.append(Ended(rank))
        return None

    def _close(self) -> None:
        """Unwind the ranks that still wait. What their clean-up raises would hide the cause."""
        self._closed = True
        for task in self._tasks.values():
            if not task.dead:
                with contextlib.suppress(Exception):
                    task.throw()
        self._torch.restore()
        self._tasks.clear()
        self._data.clear()

    def _carry(self, matches: list[Match]) -> dict[int, Any]:
        """The reply to each hosted rank that waited. Groups that make one call go together."""
        batches: dict[Any, list[Match]] = {}
        for number, match in enumerate(matches):
            first = match[0]
            key = (first.request, first.shape, first.dtype, first.site, first.phase)
            batches.setdefault(key if first.group else number, []).append(match)
        replies = {}
        for batch in batches.values():
            first, shards = batch[0][0], self._collect(batch)
            if first.request.kind != "barrier":
                cause = first.request.kind + show_site(first.site), first.phase
                shards = self.bus.run(_collective(batch), shards, cause)
            for match in batch:
                for post in match:
                    if post.request.wait and post.rank in self._tasks:
                        replies[post.rank] = shards[post.rank], match
        return replies

    def _collect(self, batch: list[Match]) -> Shards:
        shards: list[Any] = [None] * self.bus.devices
        for match in batch:
            for post in reversed(match):  # a rank may receive from itself
                shards[post.rank] = self._data.pop((post.rank, post.serial), None)
            if match[0].request.kind == "broadcast":  # the bus expects an array from every member
                root = next(post for post in match if post.rank == post.request.peer)
                blank = frozen(np.zeros(root.shape or (), root.dtype))
                for post in match:
                    if post.shape is None and post.rank in self._tasks:
                        shards[post.rank] = blank
        return shards


def _collective(batch: list[Match]) -> Collective:
    first = batch[0][0]
    request = first.request
    if request.kind == "send":
        assert first.shape is not None
        box = tuple(slice(0, size) for size in first.shape)
        route = Route(request.peer, 0, first.shape, (Piece(first.rank, box, box),))
        return Collective("send_recv", ((first.rank, request.peer),), routes=(route,))
    groups = [tuple([post.rank for post in match]) for match in batch]
    if request.kind == "broadcast":
        groups = [
            (request.peer, *[rank for rank in group if rank != request.peer]) for group in groups
        ]
    bounds = (0, *itertools.accumulate(request.sizes)) if request.sizes else ()
    reduction = "sum" if request.op in ("", "mean") else request.op
    return Collective(
        request.kind, tuple(groups), reduction, request.joined, request.divided, bounds
    )
