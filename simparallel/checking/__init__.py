"""Compares a sharded run with the unsharded one."""

from simparallel.checking.checker import Checker
from simparallel.checking.result import Report

__all__ = ["Checker", "Report"]
