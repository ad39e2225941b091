"""A `Comm` for a rank that is a process of its own. Its calls meet in the host."""

from __future__ import annotations

import io
import pickle
from typing import Any

import numpy as np

from simparallel.bus import SimulatedBus
from simparallel.host.types import Array
from simparallel.layout.mesh import Mesh
from simparallel.ranks.forked.frames import user_sites
from simparallel.ranks.forked.link import Link
from simparallel.ranks.matching import Match
from simparallel.ranks.posts import Post, Request
from simparallel.ranks.scheduler import Scheduler


class Line(Scheduler):
    """Posts over a link, which carries flat bytes. All members' arrays have one shape."""

    def __init__(self, link: Link) -> None:
        super().__init__(Mesh(world=link.ranks), SimulatedBus(link.ranks))
        self.link, self.serials = link, link.serials

    def post(self, post: Post, data: Array | None) -> tuple[Array | None, Match]:
        request = post.request
        if post.group is None:
            return self._message(post, data)
        match = tuple([post._replace(rank=rank) for rank in post.group.ranks])
        if data is None:
            self._meet(post, None)
            return None, match
        count, pieces = len(match), [data]
        if request.sizes:
            pieces = np.split(data, count, request.divided)
            each = (pieces[0].size,) * count
            post = post._replace(request=request._replace(sizes=each))
            if request.kind == "all_to_all":
                post = post._replace(splits=(each, each))
        if request.op == "mean":
            post = post._replace(request=post.request._replace(op="avg"))
        flat = self._meet(post, np.stack(pieces).reshape(-1).view(np.uint8))
        if flat is None:  # the root of a broadcast
            return data, match
        received = flat.view(data.dtype).reshape(-1, *pieces[0].shape)
        if request.joined < 0:
            return received[0, ...], match
        return np.concatenate(list(received), request.joined), match

    def _message(self, post: Post, data: Array | None) -> tuple[Array | None, Match]:
        """A receiver knows nothing of what will come, so the sender's post travels too."""
        envelope = post._replace(shape=None, dtype=np.dtype(np.uint8))
        if post.request.kind == "send":
            self._meet(envelope, _packed((post, data)))
            return None, ()
        sent, data = pickle.load(_unpacked(self._meet(envelope, None)))
        return data, (sent, post)

    def exchange(self, data: Array, ranks: tuple[int, ...], splits: Any) -> Array:
        """An uneven all_to_all. `splits` counts the elements for each member, and from each."""
        post = self._own(Request("all_to_all"))
        post = post._replace(group=self.group(ranks), dtype=data.dtype, splits=splits)
        received = self._meet(post, np.ascontiguousarray(data).reshape(-1).view(np.uint8))
        assert received is not None
        return received.view(data.dtype)

    def meet(self, kind: str, tag: str) -> None:
        """Wait for all ranks, which must say the same."""
        self._meet(self._own(Request(kind, tag=tag)), None)

    def gather(self, item: Any) -> list[Any]:
        """Every rank's item, in the order of the ranks."""
        file = _unpacked(self._meet(self._own(Request("all_gather")), _packed(item)))
        return [pickle.load(file) for _ in self.everyone.ranks]

    def _own(self, request: Request) -> Post:
        rank, serial, dtype = self.link.rank, next(self.serials), np.dtype(np.uint8)
        site, *callers = user_sites()
        post = Post(rank, serial, request, self.everyone, None, dtype, "array", site, "forward")
        return post._replace(callers=tuple(callers))

    def _meet(self, post: Post, data: Array | None) -> Array | None:
        self.link.post(post, data)
        if not post.request.wait:
            return None
        self.link.wait([post.serial])
        return self.link.take(post.serial).data


def _packed(item: Any) -> Array:
    return np.frombuffer(pickle.dumps(item, pickle.HIGHEST_PROTOCOL), np.uint8)


def _unpacked(data: Array | None) -> io.BytesIO:
    assert data is not None
    return io.BytesIO(data.tobytes())
