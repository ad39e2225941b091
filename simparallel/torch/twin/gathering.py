"""Collects, for one step of the twin's optimizer, what the ranks recorded of each tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from simparallel.errors import Mismatch
from simparallel.host.types import Array
from simparallel.layout.names import show_ranks
from simparallel.torch.twin.comparing import Comparison, Part, norm
from simparallel.torch.twin.inbox import Step
from simparallel.torch.twin.targets import ALL, Piece, Target


class Holders:
    """The ranks' pieces of a target in one step. Those that a rank has never used are left out."""

    def __init__(self, target: Target, steps: Sequence[tuple[Piece, Step]]) -> None:
        self.target = target
        for piece, step in steps:
            piece.source.active |= step.gradient is not None or step.held.before != step.held.after
        used = np.zeros(target.size, bool)
        for piece, _ in steps:
            used[piece.places] |= piece.source.active
        self.steps = [x for x in steps if x[0].source.active or not used[x[0].places].all()]
        self.has_gradient = any(step.gradient is not None for _, step in self.steps)

    def _parts(self, pick: Callable[[Step], tuple[Any, Any]]) -> list[Part]:
        return [Part(piece, *pick(step)) for piece, step in self.steps]

    def before(self) -> list[Part]:
        return self._parts(lambda step: (step.before, step.held.before))

    def after(self) -> list[Part]:
        return self._parts(lambda step: (step.after, step.held.after))

    def gradient(self, expected: Array) -> tuple[Comparison, bool]:
        """The comparison of the gradients, and whether they had to be reduced here first.

        An optimizer may reduce them in its step: in place, or where they cannot be seen.
        """

        def pick(step: Step) -> tuple[Array, bytes | None]:
            if step.gradient is None:
                return np.zeros_like(step.before), None
            return step.gradient, step.held.gradient

        parts = self._parts(pick)
        early = Comparison(self.target, expected, parts)
        if not early.divided or not any(step.held.reduces for _, step in self.steps):
            return early, False
        if all(step.reduced is not None for _, step in self.steps):
            late = Comparison(
                self.target, expected, self._parts(lambda x: (x.reduced, x.held.reduced))
            )
            if not late.divided:
                return late, False
        total = _total(parts, len(expected))
        counts = _total([x._replace(array=np.ones_like(x.array)) for x in parts], len(expected))
        reduced = min(total / np.maximum(counts, 1), total, key=lambda x: norm(x - expected))
        reduced = reduced.astype(expected.dtype)
        parts = [Part(x.piece._replace(held=ALL), reduced[x.piece.places], None) for x in parts]
        return Comparison(self.target, expected, parts), True


def _total(parts: Sequence[Part], size: int) -> Array:
    total = np.zeros(size)
    for part in parts:
        total[part.piece.places] += part.values()
    return total


def options(group: Sequence[Holders], step: int) -> dict[str, Any]:
    """The ranks' options for one of the twin's parameter groups, on which they must agree."""
    seen: dict[str, dict[Any, list[tuple[Target, int]]]] = {}
    for holders in group:
        for piece, record in holders.steps:
            for name, value in (record.held.options or {}).items():
                if value is not None and record.gradient is not None:
                    place = holders.target, piece.source.rank
                    seen.setdefault(name, {}).setdefault(value, []).append(place)
    for name, values in sorted(seen.items()):
        if len(values) > 1 and name != "initial_lr":
            (usual, _), (odd, places) = sorted(values.items(), key=lambda x: -len(x[1]))[:2]
            target = places[0][0]
            ranks = tuple(sorted({rank for other, rank in places if other is target}))
            how = f"it is {odd}, and {usual} for the rest of its parameter group."
            raise _option_differs(name, target, ranks, step, how)
    return {name: next(iter(values)) for name, values in seen.items()}


def require_same_decay(group: Sequence[Holders], own: dict[str, Any], step: int) -> None:
    """An option may grow with the number of ranks, but that turns no weight decay on or off."""
    name = "weight_decay"
    if name not in own:
        return
    for holders in group:
        odd = {
            piece.source.rank: value
            for piece, record in holders.steps
            if (value := (record.held.options or {}).get(name)) is not None
            and record.gradient is not None
            and bool(value) != bool(own[name])
        }
        if odd:
            how = (
                f"it is {odd[min(odd)]}, and {own[name]} on one rank. Sharding may have changed "
                "the name or the shape by which it is put in a parameter group."
            )
            raise _option_differs(name, holders.target, tuple(sorted(odd)), step, how)


def _option_differs(
    name: str, target: Target, ranks: tuple[int, ...], step: int, how: str
) -> Mismatch:
    return Mismatch(
        f"the option {name} of {target.label} differs on {show_ranks(ranks)} at step {step}: {how}",
        operator=target.name,
        phase="update",
        step=step,
        ranks=ranks,
        cause=f"the option {name} differs",
    )
