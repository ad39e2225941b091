"""What a rank and its host say to each other. A rank reports, and stands until it is resumed."""

from __future__ import annotations

from typing import Any, NamedTuple

from simparallel.host.types import Array
from simparallel.ranks.posts import Post, Site


class Waits(NamedTuple):
    """Resume me when these posts have matched. With `threads`, another thread may yet post.

    A rank is `spent` once it has taken the steps that were asked for, and need not be resumed.
    """

    serials: tuple[int, ...]
    threads: bool
    spent: bool


class Pauses(NamedTuple):
    """Resume me after the others have had a round."""

    sites: tuple[Site, ...]


class WantsTurn(NamedTuple):
    """Resume me while no other rank runs."""


class Asks(NamedTuple):
    """Resume me when this service has an answer. `doing` describes the wait, for a report."""

    service: str
    question: Any
    doing: str


class Returned(NamedTuple):
    """My function has ended, with this packed result, or was `halted` after its steps."""

    result: bytes
    halted: bool = False


class Failed(NamedTuple):
    """What went wrong, worded to follow the rank's name, and the packed exception if any."""

    text: str
    error: bytes | None = None


class Stuck(NamedTuple):
    """Where I am, now that the host has interrupted me."""

    sites: tuple[Site, ...]


State = Waits | Pauses | WantsTurn | Asks | Returned | Failed | Stuck


class Report(NamedTuple):
    """The calls that a rank has made since its last report, with their data, and its state."""

    posts: list[tuple[Post, Array | None]]
    state: State


class Delivery(NamedTuple):
    """A call's result, flat, and for a receive the rank that sent it."""

    data: Array | None
    sender: int = -1


class Resume(NamedTuple):
    """The results of calls by their serials, and the answer if the rank asked."""

    deliveries: dict[int, Delivery]
    answer: Any = None
