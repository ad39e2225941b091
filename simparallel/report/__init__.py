"""Plans as people see them: figures, text, JSON and HTML."""

from simparallel.report.plan import Explanation, Plan, explain

__all__ = ["Explanation", "Plan", "explain"]
