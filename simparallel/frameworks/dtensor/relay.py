"""Threads that run one at a time. Each hands on when it must wait, so a deadlock shows at once."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future

from simparallel.frameworks.framework import Crashed

_own = threading.local()


class _Stopped(BaseException):
    """Unwinds a thread that would wait in vain."""


class Relay:
    """`count` threads that live on from run to run. All call `begin(index)` first, at once."""

    def __init__(self, count: int, begin: Callable[[int], None]) -> None:
        # A thread sleeps at its gate. The last one is the caller's.
        self._gates = [threading.Lock() for _ in range(count + 1)]
        for gate in self._gates:
            gate.acquire()
        self._waiting: dict[int, Callable[[], bool]] = {}
        self._error: BaseException | None = None
        begun = [Future[None]() for _ in range(count)]
        for index, future in enumerate(begun):
            threading.Thread(target=self._serve, args=(index, begin, future), daemon=True).start()
        for future in begun:
            future.result()

    def run(self, task: Callable[[int], None]) -> BaseException | None:
        """Call `task(index)` on each thread. The first error stops the others, and is returned."""
        self._task, self._error = task, None
        self._waiting = dict.fromkeys(range(len(self._gates) - 1), lambda: True)
        self._hand_on()
        self._gates[-1].acquire()
        return self._error

    def _serve(self, index: int, begin: Callable[[int], None], begun: Future[None]) -> None:
        _own.relay, _own.index = self, index
        try:
            begin(index)
        except Exception as error:
            return begun.set_exception(error)
        begun.set_result(None)
        while self._gates[index].acquire():
            try:
                if self._error is None:
                    self._task(index)
            except BaseException as error:
                self._error = self._error or error
            self._hand_on()

    def _hand_on(self) -> None:
        if not self._waiting:
            return self._gates[-1].release()
        index = next((index for index, ready in self._waiting.items() if ready()), None)
        if index is None:
            self._error = self._error or Crashed("The ranks wait for each other for ever.")
            index = next(iter(self._waiting))
        del self._waiting[index]
        self._gates[index].release()

    def _wait(self, index: int, ready: Callable[[], bool]) -> None:
        self._waiting[index] = ready
        self._hand_on()
        self._gates[index].acquire()
        if self._error is not None:
            raise _Stopped


def wait_until(ready: Callable[[], bool]) -> None:
    """On a thread of a relay, let the others run until `ready()`."""
    if not ready():
        _own.relay._wait(_own.index, ready)
