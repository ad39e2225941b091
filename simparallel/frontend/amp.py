"""Mixed precision: a training step that computes in float16 and keeps float32 weights."""

from __future__ import annotations

from typing import Any

from simparallel.arguments import one_of
from simparallel.dtypes import FLOAT16, FLOAT32, checked
from simparallel.errors import Unsupported, missing_name
from simparallel.frontend import context
from simparallel.frontend.cell import Cell
from simparallel.frontend.nn.loss_scale import (
    DynamicLossScaleManager,
    FixedLossScaleManager,
    LossScaleManager,
    TrainOneStepWithLossScaleCell,
)
from simparallel.frontend.nn.normalization import BatchNorm1d, BatchNorm2d
from simparallel.frontend.nn.wrap import TrainOneStepCell, WithLossCell, floats_as_float32
from simparallel.tracing.tensor import Tensor

__all__ = [
    "DynamicLossScaleManager",
    "FixedLossScaleManager",
    "LossScaleManager",
    "build_train_network",
]

_OPTIONS = ("cast_model_type", "keep_batchnorm_fp32", "loss_scale_manager")
_LEVELS = {
    "O0": (FLOAT32, False, None),
    "O2": (FLOAT16, True, DynamicLossScaleManager()),
    "O3": (FLOAT16, False, None),
}


class _WithFloat32Loss(WithLossCell):
    def construct(self, data: Tensor, label: Tensor) -> Any:
        return self._loss_fn(*floats_as_float32((self._backbone(data), label)))


def build_train_network(
    network: Cell,
    optimizer: Any,
    loss_fn: Cell | None = None,
    level: str = "O0",
    boost_level: str = "O0",
    **options: Any,
) -> TrainOneStepCell:
    """The training step of a network, which this casts as `level` says.

    "O0" changes nothing. "O3" computes in float16, and the loss in float32. "O2" also keeps
    BatchNorm in float32, and scales the loss dynamically. `options` override the level's
    `cast_model_type`, `keep_batchnorm_fp32` and `loss_scale_manager`.
    """
    one_of("The amp level", level, (*_LEVELS, "auto"))
    if boost_level != "O0":
        raise Unsupported(f"boost_level={boost_level!r} is not supported.")
    for name in options:
        one_of("An amp option", name, _OPTIONS)
    if level == "auto":
        level = "O3" if context.get_context("device_target") == "Ascend" else "O2"
    chosen: Any = dict(zip(_OPTIONS, _LEVELS[level])) | options
    dtype, manager = checked(chosen["cast_model_type"]), chosen["loss_scale_manager"]
    if dtype not in (FLOAT16, FLOAT32):
        raise TypeError(f"cast_model_type must be float16 or float32, not {dtype}.")
    if not (manager is None or isinstance(manager, LossScaleManager)):
        raise TypeError(f"loss_scale_manager must be a LossScaleManager, not {manager!r}.")
    if dtype == FLOAT16:
        network.to_float(dtype)
        for _, cell in network.cells_and_names():
            if chosen["keep_batchnorm_fp32"] and isinstance(cell, BatchNorm1d | BatchNorm2d):
                # With float32 parameters it computes in float32, and returns its input's dtype.
                cell.add_flags(fp16=False)
    if loss_fn is not None:
        network = (_WithFloat32Loss if dtype == FLOAT16 else WithLossCell)(network, loss_fn)
    if manager and (update := manager.get_update_cell()) is not None:
        return TrainOneStepWithLossScaleCell(network, optimizer, update).set_train()
    scale = manager.get_loss_scale() if manager else 1.0
    return TrainOneStepCell(network, optimizer, scale).set_train()


def __getattr__(name: str) -> Any:
    raise missing_name("amp", name)
