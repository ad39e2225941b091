"""Runs a case on one device, and on a mesh of JAX's virtual CPU devices."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from simparallel.frameworks.case import Case, Origin
from simparallel.frameworks.framework import Refused, Sharded, defined
from simparallel.frameworks.jax import source
from simparallel.frameworks.jax.source import script
from simparallel.host.types import Array

__all__ = ["as_scripted", "cause", "outputs", "prepare", "script", "sharded", "unsharded"]

_COLLECTIVE = re.compile(r" (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)\(")
# These leave the partitioner alone, and side by side they compile four times as fast.
_PLAIN_CODE = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_cpu_use_fusion_emitters": False,
}


@functools.cache
def _quick() -> dict[str, Any]:
    """The options for plain code that this release of XLA has."""
    found = {}
    for name, value in _PLAIN_CODE.items():
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            jax.jit(lambda: 0).lower().compile({name: value})
            found[name] = value
    return found


def prepare(devices: int) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_enable_x64", True)


def outputs(case: Case) -> dict[str, Array]:
    with jax.enable_x64(True):
        function = _function(source.function(case), case.origin, _unmoved)
        found = jax.eval_shape(function, *_arrays(case))[0]
    return {
        jax.tree_util.keystr(path): np.ones(leaf.shape, leaf.dtype)
        for path, leaf in jax.tree.leaves_with_path(found)
    }


def unsharded(case: Case) -> list[Array]:
    return [np.array(x) for x in _unplaced(source.function(case), case.origin)(*_arrays(case))]


@functools.lru_cache(maxsize=16)
def _unplaced(text: str, origin: Origin | None) -> Any:
    """Kept, so that runs on disturbed operands are compiled once."""
    return jax.jit(_function(text, origin, _unmoved), compiler_options=_quick())


def _unmoved(x: Any, *spec: Any) -> Any:
    return x


def _function(text: str, origin: Origin | None, put: Callable[..., Any]) -> Any:
    return functools.partial(defined(text, origin)["f"], put)


def _arrays(case: Case) -> list[Array]:
    return [x.array for x in case.operands.values()]


def lowered(case: Case) -> Any:
    """The sharded program, ready to compile."""
    devices, shape = jax.devices()[: case.mesh.size], case.mesh.shape
    mesh = jax.sharding.Mesh(np.reshape(devices, tuple(shape.values())), tuple(shape))

    def put(x: Any, *spec: Any) -> Any:
        return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P(*spec)))

    return jax.jit(_function(source.function(case), case.origin, put)).lower(*_arrays(case))


def sharded(case: Case) -> Sharded:
    return _sharded(case, _quick())


def as_scripted(case: Case) -> Sharded:
    """With the compiler's defaults."""
    return _sharded(case, {})


def _sharded(case: Case, options: dict[str, Any]) -> Sharded:
    try:
        compiled = lowered(case).compile(options)
        results = jax.block_until_ready(compiled(*_arrays(case)))
    except Exception as error:
        raise Refused(f"{type(error).__name__}: {error}") from None
    kinds = {name.replace("-", "_") for name in _COLLECTIVE.findall(compiled.as_text())}
    return Sharded([_by_device(x, case.mesh.size) for x in results], frozenset(kinds))


def _by_device(array: Any, count: int) -> list[Array]:
    """The whole array with each device's own shard in it, since replicas may differ."""
    seen = [np.array(array) for _ in range(count)]
    for shard in array.addressable_shards:
        seen[shard.device.id][shard.index] = np.asarray(shard.data)
    return seen


def cause(case: Case) -> str:
    """The partitioner has a way of its own for each operand of an operator that is split."""
    split = [name for name, x in case.operands.items() if any(x.placing.dims)]
    if any(step.then and any(step.then.dims) for step in case.steps):
        split.append("y")
    return f"{case.operators}, with {' and '.join(split) or 'nothing'} split"
