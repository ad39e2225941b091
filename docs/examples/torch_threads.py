"""Runs a function on several ranks of PyTorch's threaded process group, which opens no socket."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch.testing._internal.distributed import multi_threaded_pg as threaded


def on_ranks(count: int, function: Callable[[], Any]) -> list[Any]:
    """Each rank's result."""
    store, errors = dist.HashStore(), []

    def rank_main(rank: int) -> Any:
        dist.init_process_group("threaded", rank=rank, world_size=count, store=store)
        try:
            return function()
        except BaseException as error:
            errors.append(error)
            threaded.ProcessLocalGroup.exception_handle(error)  # or the other ranks would wait
        finally:
            dist.destroy_process_group()

    threaded._install_threaded_pg()
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    try:
        with ThreadPoolExecutor(count) as pool:
            results = list(pool.map(rank_main, range(count)))
    finally:
        torch._C._distributed_c10d._set_thread_isolation_mode(False)
        threaded.ProcessLocalGroup.reset()
        threaded._uninstall_threaded_pg()
    if errors:
        raise errors[0]
    return results
