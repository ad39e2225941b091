"""Generated cases. They are built from any source of choices, so nothing here needs Hypothesis."""

from simparallel.testing.cases.case import Case, OnStage, check_derivatives, primitive
from simparallel.testing.cases.values import masked, repeated, revealing, sprinkled, tied

__all__ = [
    "Case",
    "OnStage",
    "check_derivatives",
    "masked",
    "primitive",
    "repeated",
    "revealing",
    "sprinkled",
    "tied",
]
