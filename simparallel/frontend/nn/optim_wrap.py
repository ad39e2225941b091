"""Optimizers that change the gradients, then hand them to another optimizer."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any

from simparallel.arguments import at_least
from simparallel.dtypes import INT32, computable, is_float
from simparallel.frontend import ops
from simparallel.frontend.cell import Cell
from simparallel.frontend.nn.adaptive import norm_of, one_unless_positive
from simparallel.frontend.nn.optim import Optimizer
from simparallel.frontend.nn.schedules import number
from simparallel.frontend.primitives.clip import clip_by_global_norm
from simparallel.operators.logic import Greater, Minimum
from simparallel.operators.shape import filled
from simparallel.operators.state import Choose
from simparallel.tracing.parameter import Parameter
from simparallel.tracing.tensor import Tensor
from simparallel.tracing.values import scalar, tensor_of, undone_if, value_of, wide, write


class _Wrapper(Optimizer):
    def __init__(self, optimizer: Optimizer) -> None:
        Cell.__init__(self, auto_prefix=False)
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{type(self).__name__} wraps an optimizer, not {optimizer!r}.")
        self.optimizer, self.parameters = optimizer, optimizer.parameters
        for name in ("learning_rate", "weight_decay", "is_group", "is_group_lr", "dynamic_lr"):
            setattr(self, name, getattr(optimizer, name))
        self._groups, self.loss_scale = optimizer._groups, optimizer.loss_scale
        self.global_step = optimizer.global_step

    def __setattr__(self, name: str, value: Any) -> None:
        """A hyperparameter of the wrapped optimizer is set there, where it is read."""
        if "global_step" in vars(self) and isinstance(value, numbers.Real) and self._defers(name):
            setattr(self.optimizer, name, value)
        super().__setattr__(name, value)

    def _defers(self, name: str) -> bool:
        if name in ("clip_norm", "steps", "epsilon", "coefficient", "use_clip"):  # a wrapper's own
            return False
        inner = self.optimizer
        return name in vars(inner) or (isinstance(inner, _Wrapper) and inner._defers(name))


class ClippedOptimizer(_Wrapper):
    """Scales all gradients down together until their global norm is at most `clip_norm`.

    That is the norm once they are divided by the optimizer's `loss_scale`.
    """

    def __init__(self, optimizer: Optimizer, clip_norm: float = 1.0) -> None:
        super().__init__(optimizer)
        self.clip_norm = number("clip_norm", clip_norm, positive=True)

    def construct(self, gradients: Sequence[Tensor]) -> Any:
        limit = self.clip_norm * self.optimizer.loss_scale
        return self.optimizer(clip_by_global_norm(gradients, limit))


class AccumulatingOptimizer(_Wrapper):
    """Updates at every `steps`-th step, with the mean of the gradients since the last update."""

    def __init__(self, optimizer: Optimizer, steps: int) -> None:
        super().__init__(optimizer)
        at_least("steps", steps, 1)
        self.steps, self.sums = steps, self.parameters.clone("grad_accumulation", "zeros")
        self.count = Parameter(Tensor(0, INT32), "accumulation_step", False)

    def construct(self, gradients: Sequence[Tensor]) -> bool:
        sums = [wide(kept) + wide(new) / self.steps for kept, new in zip(self.sums, gradients)]
        count = value_of(self.count) + 1
        waiting = Greater()(self.steps, count)
        with undone_if(waiting):
            self.optimizer(tuple(map(tensor_of, sums)))
        for state, value in zip((self.count, *self.sums), (count, *sums)):
            write(state, Choose()(value, filled(value, 0), waiting))
        return True


def _is_weight(parameter: Parameter) -> bool:
    return "LayerNorm" not in parameter.name and "bias" not in parameter.name


class LARS(_Wrapper):
    """Scales `g + decay * w` by `coefficient * |w| / (|g| + decay * |w| + epsilon)`.

    With `use_clip` that ratio is divided by the learning rate, and is at most 1. It takes over the
    optimizer's weight decay and loss scale. What `lars_filter` rejects is not scaled or decayed.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        epsilon: float = 1e-5,
        coefficient: float = 0.001,
        use_clip: bool = False,
        lars_filter: Callable[[Parameter], bool] = _is_weight,
    ) -> None:
        super().__init__(optimizer)
        self.epsilon = number("epsilon", epsilon)
        self.coefficient, self.use_clip = number("coefficient", coefficient), use_clip
        self.lars_flag = tuple(map(lars_filter, self.parameters))
        self._groups = [group._replace(centralised=False) for group in self._groups]
        inner = optimizer
        while True:
            inner._groups = [group._replace(decay=0.0) for group in inner._groups]
            inner.loss_scale = 1.0
            if not isinstance(inner, _Wrapper):
                break
            inner = inner.optimizer

    def _defers(self, name: str) -> bool:
        return name != "loss_scale" and super()._defers(name)

    def _count(self) -> None:
        """The update is counted once the wrapped optimizer has read the step too."""

    def construct(self, gradients: Sequence[Tensor]) -> Any:
        scaled = []
        for (_, weight, gradient, rate, decay), flag in zip(
            self._updates(gradients), self.lars_flag, strict=True
        ):
            if flag:
                size, length = norm_of(weight), norm_of(gradient)
                decay = decay or scalar(0, weight.dtype)
                ratio = size * self.coefficient / (length + decay * size + self.epsilon)
                trust = one_unless_positive(ratio, size, length)
                trust = Minimum()(trust / rate, 1) if self.use_clip else trust
                gradient = (gradient + decay * weight) * trust
            scaled.append(tensor_of(gradient))
        step = value_of(self.global_step)
        result = self.optimizer(tuple(scaled))
        if value_of(self.global_step) is step:
            write(self.global_step, step + 1)
        return result


class ClipByNorm(Cell):
    """`x * clip_norm / max(|x|, clip_norm)`, with the norm over `axis` or over everything."""

    def __init__(self, axis: Any = None) -> None:
        super().__init__()
        self.axis, self.reduce_sum = () if axis is None else axis, ops.ReduceSum(keep_dims=True)

    def construct(self, x: Tensor, clip_norm: Any) -> Any:
        if not is_float(x.dtype):
            raise TypeError(f"ClipByNorm needs floats, not {x.dtype}.")
        x32 = x.astype(computable(x.dtype))
        if hasattr(clip_norm, "astype"):  # or its square could overflow
            clip_norm = clip_norm.astype(x32.dtype)
        # The root is taken after the maximum, so that a zero tensor has a finite gradient.
        square = ops.Maximum()(self.reduce_sum(x32 * x32, self.axis), clip_norm * clip_norm)
        return (x32 * clip_norm / ops.Sqrt()(square)).astype(x.dtype)
