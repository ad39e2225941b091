"""Runs a case on one device, and on a mesh of JAX's virtual CPU devices."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from simparallel.frameworks.case import Case
from simparallel.frameworks.framework import Refused, Sharded, defined
from simparallel.frameworks.jax import source
from simparallel.frameworks.jax.source import script
from simparallel.host.types import Array

__all__ = ["cause", "outputs", "prepare", "script", "sharded", "unsharded"]

_COLLECTIVE = re.compile(r" (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)\(")


def prepare(devices: int) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_enable_x64", True)


def outputs(case: Case) -> dict[str, Array]:
    with jax.enable_x64(True):
        found = _unplaced(source.function(case), case.origin).eval_shape(*_arrays(case))[0]
    return {
        jax.tree_util.keystr(path): np.ones(leaf.shape, leaf.dtype)
        for path, leaf in jax.tree.leaves_with_path(found)
    }


def unsharded(case: Case) -> list[Array]:
    return [np.array(x) for x in _unplaced(source.function(case), case.origin)(*_arrays(case))]


@functools.lru_cache(maxsize=16)
def _unplaced(text: str, origin: Any) -> Any:
    """Kept, so that runs on disturbed operands are compiled once."""
    return _jitted(text, origin, lambda x, *_: x)


def _jitted(text: str, origin: Any, put: Callable[..., Any]) -> Any:
    return jax.jit(functools.partial(defined(text, origin)["f"], put))


def _arrays(case: Case) -> list[Array]:
    return [x.array for x in case.operands.values()]


def sharded(case: Case) -> Sharded:
    devices, shape = jax.devices()[: case.mesh.size], case.mesh.shape
    mesh = jax.sharding.Mesh(np.reshape(devices, tuple(shape.values())), tuple(shape))

    def put(x: Any, *spec: Any) -> Any:
        return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P(*spec)))

    try:
        compiled = _jitted(source.function(case), case.origin, put).lower(*_arrays(case)).compile()
        results = [_by_device(x, len(devices)) for x in compiled(*_arrays(case))]
    except Exception as error:
        raise Refused(f"{type(error).__name__}: {error}") from None
    kinds = {name.replace("-", "_") for name in _COLLECTIVE.findall(compiled.as_text())}
    return Sharded(results, frozenset(kinds))


def _by_device(array: Any, count: int) -> list[Array]:
    """The whole array with each device's own shard in it, since replicas may differ."""
    seen = [np.array(array) for _ in range(count)]
    for shard in array.addressable_shards:
        seen[shard.device.id][shard.index] = shard.data
    return seen


def cause(case: Case) -> str:
    operators = " then ".join(step.operator for step in case.steps)
    return f"the gradient of {operators}" if case.upstream else operators
