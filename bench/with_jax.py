"""The workloads in JAX, jitted over virtual CPU devices."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import lax

from bench.problems import EPSILON, GPT_SIZES, MOMENTUM, RATE, Arrays, Problem, named_state

Tensors = Mapping[str, Any]
# Gives a tensor the layout that the problem has under some name.
Pin = Callable[[Any, str], Any]
relu = jax.nn.relu


def _fresh(t: Tensors, pin: Pin) -> Any:
    hidden = pin(relu(pin(t["x"] @ t["w1"], "product")), "hidden")
    return pin(hidden @ t["w2"], "y").sum()


def _cross_entropy(logits: Any, t: Tensors, pin: Pin) -> Any:
    return (jax.nn.log_softmax(pin(logits, "labels")) * t["labels"]).sum() / -len(logits)


def _reshape(t: Tensors, pin: Pin) -> Any:
    flat = pin(relu(t["x"]), "x").reshape(len(t["x"]), -1)
    return _cross_entropy(pin(flat, "flat") @ t["w"], t, pin)


def _layernorm(t: Tensors, pin: Pin) -> Any:
    unit = jax.nn.standardize(pin(t["x"] * t["w"], "rows"), (2, 3), epsilon=EPSILON)
    return (pin(pin(unit * t["gamma"] + t["beta"], "rows"), "x") * t["b"]).sum()


def _halo(t: Tensors, pin: Pin) -> Any:
    return (pin(lax.conv(t["x"], t["w"], (1, 1), "SAME"), "x") ** 2).mean()


def _perceptron(t: Tensors, pin: Pin) -> Any:
    return (pin(relu(t["x"] @ t["w0"]) @ t["w1"], "x") ** 2).mean()


def _resnet50(t: Tensors, pin: Pin) -> Any:
    def unit(x: Any, name: str, stride: int = 1) -> Any:
        # On 224 pixels, "SAME" pads the stem by (2, 3).
        y = lax.conv(x, t[f"{name}.conv.weight"], (stride, stride), "SAME")
        scale, shift = (t[f"{name}.norm.{part}"].reshape(-1, 1, 1) for part in ("gamma", "beta"))
        return pin(jax.nn.standardize(y, (0, 2, 3), epsilon=EPSILON) * scale + shift, "x")

    x = relu(unit(t["x"], "stem", 2))
    x = lax.reduce_window(x, -np.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), "SAME")
    for index in range(sum(name.endswith("spatial.conv.weight") for name in t)):
        block = f"blocks.{index}"
        projects = f"{block}.skip.conv.weight" in t
        stride = 2 if projects and index else 1
        y = relu(unit(relu(unit(x, f"{block}.reduce", stride)), f"{block}.spatial"))
        x = relu(unit(y, f"{block}.expand") + (unit(x, f"{block}.skip", stride) if projects else x))
    return _cross_entropy(x.mean((2, 3)) @ t["head.weight"].T + t["head.bias"], t, pin)


def _gpt(t: Tensors, pin: Pin) -> Any:
    def norm(x: Any, name: str) -> Any:
        return jax.nn.standardize(x, epsilon=EPSILON) * t[f"{name}.gamma"] + t[f"{name}.beta"]

    def dense(x: Any, name: str, layout: str) -> Any:
        return pin(x @ t[f"{name}.weight"].T, layout) + t[f"{name}.bias"]

    *_, layers, _, heads = GPT_SIZES
    x = pin(t["embedding.words"][t["tokens"]], "stream") + t["embedding.positions"]
    for block in [f"blocks.{index}" for index in range(layers)]:
        y = norm(x, f"{block}.norm1")
        parts = [dense(y, f"{block}.attention.{n}", "columns") for n in ("query", "key", "value")]
        apart = [part.reshape(*x.shape[:2], heads, -1) for part in parts]
        y = jax.nn.dot_product_attention(*apart, is_causal=True).reshape(x.shape)
        x += dense(pin(y, "columns"), f"{block}.attention.output", "stream")
        y = jax.nn.gelu(dense(norm(x, f"{block}.norm2"), f"{block}.up", "columns"))
        x += dense(y, f"{block}.down", "stream")
    logs = jax.nn.log_softmax(pin(norm(x, "head.norm") @ t["embedding.words"].T, "columns"))
    return (logs * jax.nn.one_hot(t["targets"], logs.shape[-1])).sum() / -t["targets"].size


_LOSSES: dict[str, Callable[[Tensors, Pin], Any]] = {
    "fresh": _fresh,
    "reshape": _reshape,
    "layernorm": _layernorm,
    "halo": _halo,
    "resnet50": _resnet50,
    "gpt": _gpt,
    "perceptron": _perceptron,
}


@functools.cache
def _devices(count: int) -> Any:
    """A process can hold one number of devices."""
    jax.config.update("jax_num_cpu_devices", count)
    return np.array(jax.devices("cpu"))


class Jitted:
    """One compiled step, which reuses the buffers of the state."""

    def __init__(self, problem: Problem) -> None:
        grid = _devices(problem.ranks).reshape(*problem.mesh.values())
        mesh = jax.sharding.Mesh(grid, tuple(problem.mesh))

        def layout(name: str) -> Any:
            dims = [tuple(axes) or None for axes in problem.splits.get(name, ())]
            return jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*dims))

        def pin(x: Any, name: str) -> Any:
            return lax.with_sharding_constraint(x, layout(name))

        def loss(weights: dict[str, Any], inputs: dict[str, Any]) -> Any:
            return _LOSSES[problem.kind](weights | inputs, pin)

        def advance(state: Any, inputs: Any) -> Any:
            weights, velocities = state
            value, slopes = jax.value_and_grad(loss)(weights, inputs)
            velocities = jax.tree.map(lambda v, g: MOMENTUM * v + g, velocities, slopes)
            return value, (jax.tree.map(lambda w, v: w - RATE * v, weights, velocities), velocities)

        def placed(arrays: Arrays, fill: Callable[..., Any] = np.copy) -> dict[str, Any]:
            return {name: jax.device_put(fill(x), layout(name)) for name, x in arrays.items()}

        self._state = placed(problem.weights), placed(problem.weights, np.zeros_like)
        self._inputs = placed(problem.inputs)
        homes = {name: layout(name) for name in problem.weights}
        results = layout("loss"), (homes, homes)
        self._advance = jax.jit(advance, donate_argnums=0, out_shardings=results)

    def step(self) -> None:
        self._loss, self._state = jax.block_until_ready(self._advance(self._state, self._inputs))

    def state(self) -> Arrays:
        return named_state(self._loss, *self._state)
