"""A plan, described in the terms in which MindSpore reports its own."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from simparallel.graph import Value
from simparallel.layout import Axis, Layout
from simparallel.report import Plan
from simparallel.tracing.job import input_name


def device_matrix(layout: Layout, others: Iterable[Axis] = ()) -> tuple[list[int], list[Any]]:
    """The device matrix and tensor map of a layout. `others` are axes on which it holds copies.

    A dimension that is split on several axes has a list of them in the map.
    """
    used = [axis for axes in layout.dims for axis in axes]
    for axis in others:
        if all(axis.independent_of(other) for other in used):
            used.append(axis)
    edges = {1, len(layout.ranks)} | {n for size, stride in used for n in (stride, size * stride)}
    strides = sorted(edges)
    matrix = [high // low for low, high in itertools.pairwise(strides)][::-1] or [1]
    mapped = [[strides.index(x.stride) for x in axes if x.size > 1] or [-1] for axes in layout.dims]
    return matrix, [entry if len(entry) > 1 else entry[0] for entry in mapped]


def parameter_layouts(plan: Plan | None, construct: Callable[..., Any]) -> dict[str, Any]:
    """`Cell.parameter_layout_dict`. Inputs take the names of `construct`'s arguments."""
    if plan is None or not plan.partition.settings.partitions:
        return {}
    partition = plan.partition
    arguments = inspect.getfullargspec(construct).args[1:]
    names = {input_name(index): name for index, name in enumerate(arguments)}
    axes: dict[Value, list[Axis]] = {}
    for node in reversed(list(partition.chosen)):
        of_user = [axis for entry in partition.placements[node].axes.values() for axis in entry]
        axes.update(dict.fromkeys(node.inputs, of_user))
    found = {}
    for leaf in partition.graph.leaves:
        kind, name, value = leaf.kind, leaf.name, leaf.value
        if kind in ("input", "state"):
            home = partition.home(value)
            owner = value.like if value.like and value.like.shape == value.shape else value
            layout = partition.gathered.get(owner, home)
            parts = layout.copies // home.copies
            group = f"{parts}-optimizer" if parts > 1 else ""
            others = axes.get(owner, ()) if kind == "state" else ()
            shape = [span.stop - span.start for span in layout.box(value.shape, layout.ranks[0])]
            found[names.get(name, name)] = (*device_matrix(layout, others), shape, 0, True, group)
    return found
