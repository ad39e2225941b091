"""The workloads in PyTorch: unsharded, and as DTensors whose ranks share one process."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional

from bench.problems import EPSILON, GPT_SIZES, MOMENTUM, RATE, Arrays, Problem, named_state

Tensors = Mapping[str, Any]
# Gives a tensor the layout that the problem has under some name.
Pin = Callable[[Any, str], Any]


def _fresh(t: Tensors, pin: Pin) -> Any:
    hidden = pin(pin(t["x"] @ t["w1"], "product").relu(), "hidden")
    return pin(hidden @ t["w2"], "y").sum()


def _cross_entropy(logits: Any, t: Tensors, pin: Pin) -> Any:
    return (pin(logits, "labels").log_softmax(1) * t["labels"]).sum() / -len(logits)


def _reshape(t: Tensors, pin: Pin) -> Any:
    return _cross_entropy(pin(t["x"].relu().flatten(1), "flat") @ t["w"], t, pin)


def _layernorm(t: Tensors, pin: Pin) -> Any:
    rows = pin(t["x"] * t["w"], "rows")
    y = functional.layer_norm(rows, rows.shape[2:], eps=EPSILON) * t["gamma"] + t["beta"]
    return (pin(pin(y, "rows"), "x") * t["b"]).sum()


def _halo(t: Tensors, pin: Pin) -> Any:
    y = pin(functional.conv2d(t["x"], t["w"], padding=1), "x")
    return (y * y).mean()


def _perceptron(t: Tensors, pin: Pin) -> Any:
    y = pin((t["x"] @ t["w0"]).relu() @ t["w1"], "x")
    return (y * y).mean()


def resnet50_loss(t: Tensors, pin: Pin = lambda x, name: x) -> Any:
    """The loss of `models.ResNet50`, from "x", dense "labels" and weights under their names."""

    def unit(x: Any, name: str, stride: int = 1, padding: int = 0) -> Any:
        y = functional.conv2d(x, t[f"{name}.conv.weight"], None, stride, padding)
        scale, shift = t[f"{name}.norm.gamma"], t[f"{name}.norm.beta"]
        return pin(functional.batch_norm(y, None, None, scale, shift, True, eps=EPSILON), "x")

    x = unit(functional.pad(t["x"], (2, 3, 2, 3)), "stem", 2).relu()
    # On even sizes, "same" pooling pads only after.
    x = functional.max_pool2d(x, 3, 2, ceil_mode=True)
    for index in range(sum(name.endswith("spatial.conv.weight") for name in t)):
        block = f"blocks.{index}"
        projects = f"{block}.skip.conv.weight" in t
        stride = 2 if projects and index else 1
        y = unit(unit(x, f"{block}.reduce", stride).relu(), f"{block}.spatial", 1, 1).relu()
        shortcut = unit(x, f"{block}.skip", stride) if projects else x
        x = (unit(y, f"{block}.expand") + shortcut).relu()
    return _cross_entropy(x.mean((2, 3)) @ t["head.weight"].T + t["head.bias"], t, pin)


def _gpt(t: Tensors, pin: Pin) -> Any:
    def norm(x: Any, name: str) -> Any:
        affine = t[f"{name}.gamma"], t[f"{name}.beta"]
        return functional.layer_norm(x, x.shape[-1:], *affine, EPSILON)

    def dense(x: Any, name: str, layout: str) -> Any:
        return pin(functional.linear(x, t[f"{name}.weight"], t[f"{name}.bias"]), layout)

    *_, layers, _, heads = GPT_SIZES
    x = pin(functional.embedding(t["tokens"], pin(t["embedding.words"], "whole")), "stream")
    x = x + t["embedding.positions"]
    for block in [f"blocks.{index}" for index in range(layers)]:
        y = norm(x, f"{block}.norm1")
        parts = [dense(y, f"{block}.attention.{n}", "columns") for n in ("query", "key", "value")]
        y = _attention(*[part.view(*x.shape[:2], heads, -1).transpose(1, 2) for part in parts])
        y = pin(y.transpose(1, 2).reshape(x.shape), "columns")
        x = x + dense(y, f"{block}.attention.output", "stream")
        y = dense(norm(x, f"{block}.norm2"), f"{block}.up", "columns")
        x = x + dense(functional.gelu(y, approximate="tanh"), f"{block}.down", "stream")
    logits = pin(pin(norm(x, "head.norm") @ t["embedding.words"].T, "columns"), "stream")
    return functional.cross_entropy(logits.flatten(0, 1), t["targets"].flatten())


def _attention(query: Any, key: Any, value: Any) -> Any:
    """DTensor has no rule for the CPU's fused kernel, so each rank runs that on its own heads."""
    attend = functools.partial(functional.scaled_dot_product_attention, is_causal=True)
    if not hasattr(query, "placements"):
        return attend(query, key, value)
    local = attend(query.to_local(), key.to_local(), value.to_local())
    return type(query).from_local(local.contiguous(), query.device_mesh, query.placements)


_LOSSES: dict[str, Callable[[Tensors, Pin], Any]] = {
    "fresh": _fresh,
    "reshape": _reshape,
    "layernorm": _layernorm,
    "halo": _halo,
    "resnet50": resnet50_loss,
    "gpt": _gpt,
    "perceptron": _perceptron,
}


class Unsharded:
    """Eager PyTorch on whole tensors."""

    _scope: Any = contextlib.nullcontext()

    def __init__(self, problem: Problem, dtype: Any = torch.float32) -> None:
        self._problem = problem
        arrays, kinds = problem.weights | problem.inputs, {"f": dtype, "i": torch.int64}
        with self._scope:
            self._all = {
                name: self._enter(torch.tensor(x, dtype=kinds[x.dtype.kind]), name)
                for name, x in arrays.items()
            }
            self._weights = {name: self._all[name].requires_grad_() for name in problem.weights}
            self._velocities = {name: torch.zeros_like(w) for name, w in self._weights.items()}

    def _enter(self, whole: Any, name: str) -> Any:
        return whole

    def _pin(self, x: Any, name: str) -> Any:
        return x

    def _leave(self, x: Any) -> Any:
        return x.detach().numpy()

    def step(self) -> None:
        with self._scope:
            self._loss = self._pin(_LOSSES[self._problem.kind](self._all, self._pin), "loss")
            slopes = torch.autograd.grad(self._loss, tuple(self._weights.values()))
            with torch.no_grad():
                for name, slope in zip(self._weights, slopes):
                    velocity = self._velocities[name]
                    velocity *= MOMENTUM
                    velocity += self._pin(slope, name)
                    self._weights[name].add_(velocity, alpha=-RATE)

    def state(self) -> Arrays:
        weights, velocities = (
            {name: self._leave(x) for name, x in held.items()}
            for held in (self._weights, self._velocities)
        )
        return named_state(self._leave(self._loss), weights, velocities)


@functools.cache
def _cluster(shape: tuple[int, ...]) -> tuple[Any, Any]:
    from torch.distributed._local_tensor import LocalTensorMode
    from torch.distributed.tensor import init_device_mesh

    logging.disable(logging.WARNING)
    ranks = torch.Size(shape).numel()
    torch.distributed.init_process_group("fake", world_size=ranks, rank=0)
    return init_device_mesh("cpu", shape), LocalTensorMode(ranks)


class Distributed(Unsharded):
    """DTensor under LocalTensorMode. A process can hold one shape of mesh."""

    def __init__(self, problem: Problem) -> None:
        self._mesh, self._scope = _cluster(tuple(problem.mesh.values()))
        super().__init__(problem)

    def _placements(self, name: str) -> list[Any]:
        from torch.distributed.tensor import Replicate, Shard

        splits = self._problem.splits.get(name, ())
        dims = {axis: dim for dim, axes in enumerate(splits) for axis in axes}
        return [Shard(dims[axis]) if axis in dims else Replicate() for axis in self._problem.mesh]

    def _enter(self, whole: Any, name: str) -> Any:
        from torch.distributed.tensor import DTensor

        local = whole._local_tensors[0] if hasattr(whole, "_local_tensors") else whole
        everywhere = self._scope.rank_map(lambda rank: local)
        return self._pin(DTensor.from_local(everywhere, self._mesh), name).clone()

    def _pin(self, x: Any, name: str) -> Any:
        return x.redistribute(placements=self._placements(name))

    def _leave(self, x: Any) -> Any:
        with self._scope:
            gathered = x.detach().full_tensor()
        return super()._leave(gathered._local_tensors[0])
