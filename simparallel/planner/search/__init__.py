"""auto_parallel: the exact search for the strategies that were not given."""

from simparallel.planner.search.rounds import choose, does_not_fit

__all__ = ["choose", "does_not_fit"]
