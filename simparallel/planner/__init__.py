"""From a graph and its strategies to layouts, and from those to a program."""

from simparallel.planner.plan import PlannedPartition
from simparallel.planner.settings import Settings

__all__ = ["PlannedPartition", "Settings"]
