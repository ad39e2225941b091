"""What the ranks of a run have sent to each other. Its size does not grow with the steps."""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from simparallel.bus import Event
from simparallel.ranks.matching import Match
from simparallel.ranks.posts import Post, Site

_RECENT = 256


class Origin(NamedTuple):
    """The calls of one kind from one line, in groups of one size."""

    kind: str
    site: Site
    phase: str
    members: int


@dataclass
class Log:
    """`calls` and `bytes` count by origin, and `flows` the bytes by the ranks that share them.

    `recent` has the last matches. After a fault, `stands` has each rank's call or other state.
    """

    ranks: int
    calls: Counter[Origin] = field(default_factory=Counter)
    bytes: Counter[Origin] = field(default_factory=Counter)
    flows: Counter[tuple[str, tuple[int, ...]]] = field(default_factory=Counter)
    recent: deque[Match] = field(default_factory=lambda: deque(maxlen=_RECENT))
    stands: dict[int, Post | str] = field(default_factory=dict)

    @property
    def total(self) -> int:
        """The calls that met, apart from those that only set a group up."""
        return sum(n for origin, n in self.calls.items() if origin.kind != "init_process_group")

    def add(self, match: Match, event: Event | None) -> None:
        first = match[0]
        kind, root = first.request.kind, first.request.peer
        origin = Origin(kind, first.site, first.phase, len(match))
        self.calls[origin] += 1
        self.recent.append(match)
        if event is None:
            return
        self.bytes[origin] += event.bytes
        ranks = tuple(post.rank for post in match)
        if kind == "all_to_all":
            for post in match:
                assert post.splits
                for receiver, count in zip(ranks, post.splits[0]):
                    if count and receiver != post.rank:
                        self.flows["from", (post.rank, receiver)] += count * post.dtype.itemsize
        elif kind == "send":
            self.flows["from", ranks] += event.bytes
        elif root >= 0:
            direction = "to" if kind in ("reduce", "gather") else "from"
            self.flows[direction, (root, *[x for x in ranks if x != root])] += event.bytes
        else:
            self.flows["among", ranks] += event.bytes
