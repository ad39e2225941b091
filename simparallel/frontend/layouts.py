"""MindSpore 2's form of `shard`: a device matrix with named axes, and a layout for each tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from simparallel import layout
from simparallel.layout.mesh import Mesh

_INTERLEAVED = "interleaved_parallel"


class Layout:
    """A device matrix whose axes have names, as in `Layout((2, 4), ("dp", "mp"))`.

    Call it with one entry per dimension to describe a tensor for `shard`: the name of an axis,
    a tuple of names from major to minor, or "None". A last axis "interleaved_parallel" lets a rank
    overlap parts of its slice, and changes no result. `shard` reads no `rank_list`, as in
    MindSpore.
    """

    def __init__(
        self,
        device_matrix: tuple[int, ...],
        alias_name: tuple[str, ...],
        rank_list: Sequence[int] | None = None,
    ) -> None:
        if not (isinstance(device_matrix, tuple) and isinstance(alias_name, tuple)):
            raise TypeError('Layout takes two tuples, as in Layout((2, 4), ("dp", "mp")).')
        if not len(device_matrix) == len(alias_name) == len(set(alias_name) - {"", "None"}):
            raise ValueError(
                f"Each axis of {device_matrix} needs a name of its own, other than 'None'. "
                f"The names given are {alias_name}."
            )
        if _INTERLEAVED in alias_name[:-1]:
            raise ValueError(f"{_INTERLEAVED!r} must be the last axis of {alias_name}.")
        axes = dict(zip(alias_name, device_matrix))
        self._unsplit = ("None", _INTERLEAVED) if axes.pop(_INTERLEAVED, None) else ("None",)
        self._mesh = Mesh(axes)
        if rank_list is not None and len(rank_list) != math.prod(device_matrix):
            raise ValueError(f"rank_list must list {math.prod(device_matrix)} ranks: {rank_list}.")

    def __call__(self, *tensor_map: Any) -> layout.Layout:
        entries = [entry if isinstance(entry, tuple) else (entry,) for entry in tensor_map]
        split = [tuple(x for x in names if x not in self._unsplit) for names in entries]
        return self._mesh.layout(*split)

    def __repr__(self) -> str:
        return f"Layout({tuple(self._mesh.shape.values())}, {tuple(self._mesh.shape)})"
