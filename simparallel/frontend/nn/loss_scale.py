"""Loss scaling: small float16 gradients survive, and a step that overflows changes no weight."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from simparallel.arguments import at_least
from simparallel.dtypes import BOOL, FLOAT32, INT32
from simparallel.frontend.cell import Cell
from simparallel.frontend.grad import remembered
from simparallel.frontend.lacking import marked
from simparallel.frontend.nn.schedules import number
from simparallel.frontend.nn.wrap import TrainOneStepCell
from simparallel.operators.accumulate import total
from simparallel.operators.adaptive import SquareSum
from simparallel.operators.logic import Greater, IsFinite, LogicalNot, Maximum
from simparallel.operators.shape import Cast
from simparallel.operators.state import Choose
from simparallel.tracing.job import map_nested
from simparallel.tracing.parameter import Parameter
from simparallel.tracing.tensor import Tensor
from simparallel.tracing.values import (
    scalar,
    tensor_of,
    undone_if,
    updating,
    value_of,
    wide,
    write,
)


def _scale(name: str, value: float) -> float:
    if number(name, value) < 1:
        raise ValueError(f"{name} must be at least 1, not {value}.")
    return value


class FixedLossScaleUpdateCell(Cell):
    """Keeps the loss scale as it is. Called with (scale, overflow), it returns `overflow`."""

    def __init__(self, loss_scale_value: float) -> None:
        super().__init__()
        self.loss_scale_value = number("loss_scale_value", loss_scale_value, positive=True)

    def get_loss_scale(self) -> float:
        """The scale of the first step."""
        return self.loss_scale_value

    def construct(self, loss_scale: Parameter, overflow: Tensor) -> Any:
        return overflow


class DynamicLossScaleUpdateCell(FixedLossScaleUpdateCell):
    """Divides the scale by `scale_factor` after an overflow, but not below 1.

    After `scale_window` steps without an overflow it multiplies the scale by that factor.
    """

    def __init__(self, loss_scale_value: float, scale_factor: float, scale_window: int) -> None:
        super().__init__(loss_scale_value)
        at_least("scale_window", scale_window, 1)
        self.scale_factor = number("scale_factor", scale_factor, positive=True)
        self.scale_window = scale_window
        self.cur_iter = Parameter(Tensor(1, INT32), "current_iterator_step", False)
        self.last_overflow_iter = Parameter(Tensor(0, INT32), "last_overflow_iterator_step", False)

    def construct(self, loss_scale: Parameter, overflow: Tensor) -> Any:
        with updating():
            scale, failed, choose = value_of(loss_scale), scalar(overflow, BOOL), Choose()
            now, last = value_of(self.cur_iter), value_of(self.last_overflow_iter)
            early = Greater()(self.scale_window, now - last)
            smaller = Maximum()(scale / self.scale_factor, 1)
            write(
                loss_scale, choose(smaller, choose(scale, scale * self.scale_factor, early), failed)
            )
            write(self.last_overflow_iter, choose(now, choose(last, now, early), failed))
            write(self.cur_iter, now + 1)
        return overflow


class TrainOneStepWithLossScaleCell(TrainOneStepCell):
    """One step on the scaled loss. It returns (loss, overflow, scale).

    `scale_sense` is an update cell, or a tensor of one element. If any gradient is infinite or NaN
    on any rank, the optimizer changes nothing.
    """

    def __init__(self, network: Cell, optimizer: Any, scale_sense: Any) -> None:
        super().__init__(network, optimizer, None)
        self.loss_scaling_manager: Any = None
        if isinstance(scale_sense, Cell):
            manager: Any = scale_sense
            self.loss_scaling_manager = manager
            scale_sense = Tensor(manager.get_loss_scale(), FLOAT32)
        elif not isinstance(scale_sense, Tensor):
            raise TypeError(
                "scale_sense must be a Tensor or an update cell, such as a manager's "
                f"get_update_cell(), not {type(scale_sense).__name__}."
            )
        if scale_sense.shape not in ((), (1,)):
            raise ValueError(f"scale_sense must have one element, not shape {scale_sense.shape}.")
        self.scale_sense = Parameter(scale_sense, "scale_sense", False)

    def set_sense_scale(self, sens: Tensor) -> None:
        """Replace the scale."""
        self.scale_sense.set_data(sens)

    def start_overflow_check(self, pre_cond: Any, compute_input: Any) -> tuple[bool, Any]:
        """For subclasses: (a status for `get_overflow_status`, `compute_input`)."""
        return False, compute_input

    def get_overflow_status(self, status: Any, compute_output: Sequence[Tensor]) -> Tensor:
        """Whether any element of these tensors is infinite or NaN, as a 0-d boolean."""
        with updating():
            # Times zero, a finite number is zero and any other is NaN.
            probes = [Cast(FLOAT32)(SquareSum()(value_of(x) * 0)) for x in compute_output]
            return tensor_of(LogicalNot()(IsFinite()(total(probes))))

    def process_loss_scale(self, overflow: Tensor) -> Any:
        """Let the update cell change the scale. Returns `overflow`."""
        if self.loss_scaling_manager is None:
            return overflow
        with updating():
            return self.loss_scaling_manager(self.scale_sense, overflow)

    def construct(self, *inputs: Tensor) -> Any:
        loss, scale = remembered(self.network, inputs), tensor_of(value_of(self.scale_sense))
        scaled = self.grad(self.network, self.weights)(*inputs, map_nested(lambda _: scale, loss))
        with updating():
            unscaled = [Cast(g.dtype)(wide(g) / scalar(scale, wide(g).dtype)) for g in scaled]
        gradients = self.grad_reducer(tuple(map(tensor_of, unscaled)))
        overflow = self.get_overflow_status(False, gradients)
        with undone_if(scalar(self.process_loss_scale(overflow), BOOL)):
            self.optimizer(gradients)
        return loss, overflow, scale


class _TrainPipelineWithLossScaleCell(TrainOneStepWithLossScaleCell):
    """MindSpore's name for the same step in a pipeline."""


@marked
class LossScaleManager:
    """The base of the objects that tell `Model` and `amp.build_train_network` how to scale."""

    loss_scale = 1.0

    def get_loss_scale(self) -> float:
        """The scale of the first step."""
        return self.loss_scale

    def get_drop_overflow_update(self) -> bool:
        """Whether a step that overflows is skipped."""
        return self.get_update_cell() is not None

    def get_update_cell(self) -> Cell | None:
        """The cell that changes the scale; None if steps are not checked for overflow."""
        return None


class FixedLossScaleManager(LossScaleManager):
    """One scale throughout. Without `drop_overflow_update`, give the optimizer the same scale."""

    def __init__(self, loss_scale: float = 128.0, drop_overflow_update: bool = True) -> None:
        self.loss_scale = _scale("loss_scale", loss_scale)
        self.drop_overflow_update = drop_overflow_update

    def get_update_cell(self) -> Cell | None:
        return FixedLossScaleUpdateCell(self.loss_scale) if self.drop_overflow_update else None


@marked
class DynamicLossScaleManager(LossScaleManager):
    """A scale that changes as DynamicLossScaleUpdateCell says."""

    def __init__(
        self, init_loss_scale: float = 2**24, scale_factor: float = 2, scale_window: int = 2000
    ) -> None:
        at_least("scale_window", scale_window, 1)
        self.loss_scale = _scale("init_loss_scale", init_loss_scale)
        self.scale_factor = number("scale_factor", scale_factor, positive=True)
        self.scale_window = scale_window

    def get_update_cell(self) -> Cell | None:
        return DynamicLossScaleUpdateCell(self.loss_scale, self.scale_factor, self.scale_window)
