"""Turns a forked process into a rank. Importing this imports all that the ranks will share."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch._dynamo  # every optimizer imports it, which takes seconds

from simparallel.errors import Unsupported
from simparallel.host.sites import show_site
from simparallel.ranks.forked import child
from simparallel.ranks.forked import link as links
from simparallel.torch import backend, flights, mode
from simparallel.torch.cuda import batch_norm, generators, parallel, placement, precision, runtime
from simparallel.torch.patching import wrap
from simparallel.torch.world import World

# `init_process_group` empties these caches, and each rank would copy the pages that it frees.
torch._dynamo.trace_rules.clear_lru_cache()

_CUDA_ONLY = {
    *["apex", "bitsandbytes", "cupy", "flash_attn", "liger_kernel"],
    *["transformer_engine", "triton", "xformers"],
}


@cache  # the ranks that a script spawns inherit it
def _patch() -> None:
    for part in (runtime, generators, precision, parallel, batch_norm, mode, backend):
        part.install()

    @wrap(torch.serialization, "_open_zipfile_writer")
    def _(open_writer: Callable[[Any], Any], file: Any) -> Any:
        """`torch.save` opens its file in C++, unseen by the host."""
        if links.current and isinstance(file, str | os.PathLike):
            links.current.take_turn()
        return open_writer(file)


def reseed(rank: int) -> None:
    """Or a forgotten seed would not show."""
    child.reseed(rank)
    torch.default_generator.manual_seed(child.seed_for(rank))
    generators.own = None


def enter(world: World) -> None:
    """From now on this process has GPUs, and can join the world's groups."""
    torch.set_num_threads(1)
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    placement.installed, placement.current, placement.used = world.per_node, 0, False
    _patch()
    backend.enter(world)
    mode.MODE.__enter__()


class Ending(NamedTuple):
    """What a rank's program returned, and whether it made CUDA streams."""

    result: Any
    streams: bool


def run(program: Callable[[int], Any], number: int) -> Ending:
    """Run a rank's program, which must leave no call unfinished."""
    result = None
    try:
        result = program(number)
    except SystemExit as stop:
        if stop.code:
            raise
    except ModuleNotFoundError as error:
        if error.name in _CUDA_ONLY:
            where = traceback.extract_tb(error.__traceback__)[-1]
            raise Unsupported(
                f"{error.name}, imported{show_site((where.filename, where.lineno or 0))}, has "
                "kernels for CUDA and none for a CPU."
            ) from error
        raise
    except AttributeError as error:
        if error.obj is torch._C and str(error.name).startswith(("_cuda", "_nccl")):
            runtime.refuse_call(list(traceback.walk_tb(error.__traceback__))[-1][0])
        raise
    flights.finish()
    return Ending(result, runtime.Stream.made)
