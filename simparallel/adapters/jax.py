"""JAX's NamedSharding as a layout, and a check of a jax.Array's shards.

A device's rank is its place in `jax.devices()`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from simparallel.errors import Unsupported
from simparallel.foreign import assert_shards
from simparallel.layout import Layout
from simparallel.layout.mesh import Mesh, mesh_of
from simparallel.sharded.array import require_layout

__all__ = ["check", "from_layout", "to_layout", "to_mesh"]


def to_mesh(mesh: Any) -> Mesh:
    """A jax.sharding.Mesh as a Mesh. An AbstractMesh has its ranks in row-major order."""
    ranks = list(map(_rank, mesh.devices.flat)) if isinstance(mesh, jax.sharding.Mesh) else None
    return Mesh({str(name): size for name, size in mesh.shape.items()}, ranks=ranks)


def to_layout(sharding: Any, ndim: int) -> Layout:
    """The layout of an array of `ndim` dimensions. Unreduced axes hold a pending sum."""
    if not isinstance(sharding, jax.sharding.Sharding):
        raise TypeError(f"A jax.sharding.Sharding is needed, not {sharding!r}.")
    if not isinstance(sharding, NamedSharding):
        if not sharding.is_fully_replicated:
            raise Unsupported(f"A {type(sharding).__name__} is not supported; a NamedSharding is.")
        ranks = sorted(map(_rank, sharding.device_set))
        return Mesh(devices=len(ranks), ranks=ranks).layout(*[None] * ndim)
    spec = sharding.spec
    entries = list(getattr(spec, "partitions", spec))
    if len(entries) > ndim:
        raise ValueError(f"{spec} does not fit an array of {ndim} dimensions.")
    if any(entry is PartitionSpec.UNCONSTRAINED for entry in entries):
        raise ValueError(f"{spec} leaves a dimension unconstrained, so it is no one layout.")
    dims = [[str(name) for name in x] if isinstance(x, tuple) else x and str(x) for x in entries]
    partial = [str(name) for name in getattr(spec, "unreduced", ())]
    return to_mesh(sharding.mesh).layout(*dims, *[None] * (ndim - len(dims)), partial=partial)


def from_layout(layout: Layout, devices: Sequence[Any] | None = None) -> Any:
    """A NamedSharding in which rank r is `devices[r]`; by default `jax.devices()[r]`."""
    require_layout(layout)
    if layout.parts or layout.ranges or layout.reduction != "sum":
        raise Unsupported(f"A NamedSharding cannot describe the layout {layout}.")
    mesh, devices = mesh_of(layout), jax.devices() if devices is None else devices
    if max(mesh.ranks) >= len(devices):
        raise ValueError(
            f"{mesh} needs {max(mesh.ranks) + 1} devices, and there are {len(devices)}. On a CPU, "
            'call jax.config.update("jax_num_cpu_devices", n) first.'
        )
    grid = np.array([devices[rank] for rank in mesh.ranks]).reshape(*mesh.shape.values())
    kinds = (AxisType.Explicit if layout.partial else AxisType.Auto,) * grid.ndim
    entries = [mesh.names_of(axes) or None for axes in layout.dims]
    spec = PartitionSpec(*entries, unreduced=set(mesh.names_of(layout.partial)))
    return NamedSharding(jax.sharding.Mesh(grid, tuple(mesh.shape), axis_types=kinds), spec)


def check(array: Any, expected: Any, *, inputs: Any = None, exact: bool = False) -> None:
    """`assert_shards` on what each device holds of a jax.Array."""
    __tracebackhide__ = True
    if not isinstance(array, jax.Array):
        raise TypeError(f"A jax.Array is needed, not a {type(array).__name__}.")
    if not array.is_fully_addressable:
        raise Unsupported("An array that other processes hold a part of is not supported.")
    shards = {_rank(shard.device): shard.data for shard in array.addressable_shards}
    layout = to_layout(array.sharding, array.ndim)
    assert_shards(shards, expected, layout, inputs=inputs, exact=exact)


def _rank(device: Any) -> int:
    return int(jax.devices(device.platform).index(device))
