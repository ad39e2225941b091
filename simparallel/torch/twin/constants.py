"""Places tensors that start constant, as biases and gains do, by neighbours that have a place."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from simparallel.torch.twin.inbox import Source
from simparallel.torch.twin.targets import ALL, Piece, Proposal, Target, by_unique_name, stated


class Neighbours:
    """What follows from the tensors that have been `placed`. Sources are in their ranks' order."""

    def __init__(self, targets: Sequence[Target], placed: Proposal) -> None:
        self._named = by_unique_name(targets)
        self._following = dict(itertools.pairwise(targets))
        self._preceding = dict(zip(targets[1:], targets))
        self._homes = {x.source: (target, x) for target, pieces in placed.items() for x in pieces}
        self._weights = {_module_of(x): self._homes[x] for x in reversed(self._homes)}

    def holders(self, sources: Sequence[Source]) -> dict[Target, list[Source]]:
        """For each constant tensor of the twin, the ranks' tensors that belong to it."""
        ranks: dict[int, list[Source]] = defaultdict(list)
        for source in sources:
            ranks[source.rank].append(source)
        holders: dict[Target, list[Source]] = defaultdict(list)
        for held in ranks.values():
            for source, target in self._identify(held):
                holders[target].append(source)
        return holders

    def _identify(self, held: list[Source]) -> Iterator[tuple[Source, Target]]:
        """By name; or where a stage has renumbered its layers, by the tensor before or after."""
        found = {source: self._homes[source][0] for source in held if source in self._homes}
        names = {source.name: target.name for source, target in found.items()}
        renumbered = any(mine != theirs for mine, theirs in names.items())
        for order, beside in ((held, self._following), (held[::-1], self._preceding)):
            for neighbour, source in zip([None, *order], order):
                if source in found or source.about.constant is None:
                    continue
                options = [self._named.get(name) for name in _renamed(source.name, names)]
                if renumbered and neighbour in found:
                    options.append(beside.get(found[neighbour]))
                elif not renumbered or beside is self._preceding:
                    options.append(self._named.get(source.name))
                if target := next((x for x in options if x and _may_be(source, x)), None):
                    found[source] = target
                    yield source, target

    def pieces(self, target: Target, holders: Sequence[Source]) -> list[Piece]:
        """A whole tensor and a DTensor say where they lie. A bias's shard lies as its weight's."""
        pieces = []
        for source in holders:
            places = None
            if source.about.whole is not None or source.about.shape == target.shape:
                places = stated(source)
            elif weight := self._weights.get(_module_of(source)):
                places = _lines(*weight, source, target)
            if places is None:
                return []
            pieces.append(Piece(source, ALL, places))
        return pieces


def _module_of(source: Source) -> tuple[int, str]:
    return source.rank, source.name.rpartition(".")[0]


def _renamed(name: str, names: dict[str, str]) -> list[str]:
    """Its name on the twin, if a module around it holds a tensor whose name there is known."""
    parts = name.split(".")
    for depth in range(len(parts) - 1, 0, -1):
        prefix = ".".join(parts[:depth]) + "."
        homes = {
            theirs.removesuffix(mine.removeprefix(prefix))
            for mine, theirs in names.items()
            if mine.startswith(prefix) and theirs.endswith(mine.removeprefix(prefix))
        }
        if len(homes) == 1:
            return [homes.pop() + name.removeprefix(prefix)]
    return []


def _may_be(source: Source, target: Target) -> bool:
    if source.about.whole not in (None, target.shape) or source.initial.size > target.size:
        return False
    return bool((target.values() == source.about.constant).all())


def _lines(weight: Target, piece: Piece, bias: Source, target: Target) -> np.ndarray | None:
    """A bias's places, if they are the lines of its weight that the rank holds."""
    numbers = weight.numbers().reshape(-1)[piece.places]
    for dim, size in enumerate(weight.shape):
        if target.shape and size == target.shape[0]:
            lines = np.unravel_index(numbers, weight.shape)[dim]
            lines = lines[np.sort(np.unique(lines, return_index=True)[1])]
            places = target.numbers()[lines]
            if places.shape == bias.about.shape:
                return places.reshape(-1)
    return None
