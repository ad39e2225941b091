"""The host's side of the check: it passes records to the twin, and keeps the ranks in step."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from simparallel.host.types import Array
from simparallel.ranks.forked.host import Service
from simparallel.ranks.matching import Match
from simparallel.torch.declarations import Declared
from simparallel.torch.twin import records
from simparallel.torch.twin.drift import Drift
from simparallel.torch.twin.records import Digest, Findings, Record

_NO_TWIN = (
    "a reduction is missing, or each rank clips or steps by itself. If they are meant to differ, "
    "say so with declare.local."
)
_MASKS = (
    "they stay equal without dropout, so ranks that hold copies of one activation draw different "
    "masks for it. Seed them alike."
)
# A reduction of fewer elements may be a count or a loss.
_TELLING = 4


class Relay(Service):
    """`without_dropout` checks the program again with dropout off, and gives that run's relay."""

    def __init__(
        self,
        ranks: int,
        declared: Declared,
        progress: Callable[[int], None],
        without_dropout: Callable[[], Relay] | None = None,
    ) -> None:
        self.ranks, self.findings, self.drift = ranks, Findings(), Drift(ranks, declared)
        # Why the twin ended early, and the most steps that a rank has taken.
        self.twin_failure, self.steps = "", 0
        # The run with dropout off, whose findings stand for this one's.
        self.other: Relay | None = None
        self.drops: dict[int, records.Drops] = {}
        # By group, whether its members have put the same numbers into each of their reductions.
        self.alike: dict[tuple[int, ...], bool] = {}
        self._progress, self._without_dropout = progress, without_dropout
        self._queues: list[deque[Record]] = [deque() for _ in range(ranks)]
        self._counts = [0] * ranks
        self._arrays: dict[Digest, Array | None] = {}
        # The arrays of each rank's latest record, which its next one will mention again.
        self._latest: list[set[Digest]] = [set() for _ in range(ranks)]
        self._open: dict[int, Any] = {}
        self._ended: set[int] = set()

    @property
    def _has_twin(self) -> bool:
        return self.ranks not in self._ended and self.other is None

    def hear(self, rank: int, question: Any) -> None:
        self._open[rank] = question
        if isinstance(question, records.Put):
            self._put(rank, question)
        elif isinstance(question, records.Tell) and self.other is None:
            if question.findings.steps > self.findings.steps:
                self._progress(question.findings.steps)
            self.findings = question.findings
            if question.error:
                raise question.error
        elif isinstance(question, records.Drops):
            self.drops[rank] = question
            if self.other is None and self._without_dropout:
                self.other = self._without_dropout()
                alike = "copies" in self.other.findings.hazards
                self.drift.sure = set() if alike else self.other.drift.steady()

    def _put(self, rank: int, put: records.Put) -> None:
        self._counts[rank] += not put.record.last
        self.steps = max(self._counts)
        self.drift.add(rank, put.record)
        if self._has_twin:
            self._arrays |= put.arrays
            self._queues[rank].append(put.record)
        self.require_no_drift()

    def require_no_drift(self) -> None:
        """The twin compares each copy, and can tell a copy from a shard. So it is asked first."""
        cause = _MASKS if self.other else _NO_TWIN
        if (self.other or self.twin_failure) and (error := self.drift.mismatch(cause)):
            raise error

    def answers(self) -> dict[int, Any]:
        answers: dict[int, Any] = {}
        for rank, question in sorted(self._open.items(), reverse=True):
            if isinstance(question, records.Pull):
                if self.other is None and self._can_pull(question.rank):
                    answers[rank] = self._pull(question)
            elif not isinstance(question, records.Offer):
                answers[rank] = None
            elif not (self._has_twin and self._queues[rank]):
                answers[rank] = self._accept(rank, question)
        for rank in answers:
            del self._open[rank]
        return answers

    def relieve(self) -> dict[int, Any]:
        """The twin goes on without the record that it wants, or else the ranks run ahead of it."""
        if self.other is None and self._open.pop(self.ranks, None) is not None:
            return {self.ranks: None}
        offers = {r: x for r, x in self._open.items() if isinstance(x, records.Offer)}
        for rank in offers:
            del self._open[rank]
        return {rank: self._accept(rank, offer) for rank, offer in offers.items()}

    def _accept(self, rank: int, offer: records.Offer) -> set[Digest]:
        if not self._has_twin:
            self._arrays.clear()
            return set()
        self._latest[rank] = offer.digests
        queued = [record.digests() for queue in self._queues for record in queue]
        needed = set().union(*self._latest, *queued)
        self._arrays = {digest: x for digest, x in self._arrays.items() if digest in needed}
        wanted = offer.digests - self._arrays.keys()
        self._arrays |= dict.fromkeys(wanted)
        return wanted

    def _can_pull(self, rank: int) -> bool:
        if not self._queues[rank]:
            return rank in self._ended
        return all(self._arrays[x] is not None for x in self._queues[rank][0].digests())

    def _pull(self, pull: records.Pull) -> tuple[Record, dict[Digest, Any]] | None:
        if not self._queues[pull.rank]:
            return None
        record = self._queues[pull.rank].popleft()
        return record, {digest: self._arrays[digest] for digest in record.digests() - pull.has}

    def lose(self, rank: int, why: str) -> None:
        self._ended.add(rank)
        self._open.pop(rank, None)
        if rank == self.ranks and self.other is None:
            self.twin_failure = why

    def see(self, match: Match, data: Sequence[Array | None]) -> None:
        first = match[0]
        if self.steps or first.request.kind not in ("all_reduce", "reduce_scatter"):
            return
        assert data[0] is not None
        if first.dtype.kind not in "iub" and data[0].size >= _TELLING * first.dtype.itemsize:
            group = tuple(post.rank for post in match)
            if data[0].any() and self.alike.get(group, True):
                self.alike[group] = all(np.array_equal(data[0], other) for other in data[1:])  # type: ignore[arg-type]
