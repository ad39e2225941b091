"""The processes of an MPI job, kept in step so that one's failure never leaves the others waiting.

Every exchange begins with a roll call. A process that has failed, or is exiting, answers the next
roll call with that news, and every process then raises.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from simparallel import errors
from simparallel.errors import CollectiveError

_FAILED, _EXITED = -1, -2
# How long a process that dies of an exception waits for the others before it aborts the job.
_GRACE_SECONDS = 5.0
_PASSED_ON = (ValueError, TypeError, IndexError, errors.TooLarge, errors.Unsupported)


@cache
def world() -> Processes:
    """This job's processes. The first call starts MPI."""
    # MPICH otherwise spins while it waits, which starves processes that share a core.
    os.environ.setdefault("MPIR_CVAR_CH4_PROGRESS_THROTTLE", "1")
    os.environ.setdefault("MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT", "100")
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise errors.Unsupported(
            "bus='mpi' needs mpi4py and an MPI library, which the `mpi` extra installs "
            f"(pip install mpi4py mpich). Importing mpi4py failed: {error}"
        ) from None
    return Processes(MPI)


def leave(failed: bool) -> None:
    """Leave the MPI job, if this process has joined one."""
    if world.cache_info().currsize:
        world().leave(failed)


class Processes:
    """`index` of `count` processes. Every method is collective, unless it says otherwise."""

    def __init__(self, mpi: Any) -> None:
        self.mpi, self.comm = mpi, mpi.COMM_WORLD
        self.index: int = self.comm.rank
        self.count: int = self.comm.size
        self._subsets: dict[tuple[int, ...], Any] = {tuple(range(self.count)): self.comm}
        self._ended = ""
        # The error that every process has heard of already.
        self._known: BaseException | None = None
        self._thread = threading.get_ident()
        self._died = False
        self._excepthook, sys.excepthook = sys.excepthook, self._note_death
        atexit.register(self._leave)
        names = self.gather(mpi.Get_processor_name())
        self.on_this_machine = names.count(names[self.index])

    def roll_call(self, purpose: str) -> None:
        """Wait for every process. Raises unless all are well, and have come for this purpose."""
        if threading.get_ident() != self._thread:
            raise errors.Unsupported("bus='mpi' works only from the thread that first used it.")
        self._settle(zlib.crc32(purpose.encode()), purpose)

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on any process, it raises on all."""
        try:
            yield
        except Exception as error:
            if error is not self._known:
                self._settle(_FAILED, error)
            raise
        self.roll_call("the end of a step")

    def gather(self, item: Any) -> list[Any]:
        """Every process's small Python object."""
        self.roll_call("a gather")
        return list(self.comm.allgather(item))

    def subset(self, members: tuple[int, ...]) -> Any:
        """The communicator of these processes, in ascending order. Only they call this."""
        if members not in self._subsets:
            self._subsets[members] = self.comm.Create_group(self.comm.group.Incl(members))
        return self._subsets[members]

    def _answers(self, code: int, patience: float = np.inf) -> list[int]:
        """Polls, because a blocking call would spin on a shared core and be deaf to Ctrl-C."""
        mine, codes = np.array([code], np.int64), np.empty(self.count, np.int64)
        request, start = self.comm.Iallgather(mine, codes), time.monotonic()
        self._pending = request, mine, codes
        try:
            while not request.Test():
                if (waited := time.monotonic() - start) > patience:
                    self._abort()
                time.sleep(min(waited / 8, 0.02))
        except KeyboardInterrupt:
            print("Interrupted, by Ctrl-C or because another process has died.", file=sys.stderr)
            self._abort()
        return list(codes.tolist())

    def _settle(self, code: int, news: str | Exception) -> None:
        if self._ended:
            raise self._note(CollectiveError(self._ended))
        codes = self._answers(code)
        if _EXITED in codes:
            self._ended = f"Process {codes.index(_EXITED)} has exited while the others go on."
            if code != _FAILED:
                raise self._note(CollectiveError(self._ended))
        elif _FAILED in codes:
            kind = next((kind for kind in _PASSED_ON if isinstance(news, kind)), CollectiveError)
            told = self.comm.allgather((kind, f"{type(news).__name__}: {news}"))
            if code != _FAILED:
                first = codes.index(_FAILED)
                raise self._note(told[first][0](f"Process {first} failed. {told[first][1]}"))
        elif len(set(codes)) > 1:
            places = [f"process {p} is at {x}" for p, x in enumerate(self.comm.allgather(news))]
            raise self._note(
                CollectiveError(f"Every process must make the same calls: {'; '.join(places)}.")
            )
        if isinstance(news, Exception):
            self._note(news)

    def _note(self, error: Exception) -> Exception:
        self._known = error
        return error

    def _note_death(self, *exception: Any) -> None:
        """`sys.last_value` would not tell: pytest sets it for an expected failure too."""
        self._died = True
        self._excepthook(*exception)

    def _leave(self) -> None:
        self.leave(failed=self._died)

    def leave(self, failed: bool) -> None:
        """Tell the others that this process is done. If it `failed`, it does not wait for long."""
        if not (self._ended or self.mpi.Is_finalized()):
            self._answers(_EXITED, _GRACE_SECONDS if failed else np.inf)
            self._ended = f"Process {self.index} has left the MPI job."

    def _abort(self) -> None:
        print(f"simparallel: process {self.index} ends the MPI job.", file=sys.stderr, flush=True)
        sys.stdout.flush()
        self.comm.Abort(1)
