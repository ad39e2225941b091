"""`torch.cuda` and `torch.accelerator`: devices, memory, streams and events."""

from __future__ import annotations

import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from types import FrameType, FunctionType, SimpleNamespace
from typing import Any, NoReturn

import torch

from simparallel.errors import Unsupported
from simparallel.torch import flights
from simparallel.torch.cuda import placement
from simparallel.torch.patching import constant, is_torchs, replace, two_faced

_NAME, _MEMORY, _CAPABILITY = "simparallel", 80 << 30, (8, 0)
_ZEROS = """memory_allocated max_memory_allocated memory_reserved max_memory_reserved memory_cached
    max_memory_cached utilization"""
_IDLE = """init empty_cache ipc_collect reset_peak_memory_stats reset_max_memory_allocated
    reset_max_memory_cached reset_accumulated_memory_stats set_per_process_memory_fraction
    set_stream set_sync_debug_mode"""
_TYPES = "BFloat16 Bool Byte Char Double Float Half Int Long Short"


class Event:
    """Everything has already happened. Times are the host's."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self._time = 0.0

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: Event) -> float:
        return 1000 * (end._time - self._time)

    wait = synchronize = constant(None)
    query = constant(True)


class Stream:
    """All work runs at once, so a race between the script's own streams cannot show."""

    made = False
    cuda_stream = 0

    def __init__(self, *_: Any, **__: Any) -> None:
        Stream.made = True

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", placement.current)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def __enter__(self) -> Stream:
        return self

    wait_event = wait_stream = synchronize = __exit__ = constant(None)
    query = constant(True)


def _set_device(device: Any) -> None:
    if type(device) is int and device < 0:
        return
    index = placement.select(device)
    if index is None:
        raise ValueError(f"Expected a cuda device, but got: {device}")
    placement.current = index


class Device:
    """Sets the current device inside a `with` block."""

    def __init__(self, device: Any) -> None:
        self._device, self._before = device, 0

    def __enter__(self) -> None:
        self._before = placement.current
        if self._device is not None:
            _set_device(self._device)

    def __exit__(self, *_: object) -> None:
        placement.current = self._before


def _refuse(name: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise Unsupported(f"{name} needs a real GPU.")

    return refuse


def refuse_call(frame: FrameType) -> NoReturn:
    """Whatever else reaches the driver is named by the function of torch that the script called."""
    while frame.f_back and is_torchs(frame.f_back):
        frame = frame.f_back
    name = f"{frame.f_globals['__name__']}.{frame.f_code.co_name}"
    raise Unsupported(f"{name if is_torchs(frame) else 'This CUDA call'} needs a real GPU.")


def _current_accelerator(check_available: bool = False) -> torch.device | None:
    """`init_process_group` has to accept the script's `device_id`."""
    caller = sys._getframe(1)
    if is_torchs(caller) and caller.f_code.co_name != "init_process_group":
        return None
    return torch.device("cuda") if placement.count() else None


def _copy(function: Any) -> Any:
    return FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )


def install() -> None:
    default = object.__new__(Stream)
    properties = SimpleNamespace(
        name=_NAME,
        total_memory=_MEMORY,
        major=_CAPABILITY[0],
        minor=_CAPABILITY[1],
        multi_processor_count=108,
        warp_size=32,
    )
    shared: dict[str, Any] = {
        "is_available": two_faced(lambda: placement.count() > 0, constant(False)),
        "synchronize": lambda device=None: flights.synchronize(),
        "current_stream": constant(default),
        "memory_stats": lambda device=None: defaultdict(int),
        **{name: constant(0) for name in _ZEROS.split()},
        **{name: constant(None) for name in _IDLE.split()},
    }
    cuda = {
        "device_count": two_faced(placement.count, constant(0)),
        "is_initialized": two_faced(lambda: placement.used, constant(False)),
        "current_device": lambda: placement.select("cuda"),
        "set_device": _set_device,
        "device": Device,
        "device_of": lambda tensor: Device(placement.find(tensor)),
        "default_stream": constant(default),
        "stream": lambda stream: nullcontext(),
        "Stream": Stream,
        "Event": Event,
        "is_bf16_supported": constant(True),
        "is_current_stream_capturing": constant(False),
        "get_device_name": constant(_NAME),
        "get_device_capability": constant(_CAPABILITY),
        "get_device_properties": constant(properties),
        "mem_get_info": constant((_MEMORY, _MEMORY)),
        "memory_summary": constant(""),
        "_lazy_call": lambda function, **_: function(),
        "_lazy_init": lambda: refuse_call(sys._getframe(1)),
        "make_graphed_callables": _refuse("torch.cuda.make_graphed_callables"),
        **{f"{name}Tensor": getattr(torch, f"{name}Tensor") for name in _TYPES.split()},
    }
    accelerator = {
        "current_accelerator": _current_accelerator,
        "device_count": placement.count,
        "current_device_index": cuda["current_device"],
        "current_device_idx": cuda["current_device"],
        "device_index": Device,
        "set_device_index": _set_device,
        "set_device_idx": _set_device,
    }
    vars(torch.cuda).update(shared | cuda)
    # The compiler tells these functions apart by their identities.
    vars(torch.accelerator).update(
        {name: _copy(function) for name, function in shared.items()} | accelerator
    )
    for name in ("CUDAGraph", "graph"):
        replace(getattr(torch.cuda, name), "__new__", _refuse(f"torch.cuda.{name}"))
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        replace(torch.cuda.nvtx, name, constant(0))
    for name in ("start", "stop"):
        replace(torch.cuda.profiler, name, constant(None))
    replace(torch.cuda.nccl, "version", constant((2, 27, 0)))
