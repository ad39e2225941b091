"""One pool for independent tasks. A task runs on one thread, so no result depends on the pool."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import numpy as np

from simparallel.host import scipy_blas

# Handing work to a thread costs about as much as touching this many elements.
WORTH_A_THREAD = 1 << 19
# Tasks below this size spend their time holding the GIL.
WORTH_THE_GIL = 1 << 13


def count() -> int:
    """The number of threads: SIMPARALLEL_THREADS, or else the cores this process may use."""
    text = os.environ.get("SIMPARALLEL_THREADS")
    if text is None:
        return (
            len(os.sched_getaffinity(0))
            if hasattr(os, "sched_getaffinity")
            else os.cpu_count() or 1
        )
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"SIMPARALLEL_THREADS must be a positive integer, not {text!r}.")
    return int(text)


@cache
def _pool(workers: int, process: int) -> ThreadPoolExecutor:
    """Keyed by process id, because a forked child inherits the pool but not its threads."""
    return ThreadPoolExecutor(workers, "simparallel")


def run_all(function: Callable[..., Any], tasks: Sequence[Sequence[Any]], work: int) -> None:
    """Call `function(*task)` for every task. `work` is about the elements touched in total."""
    small = len(tasks) < 2 or work < max(WORTH_A_THREAD, WORTH_THE_GIL * len(tasks))
    if small or (threads := count()) == 1:
        for task in tasks:
            function(*task)
        return
    pending = list(reversed(tasks))

    def drain() -> None:
        try:
            while True:
                try:
                    task = pending.pop()
                except IndexError:
                    return
                function(*task)
        finally:
            pending.clear()

    pool = _pool(threads - 1, os.getpid())
    helpers = [pool.submit(drain) for _ in range(min(threads, len(tasks)) - 1)]
    try:
        drain()
    finally:
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    for helper in started:
        helper.result()


def for_each(function: Callable[[Any], None], items: Iterable[Any], work: int) -> None:
    """`run_all` without NumPy's warnings, whose setting other threads would not inherit."""

    def quietly(item: Any) -> None:
        with np.errstate(all="ignore"):
            function(item)

    run_all(quietly, [(item,) for item in items], work)


class _SingleThreadedBlas:
    """Holds NumPy's and SciPy's BLAS at one thread while any step runs, in any thread.

    Their two pools otherwise fight each other and ours, and sums would depend on the core count.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._before: list[tuple[Any, int]] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._before = []
                for blas in _blas_libraries():
                    if (threads := blas.get_num_threads()) != 1:
                        self._before.append((blas, threads))
                        blas.set_num_threads(1)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                for blas, threads in self._before:
                    blas.set_num_threads(threads)


@cache
def _blas_libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    scipy_blas.load()  # or it would not be found
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


single_threaded_blas = _SingleThreadedBlas()
