"""A rank's line to its host."""

from __future__ import annotations

import itertools
import os
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NoReturn

from simparallel.host import memory
from simparallel.host.types import Array
from simparallel.ranks.forked import messages
from simparallel.ranks.forked.channel import Channel
from simparallel.ranks.forked.frames import user_sites
from simparallel.ranks.forked.messages import Delivery, Report, Resume, State
from simparallel.ranks.posts import Post

# `time.sleep` itself is replaced in a rank.
_sleep = time.sleep
_POLL = 0.001
# Among more ranks than this, one that stands gives back its idle memory: a fifth of a small rank's.
_CROWD = 16

# The link of this process, if it is a rank.
current: Link | None = None


class Link:
    """Posts wait here, and travel with the rank's next report."""

    def __init__(self, rank: int, ranks: int, channel: Channel) -> None:
        self.rank, self.ranks, self.channel = rank, ranks, channel
        self.serials = itertools.count()
        # Whether no other rank runs until this one next reports.
        self.alone = False
        # Whether it has taken the steps that were asked for.
        self.spent = False
        self._posts: list[tuple[Post, Array | None]] = []
        self._deliveries: dict[int, Delivery] = {}
        self._lock = threading.RLock()
        self._threaded = False

    def post(self, post: Post, data: Array | None) -> None:
        """Make a call. `data` is flat, and must not change before the next report."""
        self._threaded = self._threaded or not _on_main_thread()
        with self._lock:
            self._posts.append((post, data))

    def wait(self, serials: Iterable[int]) -> None:
        """Stand until these calls have their results."""
        serials = tuple(serials)
        while missing := tuple(x for x in serials if x not in self._deliveries):
            if self._threaded:  # to stand in the host would stop the other threads' calls
                self.pause()
            else:
                self._report(messages.Waits(missing, threading.active_count() > 1, self.spent))
            if any(serial not in self._deliveries for serial in missing):
                _sleep(_POLL)

    def has(self, serial: int) -> bool:
        return serial in self._deliveries

    def take(self, serial: int) -> Delivery:
        return self._deliveries.pop(serial)

    def pause(self) -> None:
        """Let the other ranks have a round."""
        self._report(messages.Pauses(user_sites()))

    def take_turn(self) -> None:
        """Go on when no other rank runs."""
        if not self.alone and self.ranks > 1 and _on_main_thread():
            self._report(messages.WantsTurn())
            self.alone = True

    def ask(self, service: str, question: Any, doing: str) -> Any:
        """The answer of a service of the host, once it has one."""
        return self._report(messages.Asks(service, question, doing))

    def fail(self, text: str) -> NoReturn:
        """End the run with a fault of this rank, which its code cannot catch."""
        self.leave(messages.Failed(text))

    def leave(self, state: State) -> NoReturn:
        with self._lock:
            self._send(state)
            os._exit(0)

    def _report(self, state: State) -> Any:
        with self._lock:
            self._send(state)
            self.alone = False
            return self.await_resume().answer

    def await_resume(self) -> Resume:
        try:
            resume: Resume = self.channel.receive()
        except (EOFError, OSError):  # the host is gone
            os._exit(1)
        self._deliveries.update(resume.deliveries)
        return resume

    def _send(self, state: State) -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(ValueError, AttributeError):  # the script has closed or replaced it
                stream.flush()
        posts, self._posts = self._posts, []
        self.channel.send(Report(posts, state))
        if self.ranks > _CROWD:
            del posts
            memory.give_back()


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
