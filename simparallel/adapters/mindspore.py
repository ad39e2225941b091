"""MindSpore's (device matrix, tensor map) as a layout. It does not need MindSpore.

A tensor map has one entry per dimension: an axis of the device matrix, counted from the right, or
-1 for none.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from simparallel.errors import Unsupported
from simparallel.layout import Axis, Layout, ways
from simparallel.layout.mesh import Mesh, mesh_of
from simparallel.sharded.array import require_layout

__all__ = ["from_layout", "to_layout"]


def to_layout(device_matrix: Sequence[int], tensor_map: Sequence[int], ranks: Any = None) -> Layout:
    """The layout, on a mesh whose axis "d0" is the matrix's last, and on a stage's `ranks`."""
    count = len(device_matrix)
    mesh = Mesh({f"d{count - 1 - i}": size for i, size in enumerate(device_matrix)}, ranks=ranks)
    for entry in tensor_map:
        if entry not in range(-1, count):
            raise ValueError(
                f"The tensor map {list(tensor_map)} has the entry {entry!r}, but the device matrix "
                f"{list(device_matrix)} allows -1 to {count - 1}."
            )
    return mesh.layout(*[None if entry == -1 else f"d{entry}" for entry in tensor_map])


def from_layout(layout: Layout) -> tuple[list[int], list[int]]:
    """The device matrix and the tensor map, over the layout's ranks in their order."""
    require_layout(layout)
    neighbours = [pair for axes in layout.dims for pair in itertools.pairwise(axes)]
    apart = any(major.stride != minor.stride * minor.size for major, minor in neighbours)
    shuffled = list(layout.ranks) != sorted(layout.ranks)
    if layout.partial or layout.parts or layout.ranges or apart or shuffled:
        raise Unsupported(f"A tensor map cannot describe the layout {layout} on {mesh_of(layout)}.")
    if neighbours:  # they become one axis
        merged = tuple(axes and (Axis(ways(axes), axes[-1].stride),) for axes in layout.dims)
        layout = Layout(layout.ranks, merged)
    matrix = list(mesh_of(layout).axes.values())
    tensor_map = [matrix[::-1].index(axes[0]) if axes else -1 for axes in layout.dims]
    return [axis.size for axis in matrix], tensor_map
