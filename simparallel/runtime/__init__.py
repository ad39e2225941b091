"""Runs programs."""

from simparallel.runtime.stepper import Outcome, Run, Stepper

__all__ = ["Outcome", "Run", "Stepper"]
