"""Runs programs."""

from simparallel.runtime.stepper import Outcome, Stepper

__all__ = ["Outcome", "Stepper"]
