"""Finds the first module whose output differs, without knowing how activations are sharded."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch.nn import Module

from simparallel.torch.twin import tensors

# A module's sum, and sum of squares.
Sums = tuple[float, float]


class Outputs:
    """The sums of each module's outputs, in the order in which the modules first returned."""

    def __init__(self) -> None:
        self._sums: dict[Module, Sums] = {}

    def add(self, module: Module, output: Any) -> None:
        x = tensors.first_tensor(output)
        if x is None or not x.is_floating_point() or x.ndim == 0 or not tensors.has_memory(x):
            return
        values = tensors.wide(tensors.view(x))
        total, squares = self._sums.get(module, (0.0, 0.0))
        self._sums[module] = total + float(values.sum()), squares + float(values @ values)

    def by_name(self, roots: Iterable[Module]) -> dict[str, Sums]:
        names = {x: name for root in reversed(list(roots)) for name, x in root.named_modules()}
        named = {tensors.plain_name(names.get(x, "") + ".")[:-1]: v for x, v in self._sums.items()}
        return {name: sums for name, sums in named.items() if name}


def first_to_differ(own: Mapping[str, Sums], ranks: list[Mapping[str, Sums]], share: float) -> str:
    """Whole, sharded or partial, the ranks' outputs add up to some copies of the twin's."""
    for name, (total, squares) in own.items():
        if not all(name in rank for rank in ranks):
            continue
        totals, all_squares = (sum(rank[name][i] for rank in ranks) for i in (0, 1))
        if not any(
            abs(all_squares - copies * squares) <= share * copies * squares
            or abs(totals - copies * total) <= share * copies * squares**0.5
            for copies in range(1, len(ranks) + 1)
        ):
            return name
    return ""
