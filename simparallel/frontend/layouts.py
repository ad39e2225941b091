"""MindSpore 2's form of `shard`: a device matrix with named axes, and a layout for each tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from simparallel import layout
from simparallel.errors import Unsupported
from simparallel.layout.layout import Axes, Axis, offsets
from simparallel.layout.mesh import Mesh

_INTERLEAVED = "interleaved_parallel"


class Turns(NamedTuple):
    """Dimension `dim` has `blocks` equal blocks, and each of `count` turns takes a part of each."""

    dim: int
    blocks: int
    count: int  # type: ignore[assignment]


@dataclass(frozen=True)
class Interleaved(layout.Layout):
    """A tensor that is worked on in turns. The other fields say how each turn's part lies."""

    turns: Turns = Turns(0, 1, 1)  # noqa: RUF009


def of_one_turn(entry: Any) -> Any:
    """An entry of a strategy, without its interleaving."""
    if not isinstance(entry, Interleaved):
        return entry
    return layout.Layout(entry.ranks, entry.dims, mesh=entry.mesh)


class Layout:
    """A device matrix whose axes have names, as in `Layout((2, 4), ("dp", "mp"))`.

    Call it with one entry per dimension to describe a tensor for `shard`: the name of an axis,
    a tuple of names from major to minor, or "None". `rank_list` fills the matrix, row by row. A
    last axis "interleaved_parallel" has no ranks: an operator takes its parts in turns.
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
        axes, count = dict(zip(alias_name, device_matrix)), math.prod(device_matrix)
        self._named = Mesh(axes)
        if rank_list is not None and len(rank_list) != count:
            raise ValueError(f"rank_list must list {count} ranks: {rank_list}.")
        self._turns = axes.pop(_INTERLEAVED, 1)
        self._mesh, self._listed = Mesh(axes), None
        if rank_list is not None and list(rank_list) != list(range(count)):
            if self._turns > 1:
                raise Unsupported(f"A rank_list beside {_INTERLEAVED!r} is not supported.")
            self._listed = _listed_axes(Mesh(axes, ranks=rank_list))

    def __call__(self, *tensor_map: Any) -> layout.Layout:
        entries = [entry if isinstance(entry, tuple) else (entry,) for entry in tensor_map]
        entries = [tuple([x for x in names if x != "None"]) for names in entries]
        self._named.layout(*entries)  # which refuses an unknown or a repeated name
        of_ranks = [[x for x in names if x != _INTERLEAVED] for names in entries]
        if self._listed:
            ranks, axes = self._listed
            return layout.Layout(
                ranks, tuple([sum([axes[x] for x in names], ()) for names in of_ranks])
            )
        found = self._mesh.layout(*of_ranks)
        for dim, names in enumerate(entries):
            if _INTERLEAVED in names and self._turns > 1:
                blocks = math.prod(
                    [self._mesh.shape[x] for x in names[: names.index(_INTERLEAVED)]]
                )
                turns = Turns(dim, blocks, self._turns)
                return Interleaved(found.ranks, found.dims, mesh=found.mesh, turns=turns)
        return found

    def __repr__(self) -> str:
        return f"Layout({tuple(self._named.shape.values())}, {tuple(self._named.shape)})"


def _listed_axes(mesh: Mesh) -> tuple[range, dict[str, Axes]]:
    """A mesh's ranks in order, and the axes of that order along which each of its own runs."""
    first = mesh.ranks[0]
    distances, found = [rank - first for rank in mesh.ranks], {}
    for name, (size, stride) in mesh.axes.items():
        steps, axes = distances[: size * stride : stride], []
        while len(steps) > 1:
            run = next((n for n, step in enumerate(steps) if step != n * steps[1]), len(steps))
            axes.append(Axis(run, steps[1]))
            steps = steps[::run]
        found[name] = tuple(reversed(axes))
    if offsets(sum(found.values(), ())) != distances or sorted(distances) != list(range(mesh.size)):
        raise Unsupported(
            f"The rank_list {list(mesh.ranks)} is not supported. It must be consecutive ranks, in "
            "order or as a reshape and a transpose would leave them."
        )
    return range(first, first + mesh.size), found
