"""Cells that wrap a network for training."""

from __future__ import annotations

from typing import Any

from simparallel.frontend.cell import Cell
from simparallel.frontend.grad import GradOperation
from simparallel.frontend.job import map_nested
from simparallel.frontend.tensor import Tensor


class WithLossCell(Cell):
    """`loss_fn(backbone(data), label)`."""

    def __init__(self, backbone: Cell, loss_fn: Cell) -> None:
        super().__init__(auto_prefix=False)
        self._backbone, self._loss_fn = backbone, loss_fn

    @property
    def backbone_network(self) -> Cell:
        """The network without its loss."""
        return self._backbone

    def construct(self, data: Tensor, label: Tensor) -> Any:
        return self._loss_fn(self._backbone(data), label)


class TrainOneStepCell(Cell):
    """One training step on `sens` times the sum of the output. It returns the output."""

    def __init__(self, network: Cell, optimizer: Any, sens: float = 1.0) -> None:
        super().__init__(auto_prefix=False)
        self.network, self.optimizer, self.sens = network, optimizer, sens
        self.weights = optimizer.parameters
        self.grad = GradOperation(get_by_list=True, sens_param=True)

    def construct(self, *inputs: Tensor) -> Any:
        loss = self.network(*inputs)
        sens = map_nested(lambda _: self.sens, loss)
        self.optimizer(self.grad(self.network, self.weights)(*inputs, sens))
        return loss


class _VirtualDatasetCell(Cell):
    """Marks where the dataset enters. Inputs arrive split anyway, so it only calls its backbone."""

    def __init__(self, backbone: Cell) -> None:
        super().__init__(auto_prefix=False)
        self._backbone = backbone

    def construct(self, *inputs: Tensor) -> Any:
        return self._backbone(*inputs)
