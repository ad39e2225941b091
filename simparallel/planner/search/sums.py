"""Quantities, such as seconds or bytes, as sums of small tables over the choices of strategies."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from simparallel.planner.search.varying import Scope, Varying, joint, spread

# For each choice, the number of the candidate taken.
Choice = Sequence[int]


class Table(NamedTuple):
    scope: Scope
    array: NDArray[Any]

    @staticmethod
    def of(varying: Varying, measure: Callable[[Any], float]) -> Table:
        amounts = np.array([measure(value) for value in varying.values], float)
        return Table(varying.scope, np.asarray(amounts[varying.index]))

    def at(self, choice: Choice) -> Any:
        return self.array[tuple([choice[index] for index in self.scope])]


class Shared(NamedTuple):
    """Each table names an item, and an item's weight counts once however many tables name it.

    This is a move that several nodes need. Item 0 is no move, and weighs nothing.
    """

    tables: list[Table]
    weights: NDArray[np.float64]

    def at(self, choice: Choice) -> float:
        return float(sum(self.weights[item] for item in {int(t.at(choice)) for t in self.tables}))

    def parts(self) -> list[Shared]:
        """Groups of distinct tables that name no weighty item in common."""
        groups: list[tuple[set[int], list[Table]]] = []
        for table in {(t.scope, t.array.tobytes()): t for t in self.tables}.values():
            items = {item for item in np.unique(table.array).tolist() if self.weights[item]}
            if items:
                linked = [group for group in groups if not items.isdisjoint(group[0])]
                groups = [group for group in groups if items.isdisjoint(group[0])]
                tables = [other for group in linked for other in group[1]]
                groups.append((items.union(*[group[0] for group in linked]), [*tables, table]))
        return [Shared(tables, self.weights) for _, tables in groups]

    @property
    def cells(self) -> int:
        return math.prod(joint(self.tables)[1])

    def exact(self) -> Table:
        scope, shape = joint(self.tables)
        named = [spread(*table, scope) for table in self.tables]
        total = np.zeros(shape)
        for count, items in enumerate(named):
            weights = self.weights[items]
            for earlier in named[:count]:
                weights = np.where(items == earlier, 0, weights)
            total += weights
        return Table(scope, total)

    def least(self) -> list[Table]:
        """A lower bound: the items weigh at least their mean."""
        share = self.weights / len(self.tables)
        return [Table(scope, np.asarray(share[items])) for scope, items in self.tables]


@dataclass
class Sum:
    tables: dict[Scope, NDArray[np.float64]] = field(default_factory=dict)
    shared: list[Shared] = field(default_factory=list)

    def add(self, table: Table) -> None:
        if table.array.any():
            self.tables[table.scope] = self.tables.get(table.scope, 0) + table.array

    def share(self, shared: Shared) -> None:
        for part in shared.parts():
            if part.cells == max(table.array.size for table in part.tables):
                self.add(part.exact())
            else:
                self.shared.append(part)

    def at(self, choice: Choice) -> float:
        own = sum(float(Table(*item).at(choice)) for item in self.tables.items())
        return own + sum(part.at(choice) for part in self.shared)

    def relaxed(self, cells: int) -> Sum:
        """A lower bound made of tables alone. It is exact if no shared part has over `cells`."""
        result = Sum(dict(self.tables))
        for part in self.shared:
            for table in [part.exact()] if part.cells <= cells else part.least():
                result.add(table)
        return result
