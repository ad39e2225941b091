"""Optimizers. Their state lies on the ranks as its parameter does."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Sequence
from typing import Any

from simparallel.errors import Unsupported
from simparallel.frontend import ops
from simparallel.frontend.cell import Cell
from simparallel.frontend.parameter import Parameter, ParameterTuple
from simparallel.frontend.tensor import Tensor
from simparallel.frontend.tracer import Tracer
from simparallel.graph.dtypes import FLOAT64


class Optimizer(Cell):
    """The base of optimizers. Call one with the gradients, in the order of `parameters`."""

    def __init__(
        self,
        learning_rate: Any,
        parameters: Iterable[Parameter],
        weight_decay: float = 0.0,
        loss_scale: float = 1.0,
    ) -> None:
        super().__init__(auto_prefix=False)
        listed = list(parameters)
        if not listed:
            raise ValueError(f"{type(self).__name__} was given no parameters to optimize.")
        if isinstance(listed[0], dict):
            raise Unsupported("Parameter groups are not supported.")
        if isinstance(learning_rate, Tensor) and learning_rate.ndim == 0:
            learning_rate = float(learning_rate)
        if not isinstance(learning_rate, numbers.Real):
            raise Unsupported("A learning rate that changes from step to step is not supported.")
        if not (float(learning_rate) >= 0 and weight_decay >= 0 and loss_scale > 0):
            raise ValueError(
                "learning_rate and weight_decay must be at least 0, and loss_scale above 0."
            )
        self.parameters = ParameterTuple(listed)
        self.learning_rate = Parameter(Tensor(learning_rate, FLOAT64), "learning_rate", False)
        self.weight_decay, self.loss_scale = weight_decay, loss_scale

    def decay_of(self, parameter: Parameter) -> float:
        """A parameter's weight decay. As in MindSpore, names with "beta" or "gamma" get none."""
        return 0.0 if "beta" in parameter.name or "gamma" in parameter.name else self.weight_decay

    def _trace(self, tracer: Tracer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        graph = tracer.graph
        if args and len(args[0]) != len(self.parameters):
            raise ValueError(f"{len(self.parameters)} gradients are needed, not {len(args[0])}.")
        phase, graph.phase = graph.phase, "update"
        try:
            return super()._trace(tracer, args, kwargs)
        finally:
            graph.phase = phase


class Momentum(Optimizer):
    """`v = momentum * v + g` and `w -= learning_rate * v`.

    Here `g = grad / loss_scale + weight_decay * w`.
    """

    def __init__(
        self,
        params: Iterable[Parameter],
        learning_rate: Any,
        momentum: float,
        weight_decay: float = 0.0,
        loss_scale: float = 1.0,
        use_nesterov: bool = False,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay, loss_scale)
        if not isinstance(momentum, float):
            raise TypeError(f"momentum must be a float, not {momentum!r}.")
        if not momentum >= 0:
            raise ValueError(f"momentum must be at least 0, not {momentum}.")
        self.momentum = Parameter(Tensor(momentum, FLOAT64), "momentum", False)
        self.moments = self.parameters.clone("moments", "zeros")
        self.use_nesterov = use_nesterov

    def construct(self, gradients: Sequence[Tensor]) -> bool:
        for weight, moment, gradient in zip(self.parameters, self.moments, gradients):
            apply = ops.ApplyMomentum(
                self.use_nesterov, False, 1 / self.loss_scale, self.decay_of(weight)
            )
            apply._label = f"ApplyMomentum({weight.name})"
            apply(weight, moment, self.learning_rate, gradient, self.momentum)
        return True
