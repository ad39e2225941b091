"""A bounded cache, for results that depend on less than the function that finds them is given."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TypeVar

T = TypeVar("T")
_ENTRIES = 1 << 14


class Memo(dict[Hashable, T]):
    """It starts afresh when full. Threads may share it, since a lost entry costs only time."""

    def keep(self, key: Hashable, value: T) -> None:
        if len(self) >= _ENTRIES:
            self.clear()
        self[key] = value
