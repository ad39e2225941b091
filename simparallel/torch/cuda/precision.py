"""Autocast and loss scaling for "cuda" are those of the CPU, with CUDA's default dtype."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from simparallel.torch.cuda import placement
from simparallel.torch.patching import constant, is_torchs, replace, rewrite, wrap


def install() -> None:
    @wrap(torch.autocast, "__init__")
    def _(
        init: Any, self: Any, device_type: str, dtype: Any = None, *args: Any, **more: Any
    ) -> None:
        if device_type == "cuda":
            enclosed = torch.is_autocast_enabled("cpu")
            device_type = "cpu"
            dtype = dtype or (torch.get_autocast_dtype("cpu") if enclosed else torch.float16)
        init(self, device_type, dtype, *args, **more)

    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        _ask_the_cpu(name)
    replace(torch, "get_autocast_gpu_dtype", lambda: torch.get_autocast_dtype("cpu"))
    for scaler in (torch.amp.GradScaler, ShardedGradScaler):
        rewrite(scaler, "__init__", device=placement.real)
    # The only other kernels of attention are CUDA's, so a script may not turn this one off.
    replace(torch._C, "_set_sdp_use_math", constant(None))


def _ask_the_cpu(name: str) -> None:
    @wrap(torch, name)
    def _(ask: Callable[[str], Any], device_type: str = "cuda") -> Any:
        caller = sys._getframe(2)
        truthful = is_torchs(caller) and caller.f_globals is not vars(torch.amp.autocast_mode)
        return ask("cpu" if device_type == "cuda" and not truthful else device_type)
