"""Sees each torch function that a rank calls: to place its tensors, and to guard its buffers."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils import _device

from simparallel.errors import Unsupported
from simparallel.torch import flights, touching
from simparallel.torch.cuda import attention, generators, moving, placement
from simparallel.torch.patching import never_compile, wrap

HANDLERS = dict(moving.HANDLERS)
_NO_KERNEL = re.compile(r"Could not run '(.*?)' with arguments from the '\w*CPU' backend")


class Mode(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return _traced(func, args, kwargs)
        if "pin_memory" in kwargs:
            kwargs = kwargs | {"pin_memory": False}
        try:
            if handler := HANDLERS.get(func):
                result = handler(func, sys._getframe(1), args, kwargs)
            elif kwargs.get("device") is not None:
                result = moving.create(func, sys._getframe(1), args, kwargs)
            else:
                result = compute(func, args, kwargs)
        except NotImplementedError as error:
            if found := _NO_KERNEL.match(str(error)):
                raise Unsupported(
                    f"{found[1]} has a kernel for CUDA, and none for a CPU."
                ) from None
            raise
        if flights.guarded:
            touching.inspect_call(func, args, kwargs, result)
        return result


def compute(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a function. Its result lies where its operands do."""
    if not placement.used:
        return function(*args, **kwargs)
    if function is attention.scaled_dot_product_attention and attention.is_local(args, kwargs):
        function = attention.attention_on_shards
    index = placement.find(args or tuple(kwargs.values()))
    if index is None:
        return function(*args, **kwargs)
    if generators.own is not None and generators.draws(getattr(function, "__name__", "")):
        with generators.drawing():
            result = function(*args, **kwargs)
    else:
        result = function(*args, **kwargs)
    placement.mark(result, index)
    return result


def _traced(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What `torch.compile` can follow: each device becomes the CPU, and nothing is marked."""
    if function is torch.Tensor.cuda:
        return args[0]
    if function is torch.Tensor.to and len(args) > 1 and placement.index_of(args[1]) is not None:
        args = (args[0], "cpu", *args[2:])
    if placement.index_of(kwargs.get("device")) is not None:
        kwargs = {**kwargs, "device": "cpu"}
    return function(*args, **kwargs)


MODE = Mode()


def install() -> None:
    never_compile(Mode.__torch_function__, inside=False)

    @wrap(torch.autograd, "_engine_run_backward")
    def _(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A mode is off while it handles a call, and `backward` runs the script's hooks."""
        if MODE in _get_current_function_mode_stack():
            return run(*args, **kwargs)
        with MODE:
            return run(*args, **kwargs)

    @wrap(_device.DeviceContext, "__torch_function__")
    def _(old: Any, context: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """The default device is applied after our mode has seen the call."""
        kwargs = kwargs or {}
        if func not in _device._device_constructors() or kwargs.get("device") is not None:
            return func(*args, **kwargs)
        return moving.create(func, sys._getframe(), args, kwargs | {"device": context.device})
