"""Tells the parameters that take gradients from mere copies, such as a moving average."""

from __future__ import annotations

from torch import Tensor
from torch.nn import Module

from simparallel.torch.twin import taps


class Learners:
    """A script may free a gradient before its step, so its arrival is noted."""

    def __init__(self) -> None:
        self._watched: set[int] = set()
        self._learnt: set[int] = set()

    def watch(self, module: Module) -> None:
        for tensor in module.parameters(recurse=False):
            if id(tensor) not in self._watched:
                with taps.closed():
                    if tensor.requires_grad and tensor.is_leaf:
                        self._await_gradient(tensor)

    def _await_gradient(self, tensor: Tensor) -> None:
        key = id(tensor)

        def arrived(_: Tensor) -> None:
            self._learnt.add(key)
            hook.remove()

        hook = tensor.register_hook(arrived)
        self._watched.add(key)

    def has_learnt(self, tensor: Tensor) -> bool:
        if tensor.requires_grad and tensor.grad is not None:
            self._learnt.add(id(tensor))
        return id(tensor) in self._learnt
