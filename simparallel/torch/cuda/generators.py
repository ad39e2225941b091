"""The CUDA generator. It is the CPU's until the script gives it a state of its own."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from simparallel.torch.cuda import placement
from simparallel.torch.patching import replace, two_faced, wrap

_cpu = torch.default_generator
_Generator = torch.Generator
# Python functions that draw, and whose inner calls a mode does not see.
_COMPOSITES = ("dropout", "attention", "gumbel", "uniform_", "normal_", "rrelu")

# The state of its own, if it has one.
own: Tensor | None = None


def get_state(device: Any = None) -> Tensor:
    return _cpu.get_state() if own is None else own.clone()


def set_state(state: Tensor, device: Any = None) -> None:
    global own
    with torch._C.DisableTorchFunction():
        own = None if torch.equal(state, _cpu.get_state()) else state.clone()


def manual_seed(seed: int) -> None:
    set_state(_Generator().manual_seed(int(seed)).get_state())


def initial_seed() -> int:
    return _Generator().set_state(get_state()).initial_seed()


@contextmanager
def drawing() -> Iterator[None]:
    """Random operators draw from the CUDA generator."""
    global own
    if own is None:
        yield
        return
    kept, state, own = _cpu.get_state(), own, None
    _cpu.set_state(state)
    try:
        yield
    finally:
        own = _cpu.get_state()
        _cpu.set_state(kept)


@cache
def draws(name: str) -> bool:
    """Whether the torch function of this name uses random numbers."""
    if any(word in name for word in _COMPOSITES):
        return True
    packet = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, x) for x in packet.overloads()] if callable(packet) else []
    return any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)


class _Default:
    """An entry of `torch.cuda.default_generators`."""

    get_state = staticmethod(get_state)
    set_state = staticmethod(set_state)
    manual_seed = staticmethod(manual_seed)
    initial_seed = staticmethod(initial_seed)


class _AnyGenerator(type(_Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _Generator)

    def __call__(cls, device: Any = "cpu") -> Any:
        return _Generator(placement.real(device))


def _both_states() -> Tensor:
    """Torch saves the CPU's state to repeat a draw, as `checkpoint` does. Ours goes with it."""
    return _cpu.get_state() if own is None else torch.cat([_cpu.get_state(), own])


def _restore_both(state: Tensor) -> None:
    global own
    size = len(_cpu.get_state())
    _cpu.set_state(state[:size].clone())
    own = state[size:].clone() if len(state) > size else None


def install() -> None:
    functions: dict[str, Callable[..., Any]] = {
        "get_rng_state": get_state,
        "get_rng_state_all": lambda: [get_state() for _ in range(placement.count())],
        "set_rng_state": set_state,
        "set_rng_state_all": lambda states: set_state(list(states)[placement.current]),
        "manual_seed": manual_seed,
        "manual_seed_all": manual_seed,
        "seed": lambda: manual_seed(_Generator().seed()),
        "seed_all": lambda: manual_seed(_Generator().seed()),
        "initial_seed": initial_seed,
    }
    for name, function in functions.items():
        replace(torch.cuda, name, function)
        replace(torch.cuda.random, name, function)
    replace(torch.cuda, "default_generators", defaultdict(_Default))
    replace(torch, "Generator", _AnyGenerator("Generator", (_Generator,), {}))
    replace(torch, "get_rng_state", two_faced(torch.get_rng_state, _both_states))
    replace(torch, "set_rng_state", two_faced(torch.set_rng_state, _restore_both))

    # `torch.manual_seed` seeds the devices first and the CPU last, so the two are one again.
    @wrap(torch.cuda, "manual_seed_all")
    def _(seed_devices: Callable[[int], None], seed: int) -> None:
        global own
        seed_devices(seed)
        if sys._getframe(2).f_globals is vars(torch.random):
            own = None
