"""Backward operators that are written out. MindSpore plans none, so it sets them no limits."""

from __future__ import annotations

from simparallel.planner.rulebook.entries import ENTRIES, Entry, no_limits

for _name in (
    "BatchNormGrad",
    "Conv2DBackpropFilter",
    "Conv2DBackpropInput",
    "MaxPoolGradWithArgmax",
):
    ENTRIES[_name] = Entry(no_limits)
