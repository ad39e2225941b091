"""Follows a process's forward passes and optimizer steps, and halts it after the last step."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from simparallel.ranks.forked import child
from simparallel.ranks.forked import link as links
from simparallel.ranks.forked.frames import user_sites
from simparallel.ranks.posts import Site
from simparallel.torch import flights
from simparallel.torch.patching import never_compile, wrap


class Follower:
    """Is told of the steps of outermost optimizers, as a wrapper's is, and no others."""

    def before_forward(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        """An outermost module is called."""

    def after_module(self, module: torch.nn.Module, output: Any) -> None:
        pass

    def before_update(self, optimizer: Optimizer) -> None:
        """The gradients are ready. With a closure, this is after its first call."""

    def after_update(self, optimizer: Optimizer) -> None:
        pass

    def finish(self) -> None:
        """The program has ended, or is about to be halted."""


follower = Follower()
# The live optimizers, oldest first, with the lines that made them.
optimizers: weakref.WeakKeyDictionary[Optimizer, Site] = weakref.WeakKeyDictionary()
# How many modules are being called, one inside another.
depth = 0

_most: int | None = None
_taken: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
_outermost: Optimizer | None = None
_nested, _announced = 0, False


def install(steps: int | None, new: Follower | None = None) -> None:
    global _most, follower
    _most, follower = steps, new or Follower()
    if steps is not None or new:
        _hook()


@cache
def _hook() -> None:
    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(after_step)

    @wrap(Optimizer, "__init__")
    def _(init: Callable[..., None], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        optimizers[optimizer] = user_sites()[0]
        init(optimizer, *args, **kwargs)

    call = torch.nn.Module.__call__

    def called(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        global depth
        if torch.compiler.is_dynamo_compiling():
            return call(module, *args, **kwargs)
        if not depth:
            _before_forward(module, args, kwargs)
        depth += 1
        try:
            output = call(module, *args, **kwargs)
        finally:
            depth -= 1
        follower.after_module(module, output)
        return output

    torch.nn.Module.__call__ = called  # type: ignore[method-assign, assignment]
    never_compile(called, inside=True)


@torch.compiler.disable
def _before_forward(module: torch.nn.Module, args: Any, kwargs: Any) -> None:
    starts_a_step = torch.is_grad_enabled() and torch._C._current_graph_task_id() == -1
    if starts_a_step and not _nested and _all_have_finished():
        _halt()
    if links.current:  # not in a loader's worker
        follower.before_forward(module, args, kwargs)


def _all_have_finished() -> bool:
    """An optimizer may have yet to take its first step, as a GAN's second one has."""
    if _most is None or not _taken:
        return False
    return all(_taken.get(optimizer, 0) >= _most for optimizer in {*optimizers, *_taken})


@torch.compiler.disable
def before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
    global _nested, _outermost, _announced
    _nested += 1
    if _nested > 1:
        return None
    if _most is not None and _taken.get(optimizer, 0) >= _most:
        _halt()
    _outermost, _announced = optimizer, False
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        _announce()
        return None

    def evaluate() -> Any:
        loss = closure()
        _announce()
        return loss

    if len(args) > 1:
        return (args[0], evaluate, *args[2:]), kwargs
    return args, kwargs | {"closure": evaluate}


def _announce() -> None:
    global _announced
    if not _announced and _outermost is not None:
        _announced = True
        follower.before_update(_outermost)


@torch.compiler.disable
def after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    global _nested, _outermost
    _nested -= 1
    if _nested:
        if optimizer is not _outermost:
            _taken[optimizer] = _taken.get(optimizer, 0) + 1
        return
    _outermost = None
    if _announced:
        follower.after_update(optimizer)
    _taken[optimizer] = _taken.get(optimizer, 0) + 1
    if _most is not None and _taken[optimizer] >= _most:
        flights.link().spent = True


def is_updating() -> bool:
    return _nested > 0 and _announced


def _halt() -> None:
    follower.finish()
    child.halt(flights.link())
