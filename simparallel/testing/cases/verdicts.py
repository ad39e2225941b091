"""What becomes of a generated check that shows nothing."""

from __future__ import annotations

from collections.abc import Callable

from simparallel.checking import Report
from simparallel.errors import Inconclusive

# The keywords of `sp.check` that `sp.simulate` lacks.
OF_CHECK = ("precision", "randomize", "seed")


def report_of(check: Callable[[], Report]) -> Report:
    """The report of a check, even an inconclusive one."""
    try:
        return check()
    except Inconclusive as error:
        report: Report = error.report
        return report


def conclusive(report: Report) -> Report:
    """Raises Inconclusive for a false report.

    A running Hypothesis test draws another example instead, and fails if it finds too few.
    """
    if report:
        return report
    import hypothesis  # which is slow to load, and a campaign does without

    if hypothesis.currently_in_test_context():
        hypothesis.event("inconclusive", report.reason)
        hypothesis.reject()
    raise Inconclusive(report.reason, report=report)
