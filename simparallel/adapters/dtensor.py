"""PyTorch's DTensor: its meshes and placements as layouts, and a check of its shards."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from simparallel.errors import Inconclusive, Mismatch, Unsupported
from simparallel.foreign.shards import judge_of, require_right
from simparallel.host.types import Array
from simparallel.layout import Layout
from simparallel.layout.mesh import Mesh, Strided, mesh_of
from simparallel.sharded.array import require_layout
from simparallel.sharded.conversion import as_array

__all__ = ["check", "from_layout", "to_layout", "to_mesh"]

_REDUCTIONS = {"sum": "sum", "avg": "mean", "max": "max", "min": "min", "product": "prod"}


def to_mesh(device_mesh: Any) -> Mesh:
    """A DeviceMesh as a Mesh. Dimensions that have no names are "dim0", "dim1" and so on.

    Ranks are in the order in which `full_tensor()` joins their shards: that of the process
    groups, which torch sorts whatever the order of the mesh.
    """
    grid = _grid(device_mesh)
    return _in_group_order(device_mesh, [Shard(0)] * grid.ndim, _places(device_mesh))


def _grid(device_mesh: Any) -> Array:
    if not hasattr(device_mesh, "mesh_dim_names"):
        raise TypeError(f"A DeviceMesh is needed, not {device_mesh!r}.")
    return np.array(device_mesh.mesh.tolist())


def _places(device_mesh: Any) -> list[Array]:
    """For each dimension, every rank's place in its process group, laid out as the mesh is."""
    grid, own = _grid(device_mesh), device_mesh.get_coordinate()
    found = []
    for dim in range(grid.ndim):
        places = grid.argsort(dim).argsort(dim)
        if own is not None and np.any(np.diff(grid, axis=dim) < 0):
            group = dist.get_process_group_ranks(device_mesh.get_group(dim))
            if group != sorted(group):  # made with sort_ranks=False, as the others will be
                line = grid[(*own[:dim], slice(None), *own[dim + 1 :])]
                np.moveaxis(places, dim, -1)[...] = [group.index(rank) for rank in line]
        found.append(places)
    return found


def _in_group_order(device_mesh: Any, placements: Sequence[Any], places: Sequence[Array]) -> Mesh:
    """The mesh on which a rank's coordinate along a splitting dimension is its place.

    `full_tensor()` works from the last dimension to the first. So ranks that have shared their
    data along a later dimension must have one place in an earlier one, or their results differ.
    """
    grid = _grid(device_mesh)
    if len(placements) != grid.ndim:
        raise ValueError(f"{device_mesh} needs one placement per axis, not {len(placements)}.")
    coordinates: list[Any] = list(np.indices(grid.shape))
    for dim, placement in enumerate(placements):
        if type(placement) not in (Shard, _StridedShard):
            continue
        coordinates[dim] = places[dim]
        for later in range(dim + 1, grid.ndim):
            if type(placements[later]) is not Replicate and np.ptp(places[dim], later).any():
                raise Unsupported(
                    f"The DeviceMesh {grid.tolist()} is not supported with dimension {dim} split "
                    f"and dimension {later} in use: the process groups of dimension {dim} sort "
                    "their ranks in different ways, so full_tensor() differs from rank to rank."
                )
    ranks = np.empty_like(grid)
    ranks[tuple(coordinates)] = grid
    names = device_mesh.mesh_dim_names or [f"dim{i}" for i in range(grid.ndim)]
    return Mesh(dict(zip(names, grid.shape)), ranks=ranks.tolist())


def to_layout(mesh: Any, placements: Sequence[Any], ndim: int) -> Layout:
    """The layout of a tensor of `ndim` dimensions. `mesh` is a DeviceMesh or a Mesh."""
    if not isinstance(mesh, Mesh):
        mesh = _in_group_order(mesh, placements, _places(mesh))
    if len(placements) != len(mesh.shape):
        raise ValueError(f"{mesh} needs one placement per axis, not {len(placements)}.")
    dims: list[list[Strided]] = [[] for _ in range(ndim)]
    partial = {}
    for name, placement in zip(mesh.shape, placements):
        if type(placement) in (Shard, _StridedShard):
            if not -ndim <= placement.dim < ndim:
                raise ValueError(f"{placement!r} does not fit a tensor of {ndim} dimensions.")
            dims[placement.dim].append(Strided(name, getattr(placement, "split_factor", 1)))
        elif type(placement) is Partial and placement.reduce_op in _REDUCTIONS:
            partial[name] = _REDUCTIONS[placement.reduce_op]
        elif type(placement) is not Replicate:
            raise Unsupported(f"The placement {placement!r} is not supported.")
    reduction, *others = {op for name, op in partial.items() if mesh.shape[name] > 1} or {"sum"}
    if others:
        raise Unsupported(
            f"{placements} has two kinds of pending reduction, which is not supported."
        )
    return mesh.layout(*dims, partial=[*partial], reduction=reduction, split="nested")


def from_layout(layout: Layout, shape: Sequence[int]) -> tuple[Any, ...]:
    """One placement per axis of the layout's mesh, which cut this shape as the layout does."""
    require_layout(layout)
    layout.require_fit(tuple(shape))
    mesh = mesh_of(layout)
    order, placements = list(mesh.shape), dict.fromkeys(mesh.shape, Replicate())
    reduce_op = next(op for op, ours in _REDUCTIONS.items() if ours == layout.reduction)
    placements.update(dict.fromkeys(mesh.names_of(layout.partial), Partial(reduce_op)))
    for dim, axes in enumerate(layout.dims):
        names, parts = mesh.names_of(axes), (layout.parts and layout.parts[dim]) or [1] * len(axes)
        for place, name in enumerate(names):
            # DTensor cuts in the mesh's order, so an axis steps over the later ones that are major.
            later = [x for x in names[:place] if order.index(x) > order.index(name)]
            factor = parts[place] * math.prod(mesh.shape[x] for x in later)
            placements[name] = _StridedShard(dim, split_factor=factor) if factor > 1 else Shard(dim)
    found = to_layout(mesh, list(placements.values()), len(shape))
    for dim, size in enumerate(shape):
        if _held(layout, dim, size) != _held(found, dim, size):
            raise Unsupported(
                f"DTensor cannot cut dimension {dim} of {tuple(shape)} as {layout} does."
            )
    return tuple(placements.values())


def check(tensor: Any, expected: Any, *, inputs: Any = None, exact: bool = False) -> None:
    """`assert_shards` on a DTensor's local tensors. Every rank of its mesh must call it.

    The shards travel as Python objects, so that DTensor's own redistribution is not relied on.
    """
    __tracebackhide__ = True
    if not isinstance(tensor, DTensor):
        raise TypeError(f"A DTensor is needed, not a {type(tensor).__name__}.")
    mesh = tensor.device_mesh
    if mesh.get_coordinate() is None:
        raise Inconclusive(
            f"Rank {dist.get_rank()} is not in the DTensor's mesh, so it can check nothing. Call "
            "check only where device_mesh.get_coordinate() is not None."
        )
    own = _Local(
        shape=tuple(tensor.shape),
        placements=str(tensor.placements),
        places=[mesh.get_local_rank(dim) for dim in range(mesh.ndim)],
        array=as_array(tensor.to_local(), "The local tensor"),
    )
    held = {dist.get_rank(): own}
    for dim in range(mesh.ndim):
        parts: list[Any] = [None] * mesh.size(dim)
        dist.all_gather_object(parts, held, group=mesh.get_group(dim))
        held = {rank: item for part in parts for rank, item in part.items()}
    judge = judge_of(expected, inputs, exact=exact)
    shape, placements = judge.expected.shape, held[min(held)].placements
    for rank, local in sorted(held.items()):
        if local.shape != shape or local.placements != placements:
            raise Mismatch(
                f"Rank {rank} describes the DTensor as {local.shape} with placements "
                f"{local.placements}; expected {shape} with {placements}.",
                ranks=(rank,),
                cause="shape",
            )
    grid = _grid(mesh)
    places = np.array([held[rank].places for rank in grid.flat]).T.reshape(-1, *grid.shape)
    ours = _in_group_order(mesh, tensor.placements, list(places))
    layout = to_layout(ours, tensor.placements, len(shape))
    require_right(judge, {rank: local.array for rank, local in held.items()}, layout)


class _Local(NamedTuple):
    """What one rank says of a DTensor. `places` are its ranks within the mesh's process groups."""

    shape: tuple[int, ...]
    placements: str
    places: list[int]
    array: Array


def _held(layout: Layout, dim: int, size: int) -> list[list[int]]:
    """The indices that each position holds along one dimension."""
    blocks = Layout(layout.ranks, (layout.dims[dim],)).blocks
    indices = [block.tolist() for block in layout.indices(dim, size)]
    return [indices[block] for block in blocks]
