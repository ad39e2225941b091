"""Makes `torch.distributed` build our groups and stores, whatever backend a script names."""

from __future__ import annotations

import inspect
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from urllib.parse import parse_qs, urlparse

import torch
import torch.distributed as dist
import torch.distributed.rpc
from torch.distributed import distributed_c10d as c10d

from simparallel.errors import Unsupported
from simparallel.ranks import posts
from simparallel.ranks.forked import link as links
from simparallel.ranks.forked.frames import user_sites
from simparallel.torch import flights, group
from simparallel.torch.communicator import Communicator
from simparallel.torch.patching import constant, lacks, original, replace, two_faced, wrap
from simparallel.torch.store import Store
from simparallel.torch.world import World

_BACKENDS = ("nccl", "gloo", "undefined")
_ARGUMENTS = ("group_size", "group_rank", "global_ranks_in_group", "backend", "group_name")
# C++ holds a group without holding its Python half.
_alive: list[Any] = []
_world = World(1)


def enter(world: World) -> None:
    """Start afresh, as a rank of this world."""
    global _world
    _world = world
    if dist.is_initialized():  # the parent's groups are of no use here
        _alive.append(c10d._world.pg_map.copy())
        for table in ("pg_map", "pg_names", "pg_group_ranks", "pg_to_tag", "tags_to_pg"):
            getattr(c10d._world, table).clear()
        c10d._world.default_pg, c10d._world.group_count = None, 0
        original(c10d, "_unregister_all_process_groups")()


def start_provisionally(backend: str) -> None:
    """Make a default group that gives way if the program calls `init_process_group` itself."""
    dist.init_process_group(backend)
    provisional, members = dist.group.WORLD, type(c10d.GroupMember)
    world = original(members, "__dict__")["WORLD"]

    def default_group(owner: Any) -> Any:
        """`init_process_group` first looks here, however the program has imported it."""
        starting = sys._getframe(1).f_code.co_name == "init_process_group"
        if starting and world.fget(owner) is provisional:
            dist.destroy_process_group()
        return world.fget(owner)

    members.WORLD = property(default_group, world.fset)


def install() -> None:
    _stand_in_for_groups()
    _stand_in_for_stores()
    _fill_trampolines()
    warnings.filterwarnings("ignore", "Set timeout is now only supported")
    replace(dist.rpc, "init_rpc", _refuse_rpc)
    replace(c10d, "default_pg_nccl_timeout", dist.default_pg_timeout)
    for module in (dist, c10d):
        replace(module, "is_nccl_available", two_faced(constant(True), constant(False)))
        replace(module, "split_group", _split_group)
    dist.ProcessGroupNCCL = type("ProcessGroupNCCL", (), {"Options": _NcclOptions})  # type: ignore[misc, assignment]


def _refuse_rpc(*_: Any, **__: Any) -> None:
    raise Unsupported("torch.distributed.rpc is not supported.")


class _NcclOptions(SimpleNamespace):
    """They tune speed alone."""

    def __init__(self, **options: Any) -> None:
        super().__init__(config=SimpleNamespace(), _timeout=None, **options)


def _stand_in_for_groups() -> None:
    """A name of torch's own cannot be registered over, so ours takes its place for a moment."""
    signature = inspect.signature(original(c10d, "_new_process_group_helper"))
    for argument in set(_ARGUMENTS) - signature.parameters.keys():
        lacks(f"the argument {argument} of _new_process_group_helper")
    made: list[group.Group] = []
    dist.Backend.register_backend(group.NAME, lambda *_: made.pop(), devices=["cpu"])
    # The process of each global rank.
    processes: list[int] = []

    @wrap(c10d, "_new_process_group_helper")
    def _(helper: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        size, rank, members, backend, name = (bound.arguments[x] for x in _ARGUMENTS)
        if backend == "fake":
            return helper(*args, **kwargs)
        for part in backend.split(","):
            if part.rpartition(":")[2] not in _BACKENDS:
                raise Unsupported(f"The backend {backend!r} is not supported: use nccl or gloo.")
        if not members:
            processes[:] = _join(_world, rank, size)
        ranks = tuple(processes[x] for x in members or range(size))
        if flights.link().rank in ranks:
            communicator = Communicator(posts.Group(ranks, name if members else ""), backend)
            made[:] = [group.Group(communicator)]
            _alive.append(made[0])
        bound.arguments.update(backend=dist.Backend(group.NAME), device_id=None)
        new, store = helper(*bound.args, **bound.kwargs)
        if isinstance(new, group.Group):
            c10d._world.pg_map[new] = backend, store
            c10d._world.pg_backend_config[new] = _configuration(backend)
        if not members:
            request = posts.Request("init_process_group")
            flights.complete([communicator.call(request, asynchronous=False)])
        return new, store


def _configuration(backend: str) -> str:
    known = {"nccl": "cuda:nccl", "gloo": "cpu:gloo,cuda:gloo", "undefined": "cpu:gloo,cuda:nccl"}
    return known.get(backend, backend)


def _join(world: World, rank: int, size: int) -> list[int]:
    """The processes of the default group that a rank asks for."""
    link = flights.link()
    if size == 1:
        return [link.rank]
    if (rank, size) != (link.rank - world.first, world.size):
        link.fail(
            f"called init_process_group as rank {rank} of {size}{posts.show_sites(user_sites())}, "
            f"but {world.size} ranks were started, each of which must give its own number."
        )
    return list(range(world.first, world.first + size))


def _stand_in_for_stores() -> None:
    def rendezvous(url: str, rank: int = -1, world_size: int = -1, **_: Any) -> Iterator[Any]:
        if links.current is None:
            raise Unsupported(
                "init_process_group in a process that the script started itself is not supported. "
                "Start the ranks with torch.multiprocessing.spawn, or with --ranks."
            )
        query = {name: values[0] for name, values in parse_qs(urlparse(url).query).items()}
        given = {"rank": rank, "world_size": world_size}
        for name, value in given.items():
            text = query.get(name, os.environ.get(name.upper())) if value == -1 else value
            if text is None:
                raise ValueError(f"init_process_group needs {name}=, or {name.upper()} to be set.")
            given[name] = int(text)
        yield Store(f"{_world.first}"), given["rank"], given["world_size"]

    class TCPStore(Store):
        def __init__(self, host_name: str, port: int, *_: Any, **__: Any) -> None:
            super().__init__(f"{_world.first}:{port}")
            self.host, self.port = host_name, port

    replace(c10d, "rendezvous", rendezvous)
    replace(dist, "rendezvous", rendezvous)
    replace(dist, "TCPStore", TCPStore)
    replace(sys.modules["torch.distributed.rendezvous"], "TCPStore", TCPStore)


def _split_group(parent_pg: Any = None, split_ranks: Any = None, **options: Any) -> Any:
    parent = parent_pg or dist.group.WORLD
    for indices in split_ranks:
        if parent.rank() in indices:
            ranks = [dist.get_global_rank(parent, index) for index in indices]
            if ranks != sorted(ranks):
                raise Unsupported("split_group with ranks out of order is not supported.")
            backend = options.get("backend") or dist.get_backend(parent)
            return dist.new_group(ranks, backend=backend, use_local_synchronization=True)
    return None


def _fill_trampolines() -> None:
    """C++ reaches these two collectives only through the dispatcher, not through a subclass."""
    library = torch.library.Library("_c10d_functional", "IMPL")
    _alive.append(library)

    def resolve(name: Any) -> Any:
        return c10d._resolve_process_group(name) if isinstance(name, str) else name

    def all_gather(own: Any, size: int, name: Any, *, out: Any) -> Any:
        resolve(name).all_gather_single(out, own.contiguous()).wait()
        return out

    def reduce_scatter(whole: Any, op: str, size: int, name: Any, *, out: Any) -> Any:
        reduction = getattr(dist.ReduceOp, op.upper())
        resolve(name).reduce_scatter_single(out, whole.contiguous(), reduction).wait()
        return out

    def all_gather_anew(own: Any, size: int, name: Any) -> Any:
        shape = (size * len(own), *own.shape[1:]) if own.ndim else (size,)
        return all_gather(own, size, name, out=own.new_empty(shape))

    library.impl("all_gather_into_tensor", all_gather_anew, "CPU")
    library.impl("all_gather_into_tensor_out", all_gather, "CPU")
    if hasattr(torch.ops._c10d_functional, "reduce_scatter_tensor_out"):
        library.impl("reduce_scatter_tensor_out", reduce_scatter, "CPU")
