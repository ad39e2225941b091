"""Works out which elements of the twin's parameters each rank holds.

A DTensor states its layout. A plain tensor is found by its initial values, and a constant one by
its neighbours. If the ranks drew their own values, the layout is a guess, and the twin loads them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from simparallel.host.types import Shape
from simparallel.torch.declarations import Declared
from simparallel.torch.twin import tiling
from simparallel.torch.twin.constants import Neighbours
from simparallel.torch.twin.finding import Finder
from simparallel.torch.twin.inbox import Source
from simparallel.torch.twin.targets import (
    ALL,
    Piece,
    Proposal,
    Target,
    by_unique_name,
    compacted,
    covers,
    stated,
)


class Placing:
    """One attempt at `targets`, from the `sources` that have no place yet.

    Afterwards `guessed` has the targets whose layout is a guess, and `loaded` those whose values
    have been replaced by the ranks', with the values that they had.
    """

    def __init__(
        self, targets: Sequence[Target], sources: Sequence[Source], declared: Declared
    ) -> None:
        self._targets, self._declared = list(targets), declared
        self._sources = [source for source in sources if source.initial.size]
        self._pieces: Proposal = defaultdict(list)
        self.guessed: list[Target] = []
        self.loaded: dict[Target, np.ndarray] = {}
        self._place_declared()
        self._place_by_value()
        varied = [target for target in self._targets if _is_varied(target)]
        self._place_by_guess(varied, [x for x in self._sources if _has_telling_values(x)])
        self._place_constants()
        self._place_by_guess(self._targets, self._sources)
        self._place_unequal_copies()
        for target, pieces in self._pieces.items():
            target.pieces += pieces
            for piece in pieces:
                piece.source.placed = True
            self._load(target)

    def _free(self, *, trained: bool | None = None) -> list[Source]:
        taken = {piece.source for pieces in self._pieces.values() for piece in pieces}
        free = [source for source in self._sources if source not in taken]
        return [x for x in free if trained is None or _counts(x) == trained]

    def _uncovered(self, targets: Sequence[Target]) -> list[Target]:
        return [x for x in targets if not covers(x, self._pieces.get(x, ()))]

    def _place_declared(self) -> None:
        for target in self._targets:
            if not (declaration := self._declared.find("layout", target.name)):
                continue
            holders = [x for x in self._free(trained=True) if x.name == target.name]
            if callable(declaration.value):
                self._pieces[target] = _cut_by(declaration.value, target, holders)
            else:
                dim, blocks = declaration.value
                self._pieces[target] = _cut_along(dim, blocks, target, holders)
            if not self._pieces[target]:
                shapes = " and ".join(sorted({str(x.about.shape) for x in holders})) or "nothing"
                raise ValueError(
                    f"{declaration} does not fit {target.name} {target.shape}, of which the ranks "
                    f"hold {shapes}."
                )

    def _place_by_value(self) -> None:
        finder = Finder([target for target in self._targets if target not in self._pieces])
        named = tiling.by_name(self._targets, self._free(trained=True))
        for target, pieces in named.items():
            values = target.values()
            flat = [x for x in pieces if x.source.about.whole is None and x.held is not ALL]
            # Flat shards have padding, and runs of zeros, which their order places best.
            if flat and _is_varied(target) and all(_agrees(piece, values) for piece in pieces):
                self._pieces[target] = pieces
        for source in self._free():
            if not _has_telling_values(source):
                continue
            found = finder.find(source)
            if source.about.whole is not None:
                found = {x: (ALL, stated(source)) for x in found if x.shape == source.about.whole}
            for target, (held, places) in found.items():
                self._pieces[target].append(Piece(source, held, places))

    def _place_constants(self) -> None:
        neighbours = Neighbours(self._targets, self._pieces)
        for target, holders in neighbours.holders(self._sources).items():
            pieces = neighbours.pieces(target, holders)
            if not pieces:
                pieces = tiling.side_by_side(target, holders)
                if any(len(source.about.shape) == len(target.shape) for source in holders):
                    self.guessed.append(target)
            self._pieces[target] += pieces

    def _place_by_guess(self, targets: Sequence[Target], sources: Sequence[Source]) -> None:
        """Values that ranks drew for themselves can match a part of the twin's by their seed.

        So if the matches leave something bare, fewer and fewer of them are trusted.
        """
        if not self._uncovered(targets):
            return
        found = {
            target: pieces for target, pieces in self._pieces.items() if covers(target, pieces)
        }
        declared = {x: found[x] for x in found if self._declared.find("layout", x.name)}
        named = {x: found[x] for x in found if all(y.source.name == x.name for y in found[x])}
        everything = dict(self._pieces)
        for trusted in (named | declared, found, declared):
            self._pieces = defaultdict(list, trusted)
            free = set(self._free(trained=True))
            if self._guess(self._uncovered(targets), [x for x in sources if x in free]):
                return
        self._pieces = defaultdict(list, everything)

    def _place_unequal_copies(self) -> None:
        """What is left over, with the name and shape of a tensor that others hold whole."""
        by_name = by_unique_name(self._targets)
        adapts = any(x.places is not ALL for pieces in self._pieces.values() for x in pieces)
        for source in self._free(trained=True):
            target = by_name.get(source.name)
            if not target or source.about.shape != target.shape or not self._pieces.get(target):
                continue
            if all(piece.source.rank != source.rank for piece in self._pieces[target]):
                self._pieces[target].append(Piece(source, ALL, ALL))
                if not adapts and not _is_certain(target, self._pieces[target], {}):
                    self.guessed.append(target)

    def _guess(self, targets: list[Target], sources: list[Source]) -> bool:
        """Take a proposal that has a place for every one of the targets, if there is one."""
        dtensors = [source for source in sources if source.about.whole is not None]
        wholes = [_as_whole(source) for source in dtensors]
        plain = [source for source in sources if source.about.whole is None]
        everyone = sorted([*plain, *wholes], key=lambda x: (x.rank, x.about.key))
        named = tiling.by_name(targets, everyone)
        numbered = named | tiling.renumbered(targets, everyone)
        original = dict(zip(wholes, dtensors))
        for proposal in (named, numbered, tiling.in_order(targets, everyone)):
            if len(proposal) < len(targets):
                continue
            for target, pieces in proposal.items():
                self._pieces[target] = [
                    Piece(original[x.source], ALL, stated(original[x.source]))
                    if x.source in original
                    else x
                    for x in pieces
                ]
                if proposal is not named or not _is_certain(target, pieces, original):
                    self.guessed.append(target)
            return True
        return False

    def _load(self, target: Target) -> None:
        own = target.values()
        values = own.copy()
        for piece in reversed(target.pieces):
            if _counts(piece.source):
                values[piece.places] = piece.source.initial[piece.held]
        if not np.array_equal(values, own):
            self.loaded[target] = own.copy()
            target.store(values)


def _cut_by(cut: Callable[[Any, int], Any], target: Target, holders: list[Source]) -> list[Piece]:
    numbers = torch.from_numpy(target.numbers())
    places = {source: np.asarray(cut(numbers, source.rank)) for source in holders}
    if any(own.shape != source.about.shape for source, own in places.items()):
        return []
    return [Piece(source, ALL, compacted(own)) for source, own in places.items()]


def _cut_along(dim: int, blocks: int, target: Target, holders: list[Source]) -> list[Piece]:
    def fits(shape: Shape) -> bool:
        if len(shape) != len(target.shape) or not -len(shape) <= dim < len(shape):
            return False
        return shape[dim] % blocks == 0 and np.array_equal(
            np.delete(shape, dim), np.delete(target.shape, dim)
        )

    if holders and all(fits(source.about.shape) for source in holders):
        return tiling.side_by_side(target, holders, blocks)
    return []


def _is_varied(target: Target) -> bool:
    values = target.values()
    return bool(values.size) and bool((values != values[0]).any() or _is_rare(values))


def _has_telling_values(source: Source) -> bool:
    return source.about.constant is None or _is_rare(source.initial)


def _is_rare(values: np.ndarray) -> bool:
    """A single number is no constant, unless it is one that layers start from."""
    return values.size == 1 and values[0] not in (0, 1)


def _counts(source: Source) -> bool:
    """A module's copy of an optimizer's tensor covers nothing."""
    return source.about.trained or source.about.frozen


def _agrees(piece: Piece, values: np.ndarray) -> bool:
    return np.array_equal(piece.source.initial[piece.held], values[piece.places])


def _as_whole(source: Source) -> Source:
    """A DTensor as a tensor that is the same on all ranks of its mesh."""
    assert source.about.whole is not None
    about = source.about._replace(shape=source.about.whole, value=repr(source.about.mesh).encode())
    return Source(source.rank, about, source.initial, None)


def _is_certain(target: Target, pieces: list[Piece], dtensors: dict[Source, Source]) -> bool:
    """Whole tensors of one name are copies if they start equal, or get the same gradient."""
    holders = [piece.source for piece in pieces]
    if all(source in dtensors for source in holders):
        return True
    if any(source.about.shape != target.shape for source in holders):
        return False
    gradients = {source.steps[0].held.gradient for source in holders if source.steps}
    return len({source.about.value for source in holders}) == 1 or len(gradients) == 1
