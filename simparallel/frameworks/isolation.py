"""Calls functions in a process of their own, which may abort or hang at no cost to the caller."""

from __future__ import annotations

import faulthandler
import multiprocessing
import os
import pkgutil
import resource
import signal
import tempfile
import threading
import warnings
from collections.abc import Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

from simparallel.frameworks.framework import Crashed
from simparallel.testing.workers import end_with_parent

# The seconds after which a call is taken to hang.
PATIENCE = 60


def preload(modules: Sequence[str]) -> None:
    """Import these once for all processes, so that one that died is replaced at once."""
    multiprocessing.set_forkserver_preload([__name__, *modules])


class Isolated:
    """A process that starts on demand. Functions are named "module:function", as the caller need
    not import them. `setup` is called with `arguments` whenever it starts.
    """

    def __init__(self, setup: str, *arguments: Any) -> None:
        self._setup = setup, arguments
        self._pool: ProcessPoolExecutor | None = None

    def call(self, function: str, *arguments: Any) -> Any:
        """Raises Crashed, or what the function raised."""
        return self.result(self.submit(function, *arguments))

    def submit(self, function: str, *arguments: Any) -> Future[Any]:
        if self._pool is None:
            self._folder = tempfile.TemporaryDirectory(prefix="simparallel-")
            self._log = Path(self._folder.name, "log")
            self._log.touch()
            context = multiprocessing.get_context("forkserver")
            self._pool = ProcessPoolExecutor(1, context, _start, (self._log,))
        return self._pool.submit(_call, self._setup, function, arguments)

    def result(self, future: Future[Any]) -> Any:
        try:
            return future.result()
        except BrokenProcessPool:
            lines = self._log.read_text(errors="replace").strip().splitlines()
            self.close()
            raise Crashed(lines[0] if lines else "The process died without a word.") from None

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
            self._folder.cleanup()
            self._pool = None


_ready = threading.Event()


def _start(log: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("ignore")
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    faulthandler.enable(2)
    threading.Thread(target=end_with_parent, daemon=True).start()


def _call(setup: tuple[str, tuple[Any, ...]], function: str, arguments: tuple[Any, ...]) -> Any:
    faulthandler.dump_traceback_later(PATIENCE, exit=True, file=2)
    try:
        if not _ready.is_set():
            pkgutil.resolve_name(setup[0])(*setup[1])
            _ready.set()
        os.ftruncate(2, 0)  # so that the log starts with the last words of this call
        return pkgutil.resolve_name(function)(*arguments)
    finally:
        faulthandler.cancel_dump_traceback_later()
