"""A process's parameters: their names, and their values as arrays."""

from __future__ import annotations

import gc
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn import Module

from simparallel.host.types import Array, Shape
from simparallel.ranks.forked.frames import is_users
from simparallel.torch import memory
from simparallel.torch.twin.records import Digest

_WRAPPERS = re.compile(r"^(module\.)+|_(fsdp|checkpoint)_wrapped_module\.|_orig_mod\.")


def local(tensor: Tensor) -> Tensor:
    """The part that this rank holds, dense and real."""
    if isinstance(tensor, DTensor):
        tensor = tensor._local_tensor
    if isinstance(tensor, AsyncCollectiveTensor):
        tensor = tensor.trigger_wait()
    if tensor.is_sparse:
        tensor = tensor.to_dense()
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor


def has_memory(tensor: Tensor) -> bool:
    """FSDP frees a parameter's memory and keeps its shape."""
    tensor = local(tensor)
    if (
        tensor.is_meta
        or hasattr(tensor, "__tensor_flatten__")
        or torch.nn.parameter.is_lazy(tensor)
    ):
        return False
    return not tensor.numel() or tensor.untyped_storage().nbytes() > 0


def view(tensor: Tensor) -> Array:
    """An array over the memory of the part that this rank holds."""
    tensor = local(tensor)
    return memory.words(tensor).view(memory.numpy_dtype(tensor.dtype))


def as_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def digest(array: Array) -> Digest:
    return xxhash.xxh3_128_digest(as_bytes(array).data)


def wide(array: Array) -> Array:
    """A flat array that NumPy can compute with."""
    return array.reshape(-1).astype(np.float64 if array.itemsize > 4 else np.float32, copy=False)


def whole_shape(tensor: Tensor) -> Shape:
    return (*tensor.shape, 2) if tensor.is_complex() else tuple(tensor.shape)


def indices(tensor: DTensor) -> Array | None:
    """Where a DTensor's local elements lie in the flat whole; None if it has them all."""
    if all(placement.is_replicate() for placement in tensor.placements):
        return None
    shape = whole_shape(tensor)
    numbers = torch.arange(int(np.prod(shape)), device="cpu").reshape(shape)
    cut = distribute_tensor(numbers, tensor.device_mesh, tensor.placements, src_data_rank=None)
    return view(cut).reshape(-1).copy()


def gradient(parameter: Tensor) -> Tensor | None:
    """It is laid out as its parameter is. DTensor's optimizers reduce a pending sum as late."""
    grad = parameter.grad
    if isinstance(grad, DTensor) and grad.placements != parameter.placements:
        return grad.redistribute(placements=parameter.placements)
    return grad


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [x for group in optimizer.param_groups for x in group["params"]]


def roots(first: Iterable[Tensor] = ()) -> list[Module]:
    """The modules that are in no other. Those that have the `first` tensors lead, in that order."""
    modules = [x for x in gc.get_objects() if issubclass(type(x), Module) and "_modules" in vars(x)]
    inner = {id(child) for module in modules for child in module._modules.values()}
    order = {id(tensor): index for index, tensor in reversed(list(enumerate(first)))}

    def precedence(module: Module) -> tuple[int, int]:
        places = [order.get(id(x), len(order)) for x in module.parameters()]
        return min(places, default=len(order)), -len(places)

    return sorted((module for module in modules if id(module) not in inner), key=precedence)


def plain_name(name: str) -> str:
    """A name without the parts that torch's wrappers add."""
    return _WRAPPERS.sub("", name)


def module_parameters(modules: Iterable[Module]) -> dict[int, tuple[str, Tensor]]:
    """Each parameter with its name, by its id."""
    found: dict[int, tuple[str, Tensor]] = {}
    for module in modules:
        for name, tensor in module.named_parameters():
            found.setdefault(id(tensor), (plain_name(name), tensor))
    return found


def variables() -> dict[int, str]:
    """The name of each tensor that the user's frames have a variable for, by its id."""
    names: dict[int, str] = {}
    frame: Any = sys._getframe()
    while frame:
        if is_users(frame.f_code.co_filename):
            names |= {id(x): name for name, x in frame.f_locals.items() if isinstance(x, Tensor)}
        frame = frame.f_back
    return names


def first_tensor(item: Any) -> Tensor | None:
    if isinstance(item, Tensor):
        return item
    if isinstance(item, Mapping):
        item = list(item.values())
    for part in item if isinstance(item, list | tuple) else ():
        if (found := first_tensor(part)) is not None:
            return found
    return None
