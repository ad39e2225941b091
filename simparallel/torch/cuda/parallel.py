"""The device arguments of torch's parallel wrappers, its loader of files and its compiler."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import _dispatch, _random
from torch.nn.parallel import DistributedDataParallel

from simparallel.torch.cuda import generators, placement
from simparallel.torch.patching import constant, is_torchs, replace, rewrite, wrap


def install() -> None:
    rewrite(
        DistributedDataParallel,
        "__init__",
        device_ids=_no_devices,
        output_device=constant(None),
    )
    replace(DistributedDataParallel, "_passing_sync_batchnorm_handle", constant(None))
    rewrite(FullyShardedDataParallel, "__init__", device_id=lambda x: placement.real(x or "cpu"))
    _stand_in_for_meshes()
    _load_onto_devices()
    _compile_without_code()
    warnings.filterwarnings("ignore", "'pin_memory' argument is set as true but no accelerator")


def _no_devices(devices: Any) -> None:
    for device in devices or ():
        placement.select(device)


def _stand_in_for_meshes() -> None:
    """A "cuda" mesh is a "cpu" one, whose random operators work as on CUDA."""
    on_cuda = False

    def real(device_type: str) -> str:
        nonlocal on_cuda
        on_cuda = on_cuda or device_type == "cuda"
        return str(placement.real(device_type))

    def device_type(mesh: DeviceMesh) -> str:
        return "cuda" if on_cuda and not is_torchs(sys._getframe(1)) else mesh._device_type

    rewrite(DeviceMesh, "__init__", device_type=real)
    replace(DeviceMesh, "device_type", property(device_type))
    supported = _random.is_rng_supported_mesh
    for module in (_random, _dispatch):
        replace(module, "is_rng_supported_mesh", lambda mesh: placement.used or supported(mesh))
    replace(_random, "OffsetBasedRNGTracker", _ShardedDraws)


class _ShardedDraws:
    """Copies of a shard draw the same numbers and other shards others, if the states agree."""

    distribute_region_enabled = True

    def __init__(self, mesh: DeviceMesh, run_state_sync: bool = True) -> None:
        if run_state_sync:
            state = generators.get_state()
            dist.broadcast(state, 0)
            generators.set_state(state)

    @contextmanager
    def _distribute_region(self, spec: Any, generator: Any = None) -> Iterator[None]:
        shard = 0
        for size, index, cut in zip(spec.mesh.shape, spec.mesh.get_coordinate(), spec.placements):
            if not (cut.is_replicate() or cut.is_partial()):
                shard = shard * size + index
        with generators.drawing():
            seed = int(torch.randint(1 << 31, (), generator=generator, device="cpu"))
            state = torch.default_generator.get_state()
            torch.default_generator.manual_seed(seed + shard)
            try:
                yield
            finally:
                torch.default_generator.set_state(state)


def _load_onto_devices() -> None:
    @wrap(torch.serialization, "default_restore_location")
    def _(restore: Callable[[Any, str], Any], storage: Any, location: str) -> Any:
        if (index := placement.select(location)) is None:
            return restore(storage, location)
        placement.mark(storage, index)
        return storage


def _compile_without_code() -> None:
    """Inductor's GPU code cannot run here. The graph that it would be given runs as it is."""

    @wrap(torch._TorchCompileInductorWrapper, "__call__")
    def _(_inductor: Any, _self: Any, graph: Any, inputs: Any, **_options: Any) -> Any:
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        def run(*args: Any) -> Any:
            result = compiled(*args)
            if placement.used and (index := placement.find(args)) is not None:
                placement.mark(result, index)
            return result

        return run
