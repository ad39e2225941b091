"""Sums of tables as an integer program, for HiGHS.

Each candidate has a 0-1 variable. Each table over several choices has a variable per cell, whose
marginals are those. Each item that tables share has a variable that is at least each one's claim.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from simparallel.errors import Unsupported
from simparallel.planner.search.sums import Shared, Sum
from simparallel.planner.search.varying import Clock, Scope

Indices = NDArray[np.intp]
_OPTIMAL, _OUT_OF_TIME, _INFEASIBLE = 0, 1, 2


class SolverFailed(Unsupported):
    """HiGHS gave up for another reason than time, which says nothing about the problem."""


class Linear(NamedTuple):
    columns: Indices
    weights: NDArray[np.float64]
    constant: float = 0.0


class Solution(NamedTuple):
    """`choice` is None if none was found. `bound` is infinite if there is none to find."""

    choice: list[int] | None
    bound: float
    proven: bool


class IntegerProgram:
    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes, self._width, self._height = sizes, 0, 0
        self._cells: dict[Scope, Indices] = {}
        self._entries: list[tuple[Indices, Indices, NDArray[np.float64]]] = []
        self._limits: list[tuple[int, float, float]] = []
        self._forbidden: list[Indices] = []

    def variables(self, count: int) -> Indices:
        """New variables, each from 0 upwards."""
        self._width += count
        return np.arange(self._width - count, self._width)

    def _rows(self, count: int, low: float, high: float) -> Indices:
        self._limits.append((count, low, high))
        self._height += count
        return np.arange(self._height - count, self._height)

    def _put(self, rows: Any, columns: Any, weights: Any) -> None:
        row, column, weight = (x.ravel() for x in np.broadcast_arrays(rows, columns, weights))
        self._entries.append((row, column, weight))

    def _cells_of(self, scope: Scope) -> Indices:
        if scope not in self._cells:
            shape = [self._sizes[choice] for choice in scope]
            cells = self._cells[scope] = self.variables(math.prod(shape)).reshape(shape)
            if len(scope) < 2:
                self._put(self._rows(1, 1, 1), cells, 1.0)
                return cells
            for axis, choice in enumerate(scope):
                rows = self._rows(shape[axis], 0, 0)
                self._put(rows, np.moveaxis(cells, axis, -1), 1.0)
                self._put(rows, self._cells_of((choice,)), -1.0)
        return self._cells[scope]

    def linear(self, quantity: Sum) -> Linear:
        """A form that is at least the quantity, and can equal it. It forbids infinite cells."""
        columns, weights, constant = [np.zeros(0, np.intp)], [np.zeros(0)], 0.0
        for scope, array in quantity.tables.items():
            finite = np.isfinite(array)
            least = float(np.min(array, where=finite, initial=math.inf)) if finite.any() else 0.0
            constant += least
            if scope:
                cells = self._cells_of(scope)
                self._forbidden.append(cells[~finite])
                used = finite & (array > least)
                columns.append(cells[used])
                weights.append(array[used] - least)
        for part in quantity.shared:
            variables, amounts = self._items(part)
            columns.append(variables)
            weights.append(amounts)
        return Linear(np.concatenate(columns), np.concatenate(weights), constant)

    def _items(self, part: Shared) -> tuple[Indices, NDArray[np.float64]]:
        items = np.unique(np.concatenate([table.array.ravel() for table in part.tables]))
        items = items[part.weights[items] > 0]
        variables = self.variables(len(items))
        for scope, named in part.tables:
            used, cells = part.weights[named] > 0, self._cells_of(scope)
            own, places = np.unique(named[used], return_inverse=True)
            rows = self._rows(len(own), -math.inf, 0)
            self._put(rows[places.ravel()], cells[used], 1.0)
            self._put(rows, variables[np.searchsorted(items, own)], -1.0)
        return variables, part.weights[items]

    def require(self, form: Linear, limit: float, unit: float) -> None:
        """Add `form <= limit`, in units that suit the solver's tolerances."""
        row = self._rows(1, -math.inf, (limit - form.constant) / unit)
        self._put(row, form.columns, form.weights / unit)

    def minimise(self, form: Linear, unit: float, clock: Clock) -> Solution:
        from scipy import optimize, sparse

        if clock.left <= 0:
            return Solution(None, 0.0, False)
        self._cells_of(())
        costs, upper = np.zeros(self._width), np.full(self._width, math.inf)
        np.add.at(costs, form.columns, form.weights / unit)
        for cells in self._forbidden:
            upper[cells] = 0
        singles = {scope[0]: cells for scope, cells in self._cells.items() if len(scope) == 1}
        integrality = np.zeros(self._width)
        for cells in singles.values():
            integrality[cells] = 1
        rows, columns, weights = map(np.concatenate, zip(*self._entries))
        places = rows.astype(np.int32), columns.astype(np.int32)
        matrix = sparse.csc_array((weights, places), (self._height, self._width))
        counts, low, high = zip(*self._limits)
        limits = optimize.LinearConstraint(matrix, np.repeat(low, counts), np.repeat(high, counts))
        result = optimize.milp(
            costs,
            integrality=integrality,
            bounds=optimize.Bounds(0, upper),
            constraints=limits,
            options={"mip_rel_gap": 0, "time_limit": max(clock.left, 1e-3)},
        )
        # SciPy gives a model that HiGHS rejects the same status as one without a solution.
        if result.status == _INFEASIBLE and result.message.startswith("The problem is infeasible"):
            return Solution(None, math.inf, True)
        if result.status not in (_OPTIMAL, _OUT_OF_TIME):
            raise SolverFailed(f"HiGHS cannot solve this search for strategies. {result.message}")
        proven = result.status == _OPTIMAL
        bound = result.fun if proven else result.get("mip_dual_bound")
        bound = form.constant + max(bound or 0.0, 0.0) * unit
        if result.x is None:
            return Solution(None, bound, False)
        choice = [0] * len(self._sizes)
        for number, cells in singles.items():
            choice[number] = int(result.x[cells].argmax())
        return Solution(choice, bound, proven)
