"""The processes among which a command deals its work."""

from __future__ import annotations

import atexit
import gc
import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from logging.handlers import QueueHandler, QueueListener
from typing import Any, cast

from simparallel.host import memory, threads

# Each process loads the kernels for itself, which takes as long as about this many cases.
_LEAST_CASES = 100
# Unless more are asked for. Each needs its own memory, and a container may see cores that it lacks.
_MOST = 8
_LOG = logging.getLogger("simparallel.kernels")


def worthwhile(cases: int) -> int:
    """How many processes get through so many cases soonest."""
    return max(1, min(threads.count(), cases // _LEAST_CASES, _MOST))


@contextmanager
def pool(count: int) -> Iterator[ProcessPoolExecutor]:
    """On Linux they start with all that this process has imported. What they log arrives here.

    An error or Ctrl-C in the block interrupts their tasks.
    """
    # They inherit this too. Otherwise each would start BLAS's threads, which spin for a while.
    with threads.single_threaded_blas, _started(count) as executor:
        yield executor


@contextmanager
def _started(count: int) -> Iterator[ProcessPoolExecutor]:
    # A last collection would walk all that Numba has made, which is a tenth of a cold demo.
    atexit.register(gc.freeze)
    others = set(multiprocessing.active_children())
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    records, cores = context.Queue(), max(1, threads.count() // count)
    executor = _Pool(count, context, _begin, (cores, records))
    executor.submit(int)  # which forks them all, before the listener's thread is there
    listener = QueueListener(records, *_LOG.handlers)
    listener.start()
    try:
        yield executor
    except (Exception, KeyboardInterrupt):
        for worker in set(multiprocessing.active_children()) - others:
            with suppress(ProcessLookupError):
                os.kill(cast(int, worker.pid), signal.SIGINT)
        raise
    finally:
        executor.shutdown(cancel_futures=True)
        listener.stop()


class _Pool(ProcessPoolExecutor):
    def submit(self, task: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        return super().submit(_Tasks.run, task, *arguments, **keywords)


class _Tasks:
    """In a worker, SIGINT ends the task at hand and all later ones.

    It raises nothing between tasks, since that would leave half a message in the pool's queues.
    """

    running = interrupted = False

    @classmethod
    def run(cls, task: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        cls.running = True
        try:
            if cls.interrupted:
                raise KeyboardInterrupt
            return task(*arguments, **keywords)
        finally:
            cls.running = False

    @classmethod
    def interrupt(cls, *_: Any) -> None:
        cls.interrupted = True
        if cls.running:
            cls.running = False
            raise KeyboardInterrupt


def _begin(cores: int, records: Any) -> None:
    signal.signal(signal.SIGINT, _Tasks.interrupt)
    threading.Thread(target=end_with_parent, daemon=True).start()
    os.environ["SIMPARALLEL_THREADS"] = str(cores)
    _LOG.handlers = [QueueHandler(records)]
    _LOG.setLevel(logging.INFO)
    _tune()


def _tune() -> None:
    """Settings that only a process of our own may have. They save a tenth of a campaign's time."""
    gc.freeze()  # or the collector would copy every page that is shared with the parent
    gc.set_threshold(700, 2**30)  # what outlives its case is a cache, and not worth a second look
    memory.keep_freed()


def end_with_parent() -> None:
    """A command that is killed must leave no process behind."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
