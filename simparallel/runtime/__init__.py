"""Runs programs."""

from simparallel.runtime.stepper import Outcome, Placed, Stepper

__all__ = ["Outcome", "Placed", "Stepper"]
