"""Plans as people see them: text, JSON and HTML."""

from simparallel.planner import Plan
from simparallel.report.explanation import Explanation, explain

Plan._explain = staticmethod(explain)

__all__ = ["Explanation", "explain"]
