"""Cells that define their own gradient, as `bprop(*inputs, out, dout)`.

It gives a gradient for each input, and then one for each of the cell's `internal_params`. Those may
also come as `(input_gradients, {parameter: gradient})`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from simparallel.errors import Unsupported
from simparallel.graph import Value
from simparallel.operators.shape import Identity, filled
from simparallel.tracing import release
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
        self._parameters = tuple(getattr(cell, "internal_params", ()))
        for index, parameter in enumerate(self._parameters, len(args)):
            _through(partial(self._give, index), parameter)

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
        listed = set(map(id, self._parameters))
        others = [x.name for x in self._cell.trainable_params() if id(x) not in listed]
        if others and not release.current.bprop_stops_parameters:
            name = type(self._cell).__name__
            raise Unsupported(
                f"{name} has parameters, so its bprop must give their gradients: list {others} in "
                "its internal_params."
            )
        earlier = self._upstream.get(id(output))
        self._upstream[id(output)] = earlier + dout if earlier else dout

    def _dout(self, output: Any) -> Any:
        if not isinstance(output, Tensor):
            return output
        return tensor_of(self._upstream.get(id(output)) or filled(value_of(output), 0))

    def _listed(self, given: Any) -> list[Any]:
        """What `bprop` returned, in the order of the inputs and then of `internal_params`."""
        if not (isinstance(given, tuple) and given and isinstance(given[-1], dict)):
            return list(flatten(given))
        by_id = {id(parameter): gradient for parameter, gradient in given[-1].items()}
        if by_id.keys() != set(map(id, self._parameters)):
            name = type(self._cell).__name__
            raise ValueError(f"The dict of {name}.bprop must have its internal_params as keys.")
        return [*flatten(given[:-1]), *[by_id[id(parameter)] for parameter in self._parameters]]

    def _give(self, index: int, _: Value | None) -> Value | None:
        if not self._upstream:
            return None
        name = f"{type(self._cell).__name__}.bprop"
        tensors = (*self.args, *self._parameters)
        if self._gradients is None:
            dout = map_nested(self._dout, self._output)
            self._gradients = self._listed(self._cell.bprop(*self.args, self._output, dout))
        if len(self._gradients) != len(tensors):
            own = f" and {len(self._parameters)} internal_params" if self._parameters else ""
            raise ValueError(
                f"{name} gives {len(self._gradients)} gradients for {len(self.args)} inputs{own}."
            )
        gradient, shape = self._gradients[index], tensors[index].shape
        if not isinstance(gradient, Tensor) or gradient.shape != shape:
            what = f"input {index}" if index < len(self.args) else repr(tensors[index].name)
            raise ValueError(f"{name} gives {gradient!r} for {what} of shape {shape}.")
        value: Value = Identity()(value_of(gradient))
        return value


def _through(backward: Callable[[Value | None], Value | None], x: Tensor) -> Tensor:
    return tensor_of(_Edge(backward)(value_of(x)))
