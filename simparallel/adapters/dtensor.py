"""PyTorch's DTensor: its meshes and placements as layouts, and a check of its shards."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from simparallel.errors import Mismatch, Unsupported
from simparallel.foreign.shards import judge_of, require_right
from simparallel.layout import Layout
from simparallel.layout.mesh import Mesh, Strided, mesh_of
from simparallel.runtime.arrays import as_array
from simparallel.runtime.sharded import require_layout

__all__ = ["check", "from_layout", "to_layout", "to_mesh"]

_REDUCTIONS = {"sum": "sum", "avg": "mean", "max": "max", "min": "min", "product": "prod"}


def to_mesh(device_mesh: Any) -> Mesh:
    """A DeviceMesh as a Mesh. Dimensions that have no names are "dim0", "dim1" and so on."""
    if not hasattr(device_mesh, "mesh_dim_names"):
        raise TypeError(f"A DeviceMesh is needed, not {device_mesh!r}.")
    ranks = device_mesh.mesh
    names = device_mesh.mesh_dim_names or [f"dim{i}" for i in range(ranks.ndim)]
    return Mesh(dict(zip(names, ranks.shape)), ranks=ranks.tolist())


def to_layout(mesh: Any, placements: Sequence[Any], ndim: int) -> Layout:
    """The layout of a tensor of `ndim` dimensions. `mesh` is a DeviceMesh or a Mesh."""
    mesh = mesh if isinstance(mesh, Mesh) else to_mesh(mesh)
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
    placements.update(dict.fromkeys(mesh._names(layout.partial), Partial(reduce_op)))
    for dim, axes in enumerate(layout.dims):
        names, parts = mesh._names(axes), (layout.parts and layout.parts[dim]) or [1] * len(axes)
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
        return
    label = tuple(tensor.shape), str(tensor.placements)
    held = {dist.get_rank(): (label, as_array(tensor.to_local(), "The local tensor"))}
    for dim in range(mesh.ndim):
        parts: list[Any] = [None] * mesh.size(dim)
        dist.all_gather_object(parts, held, group=mesh.get_group(dim))
        held = {rank: item for part in parts for rank, item in part.items()}
    judge = judge_of(expected, inputs, exact)
    shape = judge.expected.shape
    for rank, ((claimed, placements), _) in sorted(held.items()):
        if claimed != shape or placements != held[min(held)][0][1]:
            raise Mismatch(
                f"Rank {rank} describes the DTensor as {claimed} with placements {placements}; "
                f"expected {shape} with {held[min(held)][0][1]}.",
                ranks=(rank,),
                cause="shape",
            )
    layout = to_layout(mesh, tensor.placements, len(shape))
    shards = {rank: array for rank, (_, array) in held.items()}
    require_right(judge, shards, layout)


def _held(layout: Layout, dim: int, size: int) -> list[list[int]]:
    """The indices that each position holds along one dimension."""
    blocks = Layout(layout.ranks, (layout.dims[dim],)).blocks
    indices = list(map(np.ndarray.tolist, layout.indices(dim, size)))
    return [indices[block] for block in blocks]
