"""Runs a function on forked ranks in rounds, so that a run repeats and nothing can hang.

In a round every rank that can go on does, until it has to wait. Only then are the round's calls
matched, in rank order, so it does not matter how many ranks ran at once.
"""

from __future__ import annotations

import pickle
import textwrap
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from simparallel.bus import SimulatedBus
from simparallel.errors import CollectiveError, RankError
from simparallel.host.types import Array
from simparallel.layout.names import show_ranks
from simparallel.ranks.forked import carrying, messages
from simparallel.ranks.forked.crew import Crew
from simparallel.ranks.forked.log import Log
from simparallel.ranks.forked.messages import Delivery, Report, Resume
from simparallel.ranks.matching import Match, Matcher
from simparallel.ranks.posts import Ended, Post, show_sites

# Seconds that a rank may run without a call.
TIME_LIMIT = 60.0
# Seconds that ranks' other threads have to end a standstill.
_THREADS_GRACE = 1.0
# Seconds that ranks may poll before the services are asked to give way.
_PATIENCE = 2.0
_HALTED = messages.Returned(pickle.dumps(None), halted=True)


class Service(ABC):
    """Answers ranks' questions in the host."""

    @abstractmethod
    def hear(self, rank: int, question: Any) -> None: ...

    @abstractmethod
    def answers(self) -> dict[int, Any]:
        """The answers that are ready, by rank. Each is given once."""

    def see(self, match: Match, data: Sequence[Array | None]) -> None:  # noqa: B027
        """A match is about to be carried."""

    def lose(self, rank: int, why: str) -> None:  # noqa: B027
        """A process has ended. `why` is empty if it ended well."""

    def relieve(self) -> dict[int, Any]:
        """Answers that it would rather not give, now that no process can go on without one."""
        return {}


class Host:
    """One run on `ranks` processes, and on `aides` more, which only speak to the `services`.

    An aide prints nothing, has as long as all ranks together, and may fail without ending the run.
    """

    def __init__(
        self,
        ranks: int,
        *,
        limit: float = TIME_LIMIT,
        services: Mapping[str, Service] | None = None,
        muted: Iterable[int] = (),
        aides: int = 0,
    ) -> None:
        self.ranks, self.log = ranks, Log(ranks)
        self._matcher, self._bus = Matcher(range(ranks)), SimulatedBus(ranks + aides)
        self._limits = [limit] * ranks + [limit * (ranks + 1)] * aides
        self._muted = {*muted, *range(ranks, ranks + aides)}
        self._services = services or {}
        self._states: dict[int, messages.State] = {}
        self._unmatched: dict[tuple[int, int], tuple[Post, Array | None]] = {}
        self._deliveries: list[dict[int, Delivery]] = [{} for _ in self._limits]
        self._answers: dict[int, Any] = {}
        self._results: dict[int, bytes] = {}
        self._progressed = time.monotonic()

    def run(self, function: Callable[[int], Any]) -> list[Any]:
        """Each rank's result of `function(rank)`. The aides' numbers follow the ranks'."""
        with Crew(function, self._limits, self._muted, self.ranks) as crew:
            resumes = {rank: Resume({}) for rank in range(len(self._limits))}
            try:
                while len(self._results) < len(self._limits):
                    self._hear(crew.advance(resumes))
                    ready = self._ready(busy=bool(crew.running))
                    resumes = {rank: self._resume(rank) for rank in ready}
            except CollectiveError:
                self.log.stands = {**self._matcher.waiting, **self._others()}
                raise
        return [pickle.loads(self._results[rank]) for rank in range(self.ranks)]

    def _hear(self, reports: dict[int, Report]) -> None:
        news: list[Post | Ended] = []
        for rank, (posts, state) in reports.items():
            if rank in self._results:  # it was ended here
                continue
            self._states[rank] = state
            for post, data in posts:
                self._unmatched[rank, post.serial] = post, data
                news.append(post)
            if isinstance(state, messages.Returned):
                self._end(rank, state)
                news.append(Ended(rank))
            elif rank >= self.ranks and isinstance(state, messages.Failed):
                self._end(rank, why=state.text)
            elif rank >= self.ranks and isinstance(state, messages.Stuck):
                self._end(rank, why=f"reached the time limit{show_sites(state.sites)}.")
            elif isinstance(state, messages.Asks):
                self._services[state.service].hear(rank, state.question)
        self._note_waits()
        self._raise_failures()
        for match in self._matcher.match(news):
            self._carry(match)
        self._note_waits()
        for service in self._services.values():
            self._answers |= service.answers()
        if news or self._answers:
            self._progressed = time.monotonic()

    def _end(self, rank: int, state: messages.Returned = _HALTED, why: str = "") -> None:
        self._states[rank], self._results[rank] = state, state.result
        for service in self._services.values():
            service.lose(rank, why)

    def _note_waits(self) -> None:
        """Tell the matcher the first call that each rank still waits for."""
        self._matcher.waiting.clear()
        for rank, state in self._states.items():
            if isinstance(state, messages.Waits):
                for serial in state.serials:
                    if (rank, serial) in self._unmatched:
                        self._matcher.waiting[rank] = self._unmatched[rank, serial][0]
                        break

    def _carry(self, match: Match) -> None:
        data = [self._unmatched.pop((post.rank, post.serial))[1] for post in match]
        for service in self._services.values():
            service.see(match, data)
        self._bus.begin_step()
        self._bus.buffers.release()  # they are kept by size, and a script's sizes may never repeat
        for post, delivery in zip(match, carrying.carry(match, data, self._bus)):
            self._deliveries[post.rank][post.serial] = delivery
        self.log.add(match, self._bus.trace[0] if self._bus.trace else None)

    def _ready(self, *, busy: bool) -> list[int]:
        """The ranks of the next round. With `busy`, some rank still runs from the last."""
        free, pausing, threaded, turns = [], [], [], []
        for rank, state in sorted(self._states.items()):
            if isinstance(state, messages.WantsTurn):
                turns.append(rank)
            elif isinstance(state, messages.Pauses):
                pausing.append(rank)
            elif isinstance(state, messages.Waits):
                if rank not in self._matcher.waiting:
                    free.append(rank)
                elif state.threads:
                    threaded.append(rank)
            elif rank in self._answers:
                free.append(rank)
        if turns:  # aides that lag behind must first see the files as the ranks saw them
            return [rank for rank in free + turns if rank >= self.ranks] or turns[:1]
        if free or busy or len(self._results) == len(self._limits):
            return free + pausing
        return self._unstick(pausing, threaded)

    def _unstick(self, pausing: list[int], threaded: list[int]) -> list[int]:
        """The ranks to resume when none has what it waits for."""
        still = time.monotonic() - self._progressed
        if (pausing and still < _PATIENCE) or (threaded and still < _THREADS_GRACE):
            return pausing + threaded
        for service in self._services.values():
            self._answers |= service.relieve()
        if self._answers:
            self._progressed = time.monotonic()
            return list(self._answers)
        if pausing and still < self._limits[0]:
            return pausing + threaded
        if late := [rank for rank in pausing if rank < self.ranks]:
            raise self._timed_out(late)
        left = [rank for rank in self._states if rank not in self._results]
        states = [self._states[rank] for rank in range(self.ranks)]
        halted = any(isinstance(state, messages.Returned) and state.halted for state in states)
        if not all(_is_over(state, halted) for state in states):
            raise self._matcher.standstill(self._others())
        for rank in [rank for rank in left if rank < self.ranks] or left:
            self._end(rank, why="" if rank < self.ranks else "waits for another rank.")
        return []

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
        return self._matcher.error(
            f"{show_ranks(ranks).capitalize()} reached the time limit: {self._limits[0]:g} s "
            "without a call to another rank. If that is honest work, raise the limit with "
            "--timeout or timeout=.",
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
        message = headline if len(ranks) == self.ranks else self._matcher.error(headline, others)
        return RankError(str(message), ranks=tuple(ranks), error=error)


def _is_over(state: messages.State, halted: bool) -> bool:
    """Whether a rank has returned, or has taken its steps and waits for one that was halted."""
    if isinstance(state, messages.Waits):
        return halted and state.spent
    return isinstance(state, messages.Returned)
