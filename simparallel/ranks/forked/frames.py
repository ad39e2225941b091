"""Tells the user's own lines from those of libraries."""

from __future__ import annotations

import os
import runpy
import sys
import sysconfig
import traceback
from functools import cache
from types import FrameType

import simparallel.host
from simparallel.host.sites import show_site
from simparallel.ranks.posts import Site

_MOST_SITES = 3
_OURS = os.path.dirname(os.path.dirname(simparallel.host.__file__)) + os.sep
_PYTHON = (sysconfig.get_path("stdlib") + os.sep, "<frozen ", "<eval_with_key")
_STARTERS = ("<frozen runpy", "<frozen importlib", runpy.__file__)


@cache
def is_ours(path: str) -> bool:
    """Whether a file is simparallel's, and no demo that stands for a user's script."""
    return path.startswith(_OURS) and "_demos" not in path


@cache
def is_users(path: str) -> bool:
    if path.startswith(_OURS):
        return not is_ours(path)
    return not path.startswith(_PYTHON) and not {"site-packages", "dist-packages"} & {
        *path.split(os.sep)
    }


def user_sites(frame: FrameType | None = None) -> tuple[Site, ...]:
    """The user's innermost lines on the stack, innermost first."""
    frame = frame or sys._getframe(1)
    sites: list[Site] = []
    while frame and len(sites) < _MOST_SITES:
        if is_users(frame.f_code.co_filename):
            sites.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return tuple(sites) or (None,)


def show_traceback(error: BaseException) -> str:
    """An exception as Python prints it, without the frames that only started the rank."""
    shown = traceback.TracebackException.from_exception(error)
    shown.stack[:] = [
        frame
        for frame in shown.stack
        if not is_ours(frame.filename) and not frame.filename.startswith(_STARTERS)
    ]
    return "".join(shown.format()).rstrip()


def last_user_site(error: BaseException) -> str:
    """The user's innermost line in a traceback, or else a library's, as " at a.py:3"."""
    frames = [x for x in traceback.extract_tb(error.__traceback__) if not is_ours(x.filename)]
    frames = [x for x in frames if is_users(x.filename)] or frames
    return show_site((frames[-1].filename, frames[-1].lineno or 0)) if frames else ""
