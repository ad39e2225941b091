"""All the state that cells hold: their parameters, and the counts of their random draws."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from simparallel.frontend.cell import Cell
from simparallel.frontend.parameter import Parameter
from simparallel.frontend.primitives.random import _Random

DRAWS = ".draws"


def state_of(*holders: Cell) -> list[Parameter]:
    """Each piece of state once. This names the counts, as parameters are named: by their paths."""
    found = {id(p): p for holder in holders for p in holder.get_parameters()}
    taken = {parameter.name for parameter in found.values()}
    for path, draws in itertools.chain.from_iterable(map(_counts, holders)):
        if id(draws) not in found:
            names = (f"{path}{f'#{n}' if n > 1 else ''}{DRAWS}" for n in itertools.count(1))
            draws.name = next(name for name in names if name not in taken)
            taken.add(draws.name)
            found[id(draws)] = draws
    return list(found.values())


def _counts(root: Cell) -> Iterator[tuple[str, Parameter]]:
    """Wrappers add nothing to a path, so a run can resume inside other wrappers."""
    outermost: list[str] = []  # the paths of the cells that prefix names, within no other that does
    for path, cell in root.cells_and_names():
        path = path and f"{path}."
        within = next((outer for outer in outermost if path.startswith(outer)), None)
        if within is None and cell._auto_prefix:
            outermost.append(path)
        for name, item in vars(cell).items():
            if isinstance(item, _Random):
                yield path.removeprefix(path if within is None else within) + name, item._draws
