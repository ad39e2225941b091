"""Learning rates as functions of the number of updates made so far."""

from __future__ import annotations

import math
import numbers
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

from simparallel.arguments import at_least
from simparallel.dtypes import FLOAT32, FLOAT64, INT32
from simparallel.frontend import ops
from simparallel.frontend.cell import Cell
from simparallel.operators.adaptive import Scheduled
from simparallel.tracing.tensor import Tensor
from simparallel.tracing.values import scalar, tensor_of, tracing


def number(name: str, value: Any, *, positive: bool = False, below: float = math.inf) -> float:
    """A hyperparameter that is at least 0, or above it, and under `below`."""
    if type(value) is not float and (type(value) is bool or not isinstance(value, numbers.Real)):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    result = float(value)
    if not 0 <= result < below or (positive and result == 0):
        upper = "finite" if below == math.inf else f"below {below}"
        lower = "above 0" if positive else "at least 0"
        raise ValueError(f"{name} must be {lower} and {upper}, not {value}.")
    return result


class LearningRateSchedule(Cell):
    """The base of schedules: `construct(global_step)` gives the rate. Steps count from 0."""


class _Exact(LearningRateSchedule):
    """It gives float32, as in MindSpore. An update takes float64, as it does a fixed rate."""

    def construct(self, global_step: Tensor) -> Any:
        if not isinstance(global_step, Tensor):
            global_step = Tensor(global_step)
        rate = self._rate(global_step)
        return rate if tracing().graph.phase == "update" else rate.astype(FLOAT32)

    @abstractmethod
    def _rate(self, global_step: Tensor) -> Any:
        """The rate in float64."""


class Listed(_Exact):
    """One rate per update. An update past the end of the list is an error."""

    def __init__(self, rates: Iterable[float]) -> None:
        super().__init__()
        self.rates = tuple([number("A learning rate", rate) for rate in rates])
        if not self.rates:
            raise ValueError("The list of learning rates is empty.")

    def _rate(self, global_step: Tensor) -> Any:
        return tensor_of(Scheduled(self.rates)(scalar(global_step, INT32)))


class _Decay(_Exact):
    def __init__(
        self, learning_rate: float, decay_rate: float, decay_steps: int, is_stair: bool = False
    ) -> None:
        super().__init__()
        at_least("decay_steps", decay_steps, 1)
        self.learning_rate = number("learning_rate", learning_rate, positive=True)
        self.decay_rate = number("decay_rate", decay_rate, positive=True)
        self.decay_steps, self.is_stair = decay_steps, is_stair

    def periods(self, global_step: Tensor) -> Any:
        periods = global_step.astype(FLOAT64) / self.decay_steps
        return ops.Floor()(periods) if self.is_stair else periods


class ExponentialDecayLR(_Decay):
    """`learning_rate * decay_rate ** (step / decay_steps)`. `is_stair` rounds the quotient down."""

    def _rate(self, global_step: Tensor) -> Any:
        return self.learning_rate * ops.Exp()(self.periods(global_step) * math.log(self.decay_rate))


class NaturalExpDecayLR(_Decay):
    """`learning_rate * exp(-decay_rate * step)`. `is_stair` holds it for `decay_steps` steps."""

    def _rate(self, global_step: Tensor) -> Any:
        steps = self.periods(global_step) * self.decay_steps
        return self.learning_rate * ops.Exp()(steps * -self.decay_rate)


class InverseDecayLR(_Decay):
    """`learning_rate / (1 + decay_rate * step / decay_steps)`, with `is_stair` as above."""

    def _rate(self, global_step: Tensor) -> Any:
        return self.learning_rate / (1 + self.decay_rate * self.periods(global_step))


class CosineDecayLR(_Exact):
    """Half a cosine wave from `max_lr` down to `min_lr`, where it stays after `decay_steps`."""

    def __init__(self, min_lr: float, max_lr: float, decay_steps: int) -> None:
        super().__init__()
        at_least("decay_steps", decay_steps, 1)
        self.max_lr = number("max_lr", max_lr, positive=True)
        self.min_lr, self.decay_steps = number("min_lr", min_lr, below=max_lr), decay_steps

    def _rate(self, global_step: Tensor) -> Any:
        wave = ops.Cos()(_progress(global_step, self.decay_steps) * math.pi)
        return self.min_lr + (self.max_lr - self.min_lr) / 2 * (1 + wave)


class PolynomialDecayLR(_Exact):
    """From `learning_rate` to `end_learning_rate` as `(1 - step / decay_steps) ** power`.

    With `update_decay_steps`, `decay_steps` grows to its next multiple whenever it is passed.
    """

    def __init__(
        self,
        learning_rate: float,
        end_learning_rate: float,
        decay_steps: int,
        power: float,
        update_decay_steps: bool = False,
    ) -> None:
        super().__init__()
        at_least("decay_steps", decay_steps, 1)
        self.start_learning_rate = number("learning_rate", learning_rate, positive=True)
        self.end_learning_rate = number("end_learning_rate", end_learning_rate)
        self.power = number("power", power, positive=True)
        self.decay_steps, self.update_decay_steps = decay_steps, update_decay_steps

    def _rate(self, global_step: Tensor) -> Any:
        if self.update_decay_steps:
            periods = global_step.astype(FLOAT64) / self.decay_steps
            done = periods / ops.Maximum()(ops.Ceil()(periods), 1)
        else:
            done = _progress(global_step, self.decay_steps)
        span = self.start_learning_rate - self.end_learning_rate
        return span * ops.Pow()(1 - done, self.power) + self.end_learning_rate


class WarmUpLR(_Exact):
    """A straight line from 0 to `learning_rate`, where it stays after `warmup_steps`."""

    def __init__(self, learning_rate: float, warmup_steps: int) -> None:
        super().__init__()
        at_least("warmup_steps", warmup_steps, 1)
        self.learning_rate, self.warmup_steps = number("learning_rate", learning_rate), warmup_steps

    def _rate(self, global_step: Tensor) -> Any:
        return self.learning_rate * _progress(global_step, self.warmup_steps)


def _progress(global_step: Tensor, steps: int) -> Any:
    return ops.Minimum()(global_step.astype(FLOAT64) / steps, 1)
