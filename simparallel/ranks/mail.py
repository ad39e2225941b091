"""Pairs sends with receives."""

from __future__ import annotations

from collections import defaultdict, deque
from typing import Any

from simparallel.ranks.posts import ANY, Post

# Channel, sender, receiver and tag.
_Route = tuple[str, int, int, Any]


class Mail:
    """The messages that have not met. Those on one route meet first come, first served."""

    def __init__(self) -> None:
        self._sends: dict[_Route, deque[Post]] = {}
        self._recvs: dict[_Route, deque[Post]] = {}
        # A rank's ordered messages with one peer, in batches. Only the first batch can meet.
        self._lanes: dict[tuple[str, int, int], deque[list[Post]]] = defaultdict(deque)

    def add(self, post: Post) -> list[tuple[Post, Post]]:
        """The pairs of a send and its receive that this message completes."""
        if post.request.ordered:
            lane = self._lanes[_lane(post)]
            if lane and post.batch is not None and lane[-1][0].batch == post.batch:
                lane[-1].append(post)
            else:
                lane.append([post])
            if len(lane) > 1:
                return []
        pairs, offered = [], deque([post])
        while offered:
            if pair := self._meet(offered.popleft()):
                pairs.append(pair)
                for end in pair:
                    offered.extend(self._unblocked_by(end))
        return pairs

    def unmet(self) -> list[Post]:
        """Every message that has no partner yet."""
        posts = [post for queue in (*self._sends.values(), *self._recvs.values()) for post in queue]
        for lane in self._lanes.values():
            posts += [post for batch in list(lane)[1:] for post in batch]
        return sorted(posts, key=lambda post: (post.rank, post.serial))

    def _meet(self, post: Post) -> tuple[Post, Post] | None:
        request = post.request
        tag = 0 if request.ordered else request.tag
        if request.kind == "send":
            route = request.channel, post.rank, request.peer, tag
            anyone = request.channel, ANY, request.peer, tag
            if recv := _take(self._recvs, route) or _take(self._recvs, anyone):
                return post, recv
            self._sends.setdefault(route, deque()).append(post)
            return None
        route = request.channel, request.peer, post.rank, tag
        if request.peer == ANY:
            fitting = [x for x in self._sends if (x[0], ANY, *x[2:]) == route]
            send = _take(self._sends, fitting[0]) if fitting else None
        else:
            send = _take(self._sends, route)
        if send:
            return send, post
        self._recvs.setdefault(route, deque()).append(post)
        return None

    def _unblocked_by(self, met: Post) -> list[Post]:
        """The next batch of a lane, if this message was the last of the one before it."""
        if not met.request.ordered:
            return []
        lane = self._lanes[_lane(met)]
        lane[0].remove(met)
        if lane[0]:
            return []
        lane.popleft()
        return list(lane[0]) if lane else []


def _lane(post: Post) -> tuple[str, int, int]:
    return post.request.channel, post.rank, post.request.peer


def _take(queues: dict[_Route, deque[Post]], route: _Route) -> Post | None:
    if route not in queues:
        return None
    post = queues[route].popleft()
    if not queues[route]:
        del queues[route]
    return post
