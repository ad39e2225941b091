"""Solves one Problem: by elimination where that proves the optimum, otherwise with HiGHS."""

from __future__ import annotations

import math

import numpy as np

from simparallel.planner.ledger import Ledger, Peak
from simparallel.planner.partition import Partition
from simparallel.planner.search.elimination import eliminate
from simparallel.planner.search.integer import IntegerProgram, Linear, Solution, SolverFailed
from simparallel.planner.search.problem import Problem
from simparallel.planner.search.sums import Choice, Sum
from simparallel.planner.search.varying import Clock

# The largest table that a shared move may become for elimination.
_SHARED_CELLS = 1 << 18
# Sums of the same terms in another order differ by less.
_ROUNDING = 1e-12
# The solver's tolerances are absolute: objectives are scaled to about this, and limits to 1.
_SCALE, _TOLERANCE = 1e6, 1e-6


def cheapest(problem: Problem, clock: Clock) -> Solution:
    """The best choice within the memory limit."""
    free = unconstrained(problem, clock)
    limit = problem.settings.memory_limit
    if limit is None or free.choice is None or (peak := _peak(problem, free.choice)).bytes <= limit:
        return free
    # Memory is bounded only at the moments at which a plan that was tried has overflowed.
    program = IntegerProgram(problem.sizes)
    objective = program.linear(problem.objective)
    unit, bound = _unit(problem.objective.at(free.choice)), free.bound
    moments: dict[tuple[int, int], float] = {}
    while True:
        # A moment comes up again only if the solver's tolerance let a few bytes through.
        margin = moments[peak[1:]] = (
            2 * moments[peak[1:]] + limit * _TOLERANCE + 1 if peak[1:] in moments else 0
        )
        held = program.linear(problem.memory(peak.time, peak.rank))
        program.require(held, limit + 0.5 - margin, limit + 0.5)
        found = program.minimise(objective, unit, clock)
        bound = max(bound, found.bound)
        if found.choice is None or (peak := _peak(problem, found.choice)).bytes <= limit:
            return found._replace(bound=bound)


def smallest(problem: Problem, start: Choice, clock: Clock) -> tuple[int, Choice, bool]:
    """The lowest peak of memory, a choice that has it, and whether none is proven to be lower."""
    program = IntegerProgram(problem.sizes)
    for scope, array in problem.objective.tables.items():
        if not np.isfinite(array).all():
            program.linear(Sum({scope: array}))
    peak, moments = _peak(problem, start), set()
    best, choice = peak.bytes, start
    top, unit = program.variables(1), float(best)
    while peak[1:] not in moments:
        moments.add(peak[1:])
        columns, weights, constant = program.linear(problem.memory(peak.time, peak.rank))
        program.require(
            Linear(np.append(columns, top), np.append(weights, -unit), constant), 0, unit
        )
        found = program.minimise(Linear(top, np.array([unit])), _unit(unit), clock)
        if found.choice is not None and (peak := _peak(problem, found.choice)).bytes < best:
            best, choice = peak.bytes, found.choice
        if not found.proven or best < found.bound + 0.5:
            return best, choice, found.proven
    return best, choice, True


def unconstrained(problem: Problem, clock: Clock) -> Solution:
    objective, best = problem.objective, Solution(None, 0.0, False)
    for cells in (_SHARED_CELLS, 0):
        if found := eliminate(objective.relaxed(cells), problem.sizes):
            choice, bound = found
            if bound == math.inf:
                return Solution(None, bound, True)
            best = Solution(choice, bound, objective.at(choice) <= bound * (1 + _ROUNDING))
            break
    if best.proven:
        return best
    program = IntegerProgram(problem.sizes)
    form = program.linear(objective)
    try:
        solved = program.minimise(form, _unit(max(best.bound, form.constant)), clock)
    except SolverFailed:
        if best.choice is None:
            raise
        return best  # with its gap
    choices = [x.choice for x in (best, solved) if x.choice is not None]
    better = min(choices, key=objective.at) if choices else None
    return Solution(better, max(best.bound, solved.bound), solved.proven)


def _unit(size: float) -> float:
    return size / _SCALE or 1.0


def _peak(problem: Problem, choice: Choice) -> Peak:
    return Ledger(Partition(problem.graph, problem.settings, problem.strategies(choice))).peak
