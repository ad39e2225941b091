"""The two programs with which `check` trains a module: a rank's, and the twin's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from simparallel.errors import Unsupported
from simparallel.layout import Layout
from simparallel.torch import backend, functions, stepping
from simparallel.torch.twin import tensors


@dataclass
class Trial:
    """The arguments of `check`."""

    inputs: Sequence[Any]
    ranks: int
    layouts: Sequence[Layout | None] | None
    output: Layout | None
    loss: Callable[[Any], Any] | None
    optimizer: Callable[[Any], Any] | None
    steps: int
    backend: str

    def __post_init__(self) -> None:
        self.inputs = [torch.tensor(x) if isinstance(x, np.ndarray) else x for x in self.inputs]
        self.layouts = [None] * len(self.inputs) if self.layouts is None else self.layouts
        if len(self.layouts) != len(self.inputs):
            raise ValueError(
                f"{len(self.inputs)} inputs need as many layouts, not {len(self.layouts)}."
            )
        for layout in (*self.layouts, self.output):
            if layout is None:
                continue
            if not isinstance(layout, Layout):
                raise TypeError(f"A layout is an sp.Layout or None, not {layout!r}.")
            if sorted(layout.ranks) != list(range(self.ranks)):
                raise ValueError(f"The layout {layout} does not lie on all {self.ranks} ranks.")
            if layout.partial:
                raise Unsupported("check takes no layout with a pending reduction.")

    def on_rank(self, build: Callable[..., Any]) -> Callable[[int], None]:
        return lambda rank: self._train(build, rank)

    def on_twin(self, build: Callable[..., Any]) -> Callable[[int], None]:
        return lambda _: self._train(build, None)

    def _train(self, build: Callable[..., Any], rank: int | None) -> None:
        backend.start_provisionally(self.backend)
        torch.manual_seed(0)
        module = functions.call(build, rank or 0)
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"The function must return a torch.nn.Module, not {module!r}.")
        parameters = list(module.parameters())
        optimizers = [(self.optimizer or _momentum)(parameters)] if parameters else []
        outputs, gradients = _Watched(), _Watched()
        assert self.layouts is not None
        for _ in range(self.steps):
            inputs = [_cut(x, layout, rank) for x, layout in zip(self.inputs, self.layouts)]
            output = module(*inputs)
            leaves = [
                x for x in tree_leaves(output) if isinstance(x, Tensor) and x.is_floating_point()
            ]
            wholes = [self._whole(x, self.output, rank) for x in leaves]
            outputs.compare({f"the output{f' {n}' if n else ''}": x for n, x in enumerate(wholes)})
            self._backward(output, leaves, wholes, rank)
            if self.loss is None:
                gradients.compare(self._input_gradients(inputs, rank))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    def _backward(
        self, output: Any, leaves: list[Tensor], wholes: list[Tensor], rank: int | None
    ) -> None:
        if self.loss is not None:
            self.loss(output).backward()
            return
        total: Any = 0
        for number, (leaf, whole) in enumerate(zip(leaves, wholes)):
            weights = torch.from_numpy(
                np.random.default_rng(number).standard_normal(tuple(whole.shape))
            )
            if isinstance(leaf, DTensor):
                total = total + (leaf.full_tensor() * weights.to(leaf.dtype)).sum()
            else:
                total = total + (leaf * _cut(weights, self.output, rank).to(leaf.dtype)).sum()
        if isinstance(total, Tensor) and total.requires_grad:
            total.backward()

    def _input_gradients(self, inputs: list[Any], rank: int | None) -> dict[str, Tensor]:
        assert self.layouts is not None
        return {
            f"the gradient of input {number}": self._whole(
                torch.zeros_like(x) if x.grad is None else x.grad, layout, rank
            )
            for number, (x, layout) in enumerate(zip(inputs, self.layouts))
            if isinstance(x, Tensor) and x.requires_grad
        }

    def _whole(self, x: Tensor, layout: Layout | None, rank: int | None) -> Tensor:
        """The whole that this rank's own shard and the first copy of each other make up."""
        if isinstance(x, DTensor):
            return x.detach().full_tensor()
        if layout is None or rank is None:
            return x.detach()
        shards: list[Any] = [None] * self.ranks
        torch.distributed.all_gather_object(shards, tensors.local(x).detach().clone())
        held = [shards[member] for member in layout.ranks]
        shape = tuple(
            sum(shard.shape[dim] for shard in held) * ways // self.ranks
            for dim, ways in enumerate(layout.splits)
        )
        whole, selectors = x.new_empty(shape), layout.selectors(shape)
        for index in (*reversed(range(self.ranks)), layout.ranks.index(rank)):
            whole[selectors[layout.blocks[index]]] = held[index]
        return whole


class _Watched(torch.nn.Module):
    """Has values compared as the gradients of its own tensors are, with the same measured bound."""

    def __init__(self) -> None:
        super().__init__()
        stepping.optimizers[self] = None  # type: ignore[index]

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [{"params": list(self.parameters())}]

    def compare(self, values: dict[str, Tensor]) -> None:
        for name, value in values.items():
            if not hasattr(self, name):
                self.register_parameter(name, torch.nn.Parameter(torch.zeros_like(value)))
            getattr(self, name).grad = value.clone()
        if any(value.numel() for value in values.values()):
            stepping.before_step(self, (self,), {})
            stepping.after_step(self, (self,), {})


def _momentum(parameters: Any) -> Any:
    return torch.optim.SGD(parameters, lr=0.01, momentum=0.9)


def _cut(x: Any, layout: Layout | None, rank: int | None) -> Any:
    if not isinstance(x, Tensor):
        return x
    part = x.detach()
    if layout is not None and rank is not None:
        part = part[layout.selectors(tuple(x.shape))[layout.blocks[layout.ranks.index(rank)]]]
    return part.clone(memory_format=torch.contiguous_format).requires_grad_(x.requires_grad)
