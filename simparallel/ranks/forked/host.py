"""Runs a function on forked ranks in rounds, so that a run repeats and nothing can hang.

In a round every rank that can go on does, until it has to wait. Only then are the round's calls
matched, in rank order, so it does not matter how many ranks ran at once.
"""

from __future__ import annotations

import pickle
import textwrap
import time
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from typing import Any, Protocol

from simparallel.bus import Event, SimulatedBus
from simparallel.errors import CollectiveError, RankError
from simparallel.host.types import Array
from simparallel.layout.names import show_ranks
from simparallel.ranks.forked import carrying, messages
from simparallel.ranks.forked.crew import Crew
from simparallel.ranks.forked.messages import Delivery, Report, Resume
from simparallel.ranks.matching import Match, Matcher
from simparallel.ranks.posts import Ended, Post, show_sites

# Seconds that a rank may run without a call.
TIME_LIMIT = 60.0
# Seconds that ranks' other threads have to end a standstill.
_THREADS_GRACE = 1.0


class Service(Protocol):
    """Answers ranks' questions in the host."""

    def hear(self, rank: int, question: Any) -> None: ...

    def answers(self) -> dict[int, Any]:
        """The answers that are ready, by rank. Each is given once."""


class Host:
    """One run. `observer` is shown each match, with its event on the bus if it moved data.

    After a fault, `matcher.waiting` has the call at which each rank stood.
    """

    def __init__(
        self,
        ranks: int,
        *,
        limit: float = TIME_LIMIT,
        services: Mapping[str, Service] | None = None,
        observer: Callable[[Match, Event | None], None] | None = None,
        muted: Container[int] = (),
    ) -> None:
        self.ranks, self.matcher = ranks, Matcher(range(ranks))
        self._limit, self._muted = limit, muted
        self._services, self._observer = services or {}, observer
        self._bus = SimulatedBus(ranks)
        self._states: dict[int, messages.State] = {}
        self._unmatched: dict[tuple[int, int], tuple[Post, Array | None]] = {}
        self._deliveries: list[dict[int, Delivery]] = [{} for _ in range(ranks)]
        self._answers: dict[int, Any] = {}
        self._results: dict[int, bytes] = {}
        self._progressed = time.monotonic()

    def run(self, function: Callable[[int], Any]) -> list[Any]:
        """Each rank's result of `function(rank)`."""
        with Crew(function, self.ranks, self._limit, self._muted) as crew:
            resumes = {rank: Resume({}) for rank in range(self.ranks)}
            while len(self._results) < self.ranks:
                self._hear(crew.advance(resumes))
                resumes = {
                    rank: self._resume(rank) for rank in self._ready(busy=bool(crew.running))
                }
        return [pickle.loads(self._results[rank]) for rank in range(self.ranks)]

    def _hear(self, reports: dict[int, Report]) -> None:
        news: list[Post | Ended] = []
        for rank, (posts, state) in reports.items():
            self._states[rank] = state
            for post, data in posts:
                self._unmatched[rank, post.serial] = post, data
                news.append(post)
            if isinstance(state, messages.Returned):
                self._results[rank] = state.result
                news.append(Ended(rank))
            elif isinstance(state, messages.Asks):
                self._services[state.service].hear(rank, state.question)
        self._note_waits()
        self._raise_failures()
        for match in self.matcher.match(news):
            self._carry(match)
        self._note_waits()
        for service in self._services.values():
            self._answers |= service.answers()
        if news or self._answers:
            self._progressed = time.monotonic()

    def _note_waits(self) -> None:
        """Tell the matcher the first call that each rank still waits for."""
        self.matcher.waiting.clear()
        for rank, state in self._states.items():
            if isinstance(state, messages.Waits):
                for serial in state.serials:
                    if (rank, serial) in self._unmatched:
                        self.matcher.waiting[rank] = self._unmatched[rank, serial][0]
                        break

    def _carry(self, match: Match) -> None:
        data = [self._unmatched.pop((post.rank, post.serial))[1] for post in match]
        self._bus.begin_step()
        for post, delivery in zip(match, carrying.carry(match, data, self._bus)):
            self._deliveries[post.rank][post.serial] = delivery
        if self._observer:
            self._observer(match, self._bus.trace[0] if self._bus.trace else None)

    def _ready(self, *, busy: bool) -> list[int]:
        """The ranks of the next round. With `busy`, some rank still runs from the last."""
        free, pausing, threaded = [], [], []
        for rank, state in sorted(self._states.items()):
            if isinstance(state, messages.WantsTurn):
                return [rank]
            if isinstance(state, messages.Pauses):
                pausing.append(rank)
            elif isinstance(state, messages.Waits):
                if rank not in self.matcher.waiting:
                    free.append(rank)
                elif state.threads:
                    threaded.append(rank)
            elif rank in self._answers:
                free.append(rank)
        if free or busy or len(self._results) == self.ranks:
            return free + pausing
        still = time.monotonic() - self._progressed
        if pausing and still > self._limit:
            raise self._timed_out(pausing)
        if pausing or (threaded and still < _THREADS_GRACE):
            return pausing + threaded
        raise self.matcher.standstill(self._others())

    def _resume(self, rank: int) -> Resume:
        del self._states[rank]
        deliveries, self._deliveries[rank] = self._deliveries[rank], {}
        return Resume(deliveries, self._answers.pop(rank, None))

    def _others(self) -> dict[int, str]:
        """What the ranks do that wait in no call and have not returned."""
        doing = {rank: "running" for rank in range(self.ranks) if rank not in self._states}
        for rank, state in self._states.items():
            if isinstance(state, messages.Asks):
                doing[rank] = state.doing
            elif isinstance(state, messages.Pauses | messages.Stuck):
                doing[rank] = "running" + show_sites(state.sites)
            elif isinstance(state, messages.Failed):
                doing[rank] = "failed"
            elif isinstance(state, messages.Returned):
                doing[rank] = "returned"
        return doing

    def _timed_out(self, ranks: list[int]) -> CollectiveError:
        return self.matcher.error(
            f"{show_ranks(ranks).capitalize()} reached the time limit: {self._limit:g} s without "
            "a call to another rank. If that is honest work, raise the limit with --timeout or "
            "timeout=.",
            self._others(),
        )

    def _raise_failures(self) -> None:
        failed: dict[str, list[int]] = {}
        stuck, packed = [], None
        for rank, state in sorted(self._states.items()):
            if isinstance(state, messages.Failed):
                packed = packed if failed else state.error
                failed.setdefault(state.text, []).append(rank)
            elif isinstance(state, messages.Stuck):
                stuck.append(rank)
        if failed:
            raise self._failure(failed, packed)
        if stuck:
            raise self._timed_out(stuck)

    def _failure(self, failed: dict[str, list[int]], packed: bytes | None) -> RankError:
        """The first failure in full, and the last line of a few others."""
        (text, ranks), *rest = failed.items()
        first, _, details = text.partition("\n")
        headline = f"{show_ranks(ranks).capitalize()} {first}"
        if details:
            headline += "\n" + textwrap.indent(details, "    ")
        others = self._others()
        for text, members in rest:
            others |= dict.fromkeys(members, "failed: " + text.splitlines()[-1])
        error = None
        with suppress(Exception):  # the text says all, if the parent cannot rebuild the exception
            error = pickle.loads(packed) if packed else None
        message = headline if len(ranks) == self.ranks else self.matcher.error(headline, others)
        return RankError(str(message), ranks=tuple(ranks), error=error)
