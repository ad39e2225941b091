"""Starts, resumes and ends the ranks' processes. It knows nothing of what they say."""

from __future__ import annotations

import os
import resource
import selectors
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from simparallel.host import threads
from simparallel.ranks.forked import child, messages, packing, usage
from simparallel.ranks.forked.channel import Channel
from simparallel.ranks.forked.link import Link
from simparallel.ranks.forked.messages import Report, Resume
from simparallel.ranks.forked.output import Output

# Seconds between looks at ranks that have not reported.
_TICK = 0.05
# A round goes on without ranks that have slept in the system for this long.
_ASLEEP = 1.0
# After a rank has failed, the others have this long to reach their next calls.
_GRACE = 2.0
_FILES_PER_RANK = 3
_LAST_WORDS = (messages.Returned, messages.Failed, messages.Stuck)


@dataclass
class _Member:
    rank: int
    pid: int
    channel: Channel
    output: Output
    ended: bool = False
    reaped: bool = False


class Crew:
    """One process for each of the time `limits`, inside a `with` block.

    The output of `muted` ranks is dropped. The run cannot go on without the first `needed`.
    """

    def __init__(
        self,
        function: Callable[[int], Any],
        limits: Sequence[float],
        muted: Container[int],
        needed: int,
    ) -> None:
        self._function, self._limits, self._muted = function, limits, muted
        self._ranks, self._needed = len(limits), needed
        self._budget = usage.Budget(self._ranks)
        self._cores = threads.count()
        self._members: list[_Member] = []
        self._selector = selectors.DefaultSelector()
        self._over = threading.Event()
        # When each rank that has not reported yet was resumed.
        self.running: dict[int, float] = {}

    def __enter__(self) -> Crew:
        """Fork from a new thread, which has none of this thread's state.

        HiGHS and OpenMP keep their pools per thread, and a child would wait for ever for the
        workers of one that it inherited. The thread lasts, because the children die with it.
        """
        _allow_open_files(_FILES_PER_RANK * self._ranks)
        sys.stdout.flush()
        sys.stderr.flush()
        self._forked, errors = threading.Event(), list[OSError]()

        def fork_all() -> None:
            try:
                while len(self._members) < self._ranks and not self._over.is_set():
                    self._members.append(self._fork(len(self._members)))
            except OSError as error:
                errors.append(error)
            finally:
                self._forked.set()
            self._over.wait()

        self._thread = threading.Thread(target=fork_all, name="MainThread")
        self._thread.daemon = False
        try:
            self._thread.start()
            self._forked.wait()
            if errors:
                raise errors[0]
        except BaseException:
            self.__exit__()
            raise
        return self

    def _fork(self, rank: int) -> _Member:
        ours, theirs = socket.socketpair()
        (out, out_end), (err, err_end) = os.pipe(), os.pipe()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python and JAX warn of any fork beside threads
            pid = os.fork()
        member = _Member(rank, pid, Channel(ours), Output((out, err)))
        if not pid:
            try:
                for other in (*self._members, member):
                    _close(other)
                link = Link(rank, self._ranks, Channel(theirs))
                child.live(link, (out_end, err_end), self._function)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        theirs.close()
        os.close(out_end)
        os.close(err_end)
        for source in (ours, out, err):
            self._selector.register(source, selectors.EVENT_READ, member)
        return member

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._forked.wait()
        for member in self._members:
            _kill(member)
        for member in self._members:
            if not member.reaped:
                os.waitpid(member.pid, 0)
        self._thread.join()
        try:
            for member in self._members:
                for pipe in member.output.pipes:
                    member.output.read(pipe)
                self._show(member)
        finally:
            self._selector.close()
            for member in self._members:
                _close(member)

    def advance(self, resumes: dict[int, Resume]) -> dict[int, Report]:
        """One round: resume these ranks, a few at a time, and give the reports in rank order."""
        queue, unshown = deque(sorted(resumes)), deque(sorted({*resumes, *self.running}))
        reports: dict[int, Report] = {}
        growths: list[int] = []
        stirred = looked = time.monotonic()
        deadline, slots = float("inf"), self._cores
        while queue or self.running:
            while queue and len(self.running) < slots:
                rank = queue.popleft()
                self._resume(self._members[rank], resumes.pop(rank))
            heard = self._listen(_TICK)
            now = time.monotonic()
            for member, report in heard:
                reports[member.rank] = report
                growths.append(self._budget.measure(member.pid))
                if isinstance(report.state, messages.Failed) and member.rank < self._needed:
                    deadline = min(deadline, now + _GRACE)
            if heard and queue and len(growths) > 1:
                self._budget.forecast(growths, len(queue))
            while unshown:  # the lowest rank that is not done prints as it goes
                self._show(self._members[unshown[0]])
                if unshown[0] not in reports:
                    break
                unshown.popleft()
            if heard:
                stirred = now
            if now > deadline:
                break
            if now - looked < _TICK:
                continue
            looked = now
            if overdue := self._overdue(now):
                reports |= overdue
                if min(overdue) < self._needed:
                    break
            # Ranks that sleep may wait for one that has not run, through a lock or a queue.
            if not all(usage.is_asleep(self._members[rank].pid) for rank in self.running):
                stirred = now
            elif queue:
                slots = len(self.running) + 1
            elif now - stirred > _ASLEEP:
                break
        for rank in unshown:
            self._show(self._members[rank])
        return dict(sorted(reports.items()))

    def _resume(self, member: _Member, resume: Resume) -> None:
        if not member.ended:
            self.running[member.rank] = time.monotonic()
            with suppress(ConnectionError):  # it has died, as `_listen` will find
                member.channel.send(resume)

    def _listen(self, seconds: float) -> list[tuple[_Member, Report]]:
        heard = []
        for key, _ in self._selector.select(seconds):
            member = key.data
            if key.fileobj is member.channel.socket:
                heard.append((member, self._receive(member)))
            elif not member.output.read(key.fd):
                self._selector.unregister(key.fd)
        return heard

    def _receive(self, member: _Member) -> Report:
        try:
            report: Report = member.channel.receive()
        except (EOFError, ConnectionError):
            report = Report([], self._reap(member))
        self.running.pop(member.rank, None)
        for pipe in member.output.pipes:
            member.output.read(pipe)
        if isinstance(report.state, _LAST_WORDS):
            member.ended = True
            self._selector.unregister(member.channel.socket)
        return report

    def _reap(self, member: _Member) -> messages.Returned | messages.Failed:
        """How a rank ended that said nothing."""
        _kill(member)
        status = os.waitstatus_to_exitcode(os.waitpid(member.pid, 0)[1])
        member.reaped = True
        if status < 0:
            return messages.Failed(f"died of signal {-status} ({signal.Signals(-status).name}).")
        if status:
            return messages.Failed(f"exited with status {status}.")
        return messages.Returned(packing.pack(None))

    def _overdue(self, now: float) -> dict[int, Report]:
        """Where the ranks are that have passed the time limit. It watches memory too."""
        for rank in self.running:
            self._budget.measure(self._members[rank].pid)
        spare = {rank: self._limits[rank] - (now - since) for rank, since in self.running.items()}
        if min(spare.values(), default=0) >= 0:
            return {}
        late = [rank for rank, seconds in spare.items() if seconds < _TICK * 10]
        reports = dict.fromkeys(late, Report([], messages.Stuck((None,))))
        for rank in late:
            os.kill(self._members[rank].pid, child.WHERE)
        while self.running.keys() & late and time.monotonic() < now + _GRACE:
            for member, report in self._listen(_TICK):
                if member.rank not in late or isinstance(report.state, messages.Stuck):
                    reports[member.rank] = report
        for rank in late:
            self.running.pop(rank, None)
            _kill(self._members[rank])
        return reports

    def _show(self, member: _Member) -> None:
        if member.rank in self._muted:
            member.output.discard()
        else:
            member.output.show()


def _kill(member: _Member) -> None:
    """End a rank and its workers. Until it is reaped, its number can be no other process's."""
    if not member.reaped:
        os.kill(member.pid, signal.SIGKILL)
        with suppress(ProcessLookupError, PermissionError):  # its group is empty
            os.killpg(member.pid, signal.SIGKILL)


def _close(member: _Member) -> None:
    member.channel.socket.close()
    for pipe in member.output.pipes:
        os.close(pipe)


def _allow_open_files(more: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 512 + more if hard == resource.RLIM_INFINITY else min(512 + more, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
