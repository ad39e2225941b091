"""Replaces parts of torch inside a rank's process, and tells torch's calls from the script's."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

import torch
from torch._C._dynamo import eval_frame

from simparallel.errors import Unsupported

TORCH = os.path.dirname(torch.__file__) + os.sep
TESTED = "2.13 and 2.14"


def lacks(what: str) -> NoReturn:
    raise Unsupported(
        f"torch {torch.__version__} lacks {what}, which simparallel needs to stand in for its "
        f"backends. It is tested with torch {TESTED}."
    )


def original(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        lacks(f"{owner.__name__}.{name}")
    return getattr(owner, name)


def replace(owner: Any, name: str, new: Any) -> None:
    original(owner, name)
    setattr(owner, name, new)


def wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """A decorator. Its function replaces `owner.name`, and is passed the old one first."""
    old = original(owner, name)

    def install(new: Callable[..., Any]) -> None:
        @functools.wraps(old)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return new(old, *args, **kwargs)

        setattr(owner, name, patched)

    return install


def rewrite(owner: Any, name: str, **changes: Callable[[Any], Any]) -> None:
    """Pass some arguments of `owner.name`, or their defaults, through functions."""
    signature = inspect.signature(original(owner, name))
    for argument in changes.keys() - signature.parameters.keys():
        lacks(f"the argument {argument} of {owner.__name__}.{name}")

    @wrap(owner, name)
    def _(old: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        for argument, change in changes.items():
            bound.arguments[argument] = change(bound.arguments[argument])
        return old(*bound.args, **bound.kwargs)


def is_torchs(frame: FrameType) -> bool:
    """Whether a frame runs torch's own code, which has to see the machine as it is."""
    return frame.f_code.co_filename.startswith((TORCH, "<eval_with_key"))


def two_faced(for_script: Callable[..., Any], for_torch: Callable[..., Any]) -> Callable[..., Any]:
    def answer(*args: Any, **kwargs: Any) -> Any:
        return (for_torch if is_torchs(sys._getframe(1)) else for_script)(*args, **kwargs)

    return answer


def constant(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


def never_compile(function: Any, *, inside: bool) -> None:
    """The compiler may only inline a function. With `inside`, it still compiles the callees."""
    actions = original(eval_frame, "_FrameAction")
    strategy = eval_frame._FrameExecStrategy(
        actions.SKIP, actions.DEFAULT if inside else actions.SKIP
    )
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
