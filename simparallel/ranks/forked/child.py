"""The life of a rank's process, from the fork to its exit."""

from __future__ import annotations

import atexit
import ctypes
import faulthandler
import gc
import io
import multiprocessing.process
import multiprocessing.util
import os
import random
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from simparallel.ranks.forked import link as links
from simparallel.ranks.forked import messages, packing
from simparallel.ranks.forked.frames import show_traceback, user_sites
from simparallel.ranks.forked.link import Link

# The host sends this to ask a rank where it is. Scripts leave it alone, unlike SIGUSR1.
WHERE = signal.SIGVTALRM
_SET_PARENT_DEATH_SIGNAL = 1
_CHANGES_FILES = {"os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink", "os.link"}


def live(link: Link, streams: tuple[int, int], function: Callable[[int], Any]) -> NoReturn:
    """Run `function(rank)` with `streams` as standard output and error, and report how it ended."""
    _leave_parent(streams)
    links.current = link
    signal.signal(WHERE, _say_where)
    os.register_at_fork(after_in_child=_forget_link)
    _share_fairly()
    link.await_resume()
    state = _attempt(function, link.rank)
    if isinstance(state, messages.Returned):
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
    multiprocessing.util._exit_function()  # type: ignore[attr-defined]
    _flush_files()
    link.leave(state)


def halt(link: Link) -> NoReturn:
    """End a rank in the middle of its function, which has not failed."""
    _flush_files()
    link.leave(messages.Returned(packing.pack(None), halted=True))


def seed_for(rank: int) -> int:
    """Each rank starts from other random numbers, as fresh processes do, yet a run repeats."""
    return 0x5EED0000 + rank


def reseed(rank: int) -> None:
    random.seed(seed_for(rank))
    np.random.seed(seed_for(rank))


def _leave_parent(streams: tuple[int, int]) -> None:
    gc.freeze()  # or each collection would copy the pages of every inherited object
    os.setpgid(0, 0)  # the host ends this group, with any workers that the rank starts
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    atexit._clear()
    multiprocessing.util._finalizer_registry.clear()  # type: ignore[attr-defined]
    multiprocessing.util._run_after_forkers()  # type: ignore[attr-defined]
    multiprocessing.process._children.clear()  # type: ignore[attr-defined]
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number, stream in enumerate(streams, 1):
        os.dup2(stream, number)
        os.close(stream)
    sys.stdout, sys.stderr = (
        open(number, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
        for number in (1, 2)
    )
    faulthandler.enable(sys.stderr)


@cache  # a rank may host ranks, which inherit this
def _share_fairly() -> None:
    """Files are what ranks share. One changes them only while no other runs, so a run repeats.

    A rank that sleeps may be waiting for such a change, so the others then have a round.
    """
    sleep = time.sleep

    def sleep_and_pause(seconds: float) -> None:
        sleep(seconds)
        if links.current and threading.current_thread() is threading.main_thread():
            links.current.pause()

    def before_change(event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if not args[2] & (os.O_WRONLY | os.O_RDWR) or isinstance(args[0], int):
                return
        elif event not in _CHANGES_FILES:
            return
        path = str(args[0])
        if links.current and "__pycache__" not in path and not path.startswith("/dev/"):
            links.current.take_turn()

    time.sleep = sleep_and_pause  # type: ignore[assignment]
    sys.addaudithook(before_change)


def _attempt(function: Callable[[int], Any], rank: int) -> messages.Returned | messages.Failed:
    try:
        result = function(rank)
    except BaseException as error:
        if isinstance(error, SystemExit):
            return _exited(error.code)
        text = "raised this:\n" + show_traceback(error)
        try:
            return messages.Failed(text, packing.pack(error))
        except Exception:  # it holds something that cannot be pickled
            return messages.Failed(text)
    try:
        return messages.Returned(packing.pack(result))
    except Exception as error:
        problem = f"returned a {type(result).__name__}, which cannot be pickled: {error}"
        return messages.Failed(problem, packing.pack(TypeError(f"Rank {rank} {problem}")))


def _exited(code: object) -> messages.Returned | messages.Failed:
    if code is None or code == 0:
        return messages.Returned(packing.pack(None))
    if isinstance(code, int):
        return messages.Failed(f"exited with status {code}.")
    return messages.Failed(f"exited, saying: {code}")


def _flush_files() -> None:
    """Write out the files that the rank left open, as an interpreter does when it ends."""
    for item in gc.get_objects():
        if type(item) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(ValueError):  # it is closed
                item.flush()


def _say_where(_: int, frame: FrameType | None) -> None:
    if links.current:
        links.current.leave(messages.Stuck(user_sites(frame)))


def _forget_link() -> None:
    """A process that a rank forks, such as a loader's worker, is no rank."""
    if links.current:
        links.current.channel.socket.close()
        links.current = None
