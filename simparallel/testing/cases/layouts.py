"""Meshes, and layouts on them."""

from __future__ import annotations

import math

from simparallel.host.types import Shape
from simparallel.layout import SPLITS, Layout
from simparallel.layout.mesh import Mesh
from simparallel.planner.strategy import divisors
from simparallel.testing.cases.draws import Source

_AXES = ("dp", "tp", "cp", "ep", "pp")


def mesh(draw: Source, devices: int, max_axes: int, permuted: bool) -> Mesh:
    sizes, left = [], devices
    for _ in range(draw.integer(1, max_axes) - 1):
        if proper := divisors(left)[1:-1]:
            sizes.append(draw.choice(proper))
            left //= sizes[-1]
    names = [*_AXES, *[f"axis{index}" for index in range(len(_AXES), max_axes)]]
    ranks = None
    if permuted and draw.one_in(3):
        pool = list(range(devices))
        ranks = [pool.pop(draw.integer(0, len(pool) - 1)) for _ in range(devices)]
    return Mesh(dict(zip(names, [*sizes, left])), ranks=ranks)


def convention(draw: Source, split: str | None) -> str:
    return split or draw.choice(SPLITS)


def layout(
    draw: Source, on: Mesh, ndim: int, shape: Shape | None, split: str, partial: bool
) -> Layout:
    """Each axis, in a drawn order, goes to a dimension that it fits, a pending sum or nowhere."""
    dims: list[list[str]] = [[] for _ in range(ndim)]
    pending: list[str] = []
    names = list(on.shape)
    while names:
        name = names.pop(draw.integer(0, len(names) - 1))
        places = [
            axes
            for dim, axes in enumerate(dims)
            if shape is None
            or split != "even"
            or shape[dim] % math.prod([on.shape[axis] for axis in (*axes, name)]) == 0
        ]
        if partial:
            places.append(pending)
        draw.choice([[], *places]).append(name)
    return on.layout(*[tuple(axes) or None for axes in dims], partial=pending, split=split)


def fitting_shape(draw: Source, layouts: tuple[Layout, ...]) -> Shape:
    """A small shape that all these layouts can hold."""
    splits = zip(*[x.splits for x in layouts])
    if all(x.split != "even" for x in layouts):
        return tuple([draw.integer(1, 13) for _ in splits])
    return tuple([math.lcm(*counts) * draw.integer(1, 3) for counts in splits])
