"""Runs programs."""

from simparallel.runtime.sharded import ShardedArray
from simparallel.runtime.stepper import Outcome, Run, Stepper

__all__ = ["Outcome", "Run", "ShardedArray", "Stepper"]
