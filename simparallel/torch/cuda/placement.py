"""Which tensors the script believes to be on a GPU.

Every tensor is on the CPU. One that was put on "cuda" has a mark on its storage, and so has what
is computed from it. Without that, `x.cpu()` and `x.cuda()` could not copy, as they really do.
"""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor

CPU = torch.device("cpu")
_MARK = "_simparallel_device"

# Whether the script has used CUDA at all, the devices of its node, and the one that it has set.
used = False
installed = 0
current = 0


def count() -> int:
    """A node has a device for each rank, unless the script sets CUDA_VISIBLE_DEVICES."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return installed
    return sum(name.strip() not in ("", "-1") for name in visible.split(","))


def index_of(device: Any) -> int | None:
    """The number of a CUDA device, however it is written; None for any other device."""
    if type(device) is int:
        return device
    if isinstance(device, str):
        kind, _, number = device.partition(":")
        return (int(number) if number else current) if kind == "cuda" else None
    if isinstance(device, torch.device) and device.type == "cuda":
        return current if device.index is None else device.index
    return None


def select(device: Any) -> int | None:
    """`index_of`, for a device that the script is about to use."""
    global used
    index = index_of(device)
    if index is not None:
        if not 0 <= index < count():
            raise RuntimeError(
                f"CUDA error: invalid device ordinal. There is no cuda:{index} on a node with "
                f"{count()} devices, one for each of its ranks."
            )
        used = True
    return index


def real(device: Any) -> Any:
    """The device that stands in for one, in the same form."""
    if select(device) is None:
        return device
    return "cpu" if isinstance(device, str) else CPU


def _storage(tensor: Any) -> Any:
    while type(tensor) is not Tensor:
        inner = tensor.__dict__.get("_local_tensor", tensor.__dict__.get("elem"))
        if inner is None:
            break
        tensor = inner
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def find(item: Any) -> int | None:
    """The device of a tensor, or of the first in a list that is on one."""
    if isinstance(item, Tensor):
        return getattr(_storage(item), _MARK, None)
    if type(item) in (list, tuple):
        for part in item:
            if (index := find(part)) is not None:
                return index
    return None


def mark(item: Any, index: int) -> None:
    """Put a storage, a tensor, or each tensor of a list, on a device."""
    if isinstance(item, Tensor):
        item = _storage(item)
    if isinstance(item, torch.UntypedStorage):
        if item.device == CPU:
            setattr(item, _MARK, index)
    elif isinstance(item, list | tuple):
        for part in item:
            mark(part, index)
