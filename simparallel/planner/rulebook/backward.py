"""Backward operators that are written out. MindSpore plans none, so it sets them no limits."""

from __future__ import annotations

from simparallel.planner.rulebook.entries import Entry, no_limits

ENTRIES: dict[str, Entry] = {}

for _name in (
    "BatchNormGrad",
    "Conv2DBackpropFilter",
    "Conv2DBackpropInput",
    "MaxPoolGradWithArgmax",
):
    ENTRIES[_name] = Entry(no_limits)
