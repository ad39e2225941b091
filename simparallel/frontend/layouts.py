"""MindSpore 2's form of `shard`: a device matrix with named axes, and a layout for each tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from simparallel import layout
from simparallel.errors import Unsupported
from simparallel.layout.mesh import Mesh


class Layout:
    """A device matrix whose axes have names, as in `Layout((2, 4), ("dp", "mp"))`.

    Call it with one entry per dimension to describe a tensor for `shard`: the name of an axis,
    a tuple of names from major to minor, or "None".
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
        if "interleaved_parallel" in alias_name:
            raise Unsupported("The axis 'interleaved_parallel' is not supported.")
        self._mesh = Mesh(dict(zip(alias_name, device_matrix)))
        if rank_list is not None and list(rank_list) != list(self._mesh.ranks):
            raise Unsupported("A rank_list that reorders or leaves out ranks is not supported.")

    def __call__(self, *tensor_map: Any) -> layout.Layout:
        entries = [entry if isinstance(entry, tuple) else (entry,) for entry in tensor_map]
        return self._mesh.layout(*[tuple(x for x in names if x != "None") for names in entries])

    def __repr__(self) -> str:
        return f"Layout({tuple(self._mesh.shape.values())}, {tuple(self._mesh.shape)})"
