"""Cells that hold other cells in order."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import Any

from simparallel.frontend.cell import Cell

# The attributes that act when a cell is called, and the names under which users set them.
_OF_CALLS = {"pipeline_stage": "pipeline_stage", "_strategies": "shard"}


class CellList(Cell):
    """A list of cells, whose parameters are named by position."""

    _unlisted = Cell._unlisted | {"_entries"}
    _has_names = False

    def __init__(self, cells: Iterable[Cell] = (), auto_prefix: bool = True) -> None:
        super().__init__(auto_prefix)
        # Each cell with its name, or None if it is named by its position.
        self._entries: list[tuple[str | None, Cell]] = []
        self._prefix = ""
        self.extend(cells)

    def name_cells(self) -> dict[str, Cell]:
        """The cells in order, and then any held in attributes."""
        return dict(zip(self._names(), self)) | super().name_cells()

    def _names(self, start: int = 0) -> list[str]:
        """Each cell's name, or its position, which gives way to a name that is the same."""
        taken = set(map(itemgetter(0), self._entries)) if self._has_names else ()
        names = []
        for index, (name, _) in enumerate(self._entries[start:], start):
            free = str(index)
            while not name and free in taken:
                free += "_"
            names.append(name or free)
        return names

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Cell) and "_entries" in vars(self) and name in self._names():
            self[self._names().index(name)] = value
            return
        what = _OF_CALLS.get(name)
        if what and value is not None and type(self).construct is Cell.construct:
            warnings.warn(
                f"A {type(self).__name__} is never called, so {what} has no effect on it. "
                "Use that on the cells inside.",
                stacklevel=2,
            )
        super().__setattr__(name, value)

    def update_parameters_name(self, prefix: str = "", recurse: bool = True) -> None:
        """Name each parameter by `prefix` and its path, in cells added later too."""
        self._prefix = prefix
        super().update_parameters_name(prefix, recurse)

    def _entry(self, cell: Cell, name: str | None = None) -> tuple[str | None, Cell]:
        if not isinstance(cell, Cell):
            raise TypeError(f"{type(self).__name__} holds Cells, not {type(cell).__name__}.")
        self._has_names = self._has_names or bool(name)
        return name, cell

    def _rename(self, start: int = 0) -> None:
        if self._auto_prefix:
            for name, (_, cell) in zip(self._names(start), self._entries[start:]):
                cell.update_parameters_name(f"{self._prefix}{name}.")

    def append(self, cell: Cell) -> CellList:
        """Add a cell at the end."""
        self._entries.append(self._entry(cell))
        self._rename(len(self) - 1)
        return self

    def extend(self, cells: Iterable[Cell]) -> CellList:
        """Add cells at the end."""
        start = len(self)
        self._entries += [self._entry(cell) for cell in cells]
        self._rename(start)
        return self

    __iadd__ = extend

    def insert(self, index: int, cell: Cell) -> None:
        """Add a cell before a position."""
        self._entries.insert(index, self._entry(cell))
        self._rename()

    def __setitem__(self, index: int, cell: Cell) -> None:
        self._entries[index] = self._entry(cell, self._entries[index.__index__()][0])
        self._rename()

    def __delitem__(self, index: int | slice) -> None:
        del self._entries[index]
        self._rename()

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Cell]:
        return (cell for _, cell in self._entries)

    def __getitem__(self, index: Any) -> Any:
        """A cell, or for a slice a container that shares the cells and leaves their names."""
        if not isinstance(index, slice):
            return self._entries[int(index)][1]
        part = (SequentialCell if isinstance(self, SequentialCell) else CellList)()
        part._auto_prefix, part._entries = False, self._entries[index]
        part._has_names = self._has_names
        part._training, part._precision = self._training, self._precision
        if isinstance(part, SequentialCell):
            part.pipeline_stage = self.pipeline_stage
        return part


class SequentialCell(CellList):
    """Applies cells one after another. Takes them as arguments, a list or a dict."""

    def __init__(self, *cells: Any) -> None:
        super().__init__()
        given = cells[0] if len(cells) == 1 and isinstance(cells[0], list | tuple | dict) else cells
        named = given.items() if isinstance(given, dict) else [(None, cell) for cell in given]
        self._entries += [self._entry(cell, name and str(name)) for name, cell in named]
        self._rename()

    def __getattr__(self, name: str) -> Any:
        for key, cell in vars(self).get("_entries", ()):
            if key == name:
                return cell
        return object.__getattribute__(self, name)  # to raise what the first lookup raised

    def construct(self, x: Any) -> Any:
        for cell in self:
            x = cell(x)
        return x
