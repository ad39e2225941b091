"""The torch functions that name a device or ask for one, as the script means them."""

from __future__ import annotations

import os
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from simparallel.torch.cuda import generators, placement
from simparallel.torch.cuda.placement import CPU
from simparallel.torch.patching import TORCH, is_torchs

# It is given the function, the frame that called it, its arguments and its keywords.
Handler = Callable[[Any, FrameType, tuple[Any, ...], dict[str, Any]], Any]

_DISTRIBUTED = os.path.join(TORCH, "distributed")
_MODULE = os.path.join(TORCH, "nn", "modules", "module.py")
_BATCH_NORM = os.path.join(TORCH, "nn", "modules", "batchnorm.py")


def create(function: Any, caller: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A call with `device=`. Torch's distributed modules say "cpu" where they mean their GPU."""
    device, name = kwargs["device"], getattr(function, "__name__", "")
    index = placement.select(device)
    if function is torch.empty_like and args and args[0].is_meta:
        function = torch.zeros_like  # `to_empty`: what a script leaves unset must repeat too
    if index is None:
        result = function(*args, **kwargs)
        if placement.used and caller.f_code.co_filename.startswith(_DISTRIBUTED):
            placement.mark(result, placement.current)
        return result
    kwargs = kwargs | {"device": CPU}
    if generators.own is not None and generators.draws(name):
        with generators.drawing():
            result = function(*args, **kwargs)
    else:
        result = function(*args, **kwargs)
    if name in ("as_tensor", "asarray") and placement.find(result) != index:
        result = result.clone()
    placement.mark(result, index)
    return result


def _moved(tensor: Tensor, index: int | None, *args: Any, **kwargs: Any) -> Tensor:
    """`tensor.to(...)`, which copies if the tensor changes its device."""
    if placement.find(tensor) != index:
        kwargs["copy"] = True
    result = tensor.to(*args, **kwargs)
    if index is not None:
        placement.mark(result, index)
    return result


def _to(function: Any, caller: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensor, *rest = args
    target = rest[0] if rest else kwargs.get("device")
    if not placement.used and placement.index_of(target) is None:
        return function(*args, **kwargs)
    if isinstance(target, Tensor):
        return _moved(tensor, placement.find(target), *rest, **kwargs)
    index = placement.select(target)
    if index is None:
        # Torch's own modules see "cpu" everywhere, and mean "where the other tensors are".
        means_cpu = not is_torchs(caller) or caller.f_code.co_filename == _MODULE
        if target is None or isinstance(target, torch.dtype) or not means_cpu:
            index = placement.find(tensor)
    elif rest:
        rest[0] = CPU
    else:
        kwargs = kwargs | {"device": CPU}
    if len(rest) > 3:  # `copy` by position
        kwargs = kwargs | {"copy": rest.pop()}
    return _moved(tensor, index, *rest, **kwargs)


def _cuda(_: Any, __: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    device = args[1] if len(args) > 1 else kwargs.get("device")
    layout = kwargs.get("memory_format", torch.preserve_format)
    index = placement.select("cuda" if device is None else device)
    return _moved(args[0], index, CPU, memory_format=layout)


def _cpu(_: Any, __: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    return _moved(args[0], None, CPU, **kwargs)


def _named(function: Any, _: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A bare number means a GPU, which a build for the CPU cannot parse."""
    if args and type(args[0]) is int:
        args = (f"cuda:{args[0]}", *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs = kwargs | {"device": f"cuda:{kwargs['device']}"}
    return function(*args, **kwargs)


def _asked(answer: Callable[[int], Any]) -> Handler:
    """A property whose `answer` the script gets for a tensor on that GPU."""

    def handle(function: Any, caller: FrameType, args: tuple[Any, ...], _: Any) -> Any:
        if not is_torchs(caller):
            index = placement.find(args[0]) if placement.used else None
        elif caller.f_code.co_filename == _BATCH_NORM and caller.f_code.co_name == "forward":
            index = placement.current  # SyncBatchNorm insists
        else:
            index = None
        return function(*args) if index is None else answer(index)

    return handle


def _type(function: Any, _: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args = tuple(x.replace("torch.cuda.", "torch.") if isinstance(x, str) else x for x in args)
    result = function(*args, **kwargs)
    if (index := placement.find(args[0])) is not None:
        placement.mark(result, index)
    return result


def _copy_into(function: Any, _: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The target stays where it is."""
    return function(*args, **kwargs)


HANDLERS: dict[Any, Handler] = {
    Tensor.to: _to,
    Tensor.cuda: _cuda,
    Tensor.cpu: _cpu,
    Tensor.type: _type,
    Tensor.copy_: _copy_into,
    torch.device: _named,
    torch._C._nn._parse_to: _named,
    Tensor.device.__get__: _asked(lambda index: torch.device("cuda", index)),  # type: ignore[attr-defined]
    Tensor.is_cuda.__get__: _asked(lambda _: True),  # type: ignore[attr-defined]
    Tensor.is_cpu.__get__: _asked(lambda _: False),  # type: ignore[attr-defined]
    Tensor.get_device: _asked(lambda index: index),
    Tensor.pin_memory: lambda _, __, args, ___: args[0].clone(),
    Tensor.record_stream: lambda *_: None,
}
