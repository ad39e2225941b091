"""Runs the ranks of `torch.multiprocessing.spawn` on our host, as fresh interpreters would."""

from __future__ import annotations

import inspect
import io
import multiprocessing.spawn
import os
import pickle
import re
import sys
from collections.abc import Callable
from typing import Any

import torch

from simparallel.ranks.forked.frames import is_users
from simparallel.torch.patching import replace

# What scripts call their number of ranks.
_WORLD = re.compile(
    r"^(world|size|ws|n|gpus)$|world_?size|(^|_)n(um)?_?(procs?|processes|gpus?|devices|ranks)",
    re.IGNORECASE,
)


class Spawned:
    """A call of `spawn`. `fresh` ranks import the script again, and get copies of the arguments."""

    def __init__(self, function: Any, args: tuple[Any, ...], count: int, *, fresh: bool) -> None:
        self.count, self.fresh = count, fresh
        self._call, self._shared = (function, tuple(args)), list[Any]()
        self._packed = self._pack() if fresh else b""

    def run(self, rank: int) -> None:
        function, args = self._load()
        function(rank, *args)

    def run_alone(self, rank: int = 0) -> None:
        """As the only rank: whatever is named as the number of ranks, and equals it, becomes 1."""
        if os.environ.get("WORLD_SIZE") == str(self.count):
            os.environ["WORLD_SIZE"] = "1"
        function, args = self._load()
        self._shrink(getattr(function, "__globals__", {}))
        bound = inspect.signature(function).bind(rank, *args)
        bound.apply_defaults()
        self._shrink(bound.arguments)
        for value in bound.arguments.values():
            self._shrink(value if isinstance(value, dict) else getattr(value, "__dict__", {}))
        function(*bound.args, **bound.kwargs)

    def _shrink(self, values: Any) -> None:
        for name, value in values.items():
            if type(value) is int and value == self.count and _WORLD.search(str(name)):
                values[name] = 1

    def _pack(self) -> bytes:
        """Queues, locks and tensors are shared with the launcher, as `spawn` shares them."""
        shared = self._shared

        class Packer(pickle.Pickler):
            def persistent_id(self, item: Any) -> int | None:
                if isinstance(item, torch.Tensor):
                    item.share_memory_()
                elif not type(item).__module__.startswith("multiprocessing."):
                    return None
                shared.append(item)
                return len(shared) - 1

        file = io.BytesIO()
        Packer(file).dump(self._call)
        return file.getvalue()

    def _load(self) -> Any:
        if not self.fresh:
            return self._call
        main = sys.modules["__main__"]
        for name, module in list(sys.modules.items()):
            path = getattr(module, "__dict__", {}).get("__file__")
            if path and os.path.isabs(path) and is_users(path) and name not in _before:
                del sys.modules[name]
        sys.modules["__main__"] = type(main)("__main__")
        if name := getattr(main.__spec__, "name", ""):
            multiprocessing.spawn.prepare({"init_main_from_name": name})
        else:
            multiprocessing.spawn.prepare({"init_main_from_path": main.__file__})
        shared = self._shared

        class Unpacker(pickle.Unpickler):
            def persistent_load(self, index: int) -> Any:
                return shared[index]

        return Unpacker(io.BytesIO(self._packed)).load()


class _Joined:
    """What `spawn(join=False)` returns. Its ranks have already ended."""

    def join(self, *_: Any, **__: Any) -> bool:
        return True

    def pids(self) -> list[int]:
        return []


# The modules that were there before the script ran.
_before = set(sys.modules)


def install(start: Callable[[Spawned], None]) -> None:
    """From now on `spawn` calls `start`."""

    def start_processes(
        fn: Any,
        args: tuple[Any, ...] = (),
        nprocs: int = 1,
        join: bool = True,
        daemon: bool = False,
        start_method: str = "spawn",
    ) -> _Joined | None:
        start(Spawned(fn, args, nprocs, fresh=start_method != "fork"))
        return None if join else _Joined()

    replace(sys.modules["torch.multiprocessing.spawn"], "start_processes", start_processes)
    replace(torch.multiprocessing, "start_processes", start_processes)
