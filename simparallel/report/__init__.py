"""Plans as people see them: figures, text, JSON and HTML."""

from simparallel.report.explanation import Explanation
from simparallel.report.plan import Plan, explain

__all__ = ["Explanation", "Plan", "explain"]
