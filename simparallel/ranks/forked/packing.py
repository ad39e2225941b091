"""Pickles a rank's result or error for its parent."""

from __future__ import annotations

import inspect
import io
import pickle
import sys
from typing import Any

_HEAP_TYPE = 1 << 9


def pack(item: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(item)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    """Also takes local classes, and exceptions whose `__init__` does not take their `args`."""

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, type) and item.__flags__ & _HEAP_TYPE and not _importable(item):
            return _inherited, (id(item), item.__qualname__)
        if isinstance(item, BaseException) and inspect.isfunction(type(item).__init__):
            return _blank, (type(item), item.args), vars(item)
        return NotImplemented


def _importable(kind: type) -> bool:
    found: Any = sys.modules.get(kind.__module__)
    for name in kind.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is kind


def _blank(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    return error


def _inherited(address: int, name: str) -> type:
    """A class that the parent had before it forked lies at the same address in both."""
    pending, seen = [object], set[int]()
    while pending:
        kind = pending.pop()
        if id(kind) == address and kind.__qualname__ == name:
            return kind
        if id(kind) not in seen:
            seen.add(id(kind))
            pending += type.__subclasses__(kind)
    raise pickle.UnpicklingError(f"the class {name} exists only on the rank")
