"""Matches posts with each other, and explains those that can never match.

It sees no data and runs nothing, so every process that is fed the same posts decides the same.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from simparallel.errors import CollectiveError
from simparallel.layout.names import show_ranks
from simparallel.ranks.posts import Ended, Group, Post

# A group's posts in its order, or a send and its recv.
Match = tuple[Post, ...]
_MOST_LINES = 16


class Matcher:
    def __init__(self, ranks: Sequence[int]) -> None:
        self.ranks = ranks
        self.waiting: dict[int, Post] = {}
        self.returned: set[int] = set()
        self._gathering: dict[Group, list[Post]] = {}
        # Sends that no one has received yet, by (sender, receiver, tag).
        self._mail: dict[tuple[int, int, Any], deque[Post]] = {}

    def feed(self, news: Iterable[Post | Ended]) -> list[Match]:
        """The matches that a round's news completes. Every rank has by now posted or ended.

        None are left only when all ranks have returned; any other standstill raises.
        """
        posts = []
        for item in news:
            if isinstance(item, Ended):
                self.returned.add(item.rank)
                continue
            posts.append(item)
            if item.request.wait:
                self.waiting[item.rank] = item
            if item.request.kind == "send":
                route = item.rank, item.request.peer, item.request.tag
                self._mail.setdefault(route, deque()).append(item)
        matches = [match for post in posts if (match := self._gather(post))]
        matches += [match for post in posts if (match := self._deliver(post))]
        for match in matches:
            for post in match:
                if post.request.wait:
                    self.waiting.pop(post.rank, None)
        if not matches and (self.waiting or self._mail):
            raise self._error(self._standstill())
        return matches

    def _gather(self, post: Post) -> Match | None:
        group = post.group
        if group is None:
            return None
        members = self._gathering.setdefault(group, [])
        members.append(post)
        model = members[0]
        if model.shape is None and post.shape is not None:
            members[0], members[-1] = post, model
        if problem := _disagreement(model, post):
            raise self._error(f"Ranks {model.rank} and {post.rank} disagree: {problem}.")
        if len(members) < len(group.ranks):
            return None
        del self._gathering[group]
        return tuple(sorted(members, key=lambda member: group.index[member.rank]))

    def _deliver(self, post: Post) -> Match | None:
        if post.group:
            return None
        recv = self.waiting.get(post.rank if post.request.kind == "recv" else post.request.peer)
        if recv is None or recv.request.kind != "recv":
            return None
        route = recv.request.peer, recv.rank, recv.request.tag
        if route not in self._mail:
            return None
        send = self._mail[route].popleft()
        if not self._mail[route]:
            del self._mail[route]
        del self.waiting[recv.rank]
        return send, recv

    def _standstill(self) -> str:
        if not self.waiting:
            return "A message was never received."
        for _, post in sorted(self.waiting.items()):
            if post.group and post.rank != self._gathering[post.group][0].rank:
                continue
            if absent := [rank for rank in self._awaited(post) if rank in self.returned]:
                deed = {"send": "receiving", "recv": "sending"}.get(post.request.kind, "calling")
                return (
                    f"The {post.request.kind} of rank {post.rank} can never finish: "
                    f"{show_ranks(sorted(absent))} returned without {deed} it."
                )
        seen: dict[int, int] = {}
        rank = min(self.waiting)
        while rank not in seen:
            seen[rank] = len(seen)
            rank = self._awaited(self.waiting[rank])[0]
        cycle = [*seen][seen[rank] :]
        steps = [*map(str, cycle[:8]), *["..."] * (len(cycle) > 8), str(rank)]
        text = f"Ranks wait for each other in a cycle: {' -> '.join(steps)}."
        posts = [self.waiting[rank] for rank in cycle]
        if all(post.group for post in posts):
            return f"{text} They name different groups, or list one in different orders."
        if all(post.request.kind == "send" for post in posts):
            return f"{text} A send waits for its recv, unless it is given wait=False."
        return text

    def _awaited(self, post: Post) -> list[int]:
        if post.group is None:
            return [post.request.peer]
        present = {member.rank for member in self._gathering[post.group]}
        return [rank for rank in post.group.ranks if rank not in present]

    def _error(self, headline: str) -> CollectiveError:
        states: dict[str, list[int]] = {}
        shown: dict[tuple[Any, ...], str] = {}
        for rank in sorted(self.ranks):
            state = "returned"
            if post := self.waiting.get(rank):
                if post[2:] not in shown:
                    shown[post[2:]] = f"waiting in {post}"
                state = shown[post[2:]]
            elif rank not in self.returned:
                state = "ready to go on"
            states.setdefault(state, []).append(rank)
        lines = [f"{show_ranks(ranks)}: {state}" for state, ranks in states.items()]
        unread = [post for queue in self._mail.values() for post in queue if not post.request.wait]
        lines += [f"rank {post.rank}: unreceived {post}" for post in unread]
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES:] = [f"and {len(lines) - _MOST_LINES} more"]
        return CollectiveError("\n  ".join([headline, *lines]))


def _disagreement(first: Post, second: Post) -> str:
    request = first.request
    if request.kind != second.request.kind:
        return f"one calls {request.kind} and the other {second.request.kind}"
    if first.shape is not None and second.shape is not None:
        if first.dtype != second.dtype:
            return f"their dtypes in {request.kind} are {first.dtype} and {second.dtype}"
        if first.shape != second.shape:
            dims = zip(first.shape, second.shape)
            joinable = len(first.shape) == len(second.shape) and all(
                a == b or dim == request.joined for dim, (a, b) in enumerate(dims)
            )
            if not (joinable and request.uneven):
                hint = " (uneven=True allows that)" if joinable else ""
                return f"their shapes in {request.kind} are {first.shape} and {second.shape}{hint}"
    return "" if request == second.request else f"their arguments to {request.kind} differ"
