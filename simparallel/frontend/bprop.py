"""Cells that define their own gradient, as `bprop(*inputs, out, dout)`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from simparallel.errors import Unsupported
from simparallel.graph import Value
from simparallel.operators.shape import Identity, filled
from simparallel.tracing.job import flatten, map_nested
from simparallel.tracing.tensor import Tensor
from simparallel.tracing.values import tensor_of, value_of


class _Edge(Identity):
    """An input or an output of such a cell. No gradient passes, but `backward` is always called."""

    backward: Callable[[Value | None], Value | None]

    insistent = True

    def gradient(self, x: Value, out: Value, dout: Any) -> Any:
        return self.backward(dout)


class OwnGradient:
    """One call of a cell. Its outputs' edges note their gradients, for those of its inputs."""

    def __init__(self, cell: Any, args: tuple[Any, ...]) -> None:
        self._cell = cell
        self._upstream: dict[int, Value] = {}
        self._gradients: list[Any] | None = None
        self._output: Any = None
        self.args = tuple(
            _through(partial(self._give, index), x) if isinstance(x, Tensor) else x
            for index, x in enumerate(args)
        )

    def returning(self, output: Any) -> Any:
        self._output = output
        return map_nested(
            lambda x: _through(partial(self._take, x), x) if isinstance(x, Tensor) else x, output
        )

    def _take(self, output: Tensor, dout: Value | None) -> None:
        if self._gradients is not None:  # the call is being differentiated again
            self._gradients, self._upstream = None, {}
        if dout is None:
            return
        if self._cell.trainable_params():
            name = type(self._cell).__name__
            raise Unsupported(f"{name} has parameters, so its bprop is not supported.")
        earlier = self._upstream.get(id(output))
        self._upstream[id(output)] = earlier + dout if earlier else dout

    def _dout(self, output: Any) -> Any:
        if not isinstance(output, Tensor):
            return output
        return tensor_of(self._upstream.get(id(output)) or filled(value_of(output), 0))

    def _give(self, index: int, _: Value | None) -> Value | None:
        if not self._upstream:
            return None
        name = f"{type(self._cell).__name__}.bprop"
        if self._gradients is None:
            dout = map_nested(self._dout, self._output)
            self._gradients = list(flatten(self._cell.bprop(*self.args, self._output, dout)))
        if len(self._gradients) != len(self.args):
            raise ValueError(
                f"{name} gives {len(self._gradients)} gradients for {len(self.args)} inputs."
            )
        gradient, shape = self._gradients[index], self.args[index].shape
        if not isinstance(gradient, Tensor) or gradient.shape != shape:
            raise ValueError(f"{name} gives {gradient!r} for input {index} of shape {shape}.")
        value: Value = Identity()(value_of(gradient))
        return value


def _through(backward: Callable[[Value | None], Value | None], x: Tensor) -> Tensor:
    return tensor_of(_Edge(backward)(value_of(x)))
