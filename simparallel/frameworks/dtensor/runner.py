"""Runs a case on plain tensors, and on DTensors whose ranks are threads or processes."""

from __future__ import annotations

import contextlib
import datetime
import functools
import gc
import logging
import os
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch._dynamo  # DTensor's first operator imports it, which would take each process seconds
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.utils import _pytree as pytree

from simparallel.errors import TooLarge
from simparallel.frameworks.case import Case
from simparallel.frameworks.dtensor import source, threads
from simparallel.frameworks.dtensor.shadow import Shadow, first_wrong
from simparallel.frameworks.dtensor.source import script
from simparallel.frameworks.framework import Crashed, Refused, Sharded, defined
from simparallel.host.types import Array
from simparallel.sharded.conversion import as_array

__all__ = ["cause", "join", "on_own_rank", "outputs", "prepare", "script", "sharded", "unsharded"]

_GLOO_PATIENCE = datetime.timedelta(seconds=20)


def prepare(devices: int) -> None:
    _quiet()
    threads.install()
    gc.set_threshold(700, 10, 1000)  # full collections walk the caches, which took 6% of the time


def _quiet() -> None:
    torch.set_num_threads(1)
    logging.disable(logging.ERROR)
    gc.freeze()  # or every full collection walks all of torch


def outputs(case: Case) -> dict[str, Array]:
    found: dict[str, Array] = {}
    with _unwritten_memory_as_nan():
        result = _plain(case)[0]
    for path, leaf in pytree.tree_leaves_with_path(result):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
            suffix = pytree.keystr(path)
            if leaf.is_complex():
                found |= {f"{suffix}.real": _array(leaf.real), f"{suffix}.imag": _array(leaf.imag)}
            else:
                found[suffix] = _array(leaf)
    return found


@contextlib.contextmanager
def _unwritten_memory_as_nan() -> Iterator[None]:
    """Some kernels write nothing for a mode that they do not know. Such a call is not drawn."""
    before = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before, warn_only=warn_only)


def unsharded(case: Case) -> list[Array]:
    return [_array(result) for result in _plain(case)]


def _plain(case: Case) -> list[Any]:
    function, differentiated = defined(source.function(case), case.origin)["f"], case.differentiated
    tensors = [
        _tensor(x.array).requires_grad_(name in differentiated) for name, x in case.operands.items()
    ]
    state = torch.get_rng_state()
    results: list[Any] = function(*tensors)
    if not torch.equal(state, torch.get_rng_state()):
        raise ValueError("The case draws random numbers, so it has no one right result.")
    return results


def _tensor(array: Array) -> Any:
    if array.dtype.name == "bfloat16":
        return torch.tensor(array.astype(np.float32)).bfloat16()
    return torch.tensor(np.array(array, order="C"))


def _array(tensor: Any) -> Array:
    return np.array(as_array(tensor.resolve_neg(), "A result"))


def _whole(result: Any) -> Array:
    """A plain tensor that comes of DTensors claims to be whole on each rank."""
    return _array(result.full_tensor() if isinstance(result, DTensor) else result)


def _defined(case: Case) -> tuple[Callable[..., list[Any]], Callable[[int, Any], list[Any]]]:
    """The case's function, and what makes a rank's operands on a mesh."""
    text, arrays = source.operands(case)
    operands = functools.partial(
        defined(text, case.origin)["operands"], given=lambda index: _tensor(arrays[index])
    )
    return defined(source.function(case), case.origin)["f"], operands


def sharded(case: Case) -> Sharded:
    function, operands = _defined(case)

    def run(rank: int, mesh: Any) -> tuple[list[Array], frozenset[str]]:
        results = function(*operands(rank, mesh))
        collectives = threads.collectives()
        return [_whole(result) for result in results], collectives

    by_rank = threads.on_ranks(tuple(case.mesh.shape.values()), run)
    return Sharded(list(zip(*[arrays for arrays, _ in by_rank])), by_rank[0][1])


def cause(case: Case) -> str:
    function, operands = _defined(case)
    shadows = [Shadow() for _ in case.mesh.ranks]

    def run(rank: int, mesh: Any) -> None:
        given = operands(rank, mesh)
        with shadows[rank]:
            function(*given)

    with contextlib.suppress(Refused, Crashed, TooLarge):
        threads.on_ranks(tuple(case.mesh.shape.values()), run)
    if found := first_wrong(shadows):
        return found
    if any(step.then for step in case.steps):
        return "redistribute"
    return case.operators


def join(store: Path, rank: int, count: int) -> None:
    """Make this process one of `count` ranks, on Gloo over the loopback interface."""
    _quiet()
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    os.environ["GLOO_SOCKET_IFNAME"] = loopback
    dist.init_process_group("gloo", store.as_uri(), _GLOO_PATIENCE, count, rank)


def on_own_rank(case: Case) -> list[Array]:
    """The results as this process sees them, after `join`."""
    try:
        (function, operands), mesh = _defined(case), _mesh(tuple(case.mesh.shape.values()))
        _clear_sharding_prop_cache()
        results = function(*operands(dist.get_rank(), mesh))
        return [_whole(result) for result in results]
    except Exception as error:
        print(f"{type(error).__name__}: {error}", flush=True)
        os._exit(1)  # which frees the ranks that wait for this one


@functools.cache
def _mesh(sizes: tuple[int, ...]) -> Any:
    return init_device_mesh("cpu", sizes)
