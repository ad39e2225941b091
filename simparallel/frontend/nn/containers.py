"""Cells that hold other cells in order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from simparallel.frontend.cell import Cell


class CellList(Cell):
    """A list of cells, whose parameters are named by position."""

    def __init__(self, cells: Iterable[Cell] = (), auto_prefix: bool = True) -> None:
        super().__init__(auto_prefix)
        self._order: list[Cell] = []
        self._prefix = ""
        self.extend(cells)

    def _add(self, name: str, cell: Cell) -> None:
        if not isinstance(cell, Cell):
            raise TypeError(f"{type(self).__name__} holds Cells, not {type(cell).__name__}.")
        setattr(self, name, cell)
        if self._auto_prefix:
            cell.update_parameters_name(f"{self._prefix}{name}.")
        self._order.append(cell)

    def update_parameters_name(self, prefix: str = "", recurse: bool = True) -> None:
        """Name each parameter by `prefix` and its path, in cells appended later too."""
        self._prefix = prefix
        super().update_parameters_name(prefix, recurse)

    def append(self, cell: Cell) -> CellList:
        """Add a cell at the end."""
        self._add(str(len(self)), cell)
        return self

    def extend(self, cells: Iterable[Cell]) -> CellList:
        """Add cells at the end."""
        for cell in cells:
            self.append(cell)
        return self

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[Cell]:
        return iter(self._order)

    def __getitem__(self, index: Any) -> Any:
        return self._order[index]


class SequentialCell(CellList):
    """Applies cells one after another. Takes them as arguments, a list or a dict."""

    def __init__(self, *cells: Any) -> None:
        super().__init__()
        given = cells[0] if len(cells) == 1 and isinstance(cells[0], list | tuple | dict) else cells
        for name, cell in given.items() if isinstance(given, dict) else enumerate(given):
            self._add(str(name), cell)

    def construct(self, x: Any) -> Any:
        for cell in self._order:
            x = cell(x)
        return x
