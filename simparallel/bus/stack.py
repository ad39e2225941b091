"""Shards of one shape in one array, so that work on all ranks needs no loop in Python."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import count, repeat
from typing import Any

from simparallel.host.types import Array

Rows = tuple[int, ...]


class Stack(Sequence[Any]):
    """Rank r's shard is `block[rows[r]]`. Ranks with the same row hold the very same object.

    It takes over `block`, which is C-contiguous, and makes it read-only.
    """

    __slots__ = ("_arrays", "block", "rows")

    def __init__(self, block: Array, rows: Rows) -> None:
        block.setflags(False)  # type: ignore[call-arg]  # `frozen`, without the call
        self.block, self.rows = block, rows
        self._arrays: list[Array] | None = None

    def _listed(self) -> list[Array]:
        if self._arrays is None:
            distinct = list(views(self.block, range(len(self.block))))
            self._arrays = list(map(distinct.__getitem__, self.rows))
        return self._arrays

    def __getitem__(self, rank: Any) -> Any:
        return self._listed()[rank]

    def __iter__(self) -> Iterator[Array]:
        return iter(self._listed())

    def __len__(self) -> int:
        return len(self.rows)


def views(block: Array, rows: Iterable[int]) -> Iterator[Array]:
    """These rows, as arrays even where they have no dimensions."""
    return map(block.__getitem__, rows if block.ndim > 1 else zip(rows, repeat(...)))


def numbered(keys: Sequence[Any]) -> tuple[Rows, Rows]:
    """A row for each key, equal ones sharing theirs, and for each row a position that has it."""
    positions = dict(zip(keys, count()))
    return tuple(map(dict(zip(positions, count())).__getitem__, keys)), tuple(positions.values())
