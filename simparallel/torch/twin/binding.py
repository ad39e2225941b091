"""Wraps the functions that declarations name, as soon as their modules have defined them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

# It is given the function, and then that function's arguments.
Wrapper = Callable[..., Any]


def bind(wrappers: dict[str, Wrapper]) -> None:
    """The keys read "module:function". The script itself is a module with its file's name."""
    unbound = dict(wrappers)

    def attempt(scope: dict[str, Any]) -> None:
        known_as = scope.get("__name__"), Path(scope.get("__file__") or "").stem
        for name in [name for name in unbound if name.partition(":")[0] in known_as]:
            if _wrap(scope, name.partition(":")[2].split("."), unbound[name]):
                del unbound[name]

    def follow(frame: FrameType, event: str, _: Any) -> Any:
        """A tracer for modules' top levels. It ends when nothing is left to bind."""
        if frame.f_code.co_name != "<module>":
            return None
        attempt(frame.f_globals)
        if not unbound:
            sys.settrace(None)
        return follow if unbound else None

    if unbound:
        sys.settrace(follow)


def _wrap(scope: dict[str, Any], path: list[str], wrapper: Wrapper) -> bool:
    owner, function = None, scope.get(path[0])
    for name in path[1:]:
        owner, function = function, getattr(function, name, None)
    if not callable(function):
        return False

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(function, *args, **kwargs)

    if owner is None:
        scope[path[0]] = wrapped
    else:
        setattr(owner, path[-1], wrapped)
    return True
