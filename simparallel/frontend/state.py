"""All the state that cells hold: their parameters, and the counts of their random draws."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from simparallel.frontend.cell import Cell
from simparallel.frontend.cell_tree import held, prefixes_names
from simparallel.frontend.primitives.random import DRAWS, Random, count_of, free_name, made_draws
from simparallel.tracing.holding import is_contained
from simparallel.tracing.parameter import Parameter

_MADE = re.compile(r"(.*\.)?((?:Dropout(?:GenMask)?|UniformReal|UniformCandidateSampler)(?:#\d+)?)")
_CONTAINER = re.compile(r"\w+(\[.*?\])+\.")


def state_of(*holders: Cell) -> list[Parameter]:
    """Each piece of state once. This names the counts, as parameters are named: by their paths."""
    found = {id(p): p for holder in holders for p in holder.get_parameters()}
    taken, numbers = {parameter.name for parameter in found.values()}, dict[str, int]()
    for holder in holders:
        for path, draws in _counts(holder):
            if id(draws) not in found:
                draws.name = free_name(path, taken, numbers)
                taken.add(draws.name)
                found[id(draws)] = draws
    return list(found.values())


def _counts(root: Cell) -> Iterator[tuple[str, Parameter]]:
    """Wrappers and containers add nothing to a path, so a run can resume inside others."""
    outermost: set[str] = set()  # the paths of the cells that prefix names, within no other such
    for path, cell in root.cells_and_names():
        path = path and f"{path}."
        starts = [path[: dot.end()] for dot in re.finditer(r"^|\.", path)]
        within = next((start for start in starts if start in outermost), path)
        if within == path and prefixes_names(cell):
            outermost.add(path)
        prefix = _CONTAINER.sub("", path.removeprefix(within))
        for name, item in held(cell, Random):
            yield prefix + (item.name if is_contained(name) else name), count_of(item)


def made_counts(*holders: Cell) -> dict[str, Parameter]:
    """By name, the counts of the random primitives that were made in a `construct`."""
    return {
        f"{path and f'{path}.'}{key}{DRAWS}": draws
        for holder in holders
        for path, cell in holder.cells_and_names()
        for key, draws in vars(cell).get("_made_draws", {}).items()
    }


def made_places(
    names: Iterable[str], *holders: Cell
) -> dict[str, tuple[dict[str, Parameter], str]]:
    """For each name that `made_counts` could give, the dict and the key of that count."""
    cells = {path: cell for holder in holders[::-1] for path, cell in holder.cells_and_names()}
    places = {}
    for name in names:
        match = name.endswith(DRAWS) and _MADE.fullmatch(name.removesuffix(DRAWS))
        if match and (path := (match[1] or ".")[:-1]) in cells:
            places[name] = made_draws(cells[path]), match[2]
    return places
