"""Finds the user's line behind a call."""

from __future__ import annotations

import os
import sys
from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


_MODELS = _PACKAGE + "models"


def user_site(ours: int = 1) -> tuple[str, int] | None:
    """The file and line of the innermost caller that describes a network.

    The innermost `ours` callers are known not to, and need no frame objects.
    """
    frame: Any = sys._getframe(ours + 1)
    while frame is not None:
        path = frame.f_code.co_filename
        if not path.startswith(_PACKAGE) or path.startswith(_MODELS):
            return path, frame.f_lineno
        frame = frame.f_back
    return None


def show_site(site: tuple[str, int] | None) -> str:
    return f" at {os.path.basename(site[0])}:{site[1]}" if site else ""
