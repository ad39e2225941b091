"""Cells that wrap a network for training."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from simparallel.arguments import at_least
from simparallel.dtypes import FLOAT32, is_float
from simparallel.frontend import launch
from simparallel.frontend.cell import Cell
from simparallel.frontend.communication import GlobalComm, get_group_size
from simparallel.frontend.grad import GradOperation, remembered
from simparallel.frontend.nn.reducers import reduced
from simparallel.frontend.primitives.feeding import _VirtualDataset
from simparallel.operators.accumulate import MicroBatch, total
from simparallel.tracing.job import flatten, map_nested
from simparallel.tracing.parameter import ParameterTuple
from simparallel.tracing.tensor import Tensor
from simparallel.tracing.values import tensor_of, tracing, value_of


class WithLossCell(Cell):
    """`loss_fn(backbone(data), label)`."""

    def __init__(self, backbone: Cell, loss_fn: Cell) -> None:
        super().__init__(auto_prefix=False)
        self._backbone, self._loss_fn = backbone, loss_fn

    @property
    def backbone_network(self) -> Cell:
        """The network without its loss."""
        return self._backbone

    def get_inputs(self) -> tuple[Any, ...] | None:
        """Its own declared inputs, or else the backbone's data and the loss's label."""
        inner = [getattr(x, "_declared_inputs", None) for x in (self._backbone, self._loss_fn)]
        if self._declared_inputs is None and inner[0] and inner[1]:
            return inner[0][0], inner[1][-1]
        return self._declared_inputs

    def construct(self, data: Tensor, label: Tensor) -> Any:
        return self._loss_fn(self._backbone(data), label)


class WithEvalCell(Cell):
    """Returns (loss, output, label). With `add_cast_fp32` the loss takes them as float32."""

    def __init__(self, network: Cell, loss_fn: Cell, add_cast_fp32: bool = False) -> None:
        super().__init__(auto_prefix=False)
        self._network, self._loss_fn, self.add_cast_fp32 = network, loss_fn, add_cast_fp32

    def construct(self, data: Tensor, label: Tensor) -> Any:
        output = self._network(data)
        if self.add_cast_fp32:
            output, label = floats_as_float32((output, label))
        return self._loss_fn(output, label), output, label


def floats_as_float32(nested: Any) -> Any:
    def cast(x: Any) -> Any:
        return x.astype(FLOAT32) if isinstance(x, Tensor) and is_float(x.dtype) else x

    return map_nested(cast, nested)


class WithGradCell(Cell):
    """Returns the gradients of the network's trainable parameters."""

    def __init__(self, network: Cell, loss_fn: Cell | None = None, sens: Any = None) -> None:
        super().__init__(auto_prefix=False)
        self.network = network if loss_fn is None else WithLossCell(network, loss_fn)
        self.network.set_train()
        self.weights, self.sens = ParameterTuple(network.trainable_params()), sens
        self.grad = GradOperation(get_by_list=True, sens_param=sens is not None)

    def construct(self, *inputs: Tensor) -> Any:
        sens = () if self.sens is None else (self.sens,)
        return self.grad(self.network, self.weights)(*inputs, *sens)


class ForwardValueAndGrad(Cell):
    """Returns the network's output and its gradients. The flags are GradOperation's."""

    def __init__(
        self,
        network: Callable[..., Any],
        weights: ParameterTuple | None = None,
        get_all: bool = False,
        get_by_list: bool = False,
        sens_param: bool = False,
    ) -> None:
        super().__init__(auto_prefix=False)
        self.network, self.weights = network, weights
        self.grad = GradOperation(get_all, get_by_list, sens_param)

    def construct(self, *inputs: Tensor) -> Any:
        output = remembered(self.network, inputs[:-1] if self.grad.sens_param else inputs)
        return output, self.grad(self.network, self.weights)(*inputs)


class TrainOneStepCell(Cell):
    """One training step on `sens` times the sum of the output. It returns the output."""

    def __init__(self, network: Cell, optimizer: Any, sens: Any = 1.0) -> None:
        super().__init__(auto_prefix=False)
        if not hasattr(optimizer, "parameters"):
            given = type(optimizer).__name__
            raise TypeError(f"optimizer must be an optimizer such as nn.Momentum, not {given}.")
        self.network, self.optimizer, self.sens = network, optimizer, sens
        self.weights = optimizer.parameters
        self.grad = GradOperation(get_by_list=True, sens_param=True)

    def get_inputs(self) -> tuple[Any, ...] | None:
        """Its own declared inputs, or else the network's."""
        inner = self.network.get_inputs() if isinstance(self.network, Cell) else None
        return self._declared_inputs or inner

    def grad_reducer(self, gradients: Any) -> Any:
        """In data_parallel, the ranks' sum or mean. A sharded graph has reduced them already."""
        settings = tracing().settings
        if settings.mode != "data_parallel" or not launch.per_rank():
            return gradients
        degree = get_group_size() if settings.gradients_mean else 1
        return reduced(gradients, GlobalComm.WORLD_COMM_GROUP, degree)

    def construct(self, *inputs: Tensor) -> Any:
        loss = remembered(self.network, inputs)
        sens = map_nested(lambda _: self.sens, loss)
        self.optimizer(self.grad_reducer(self.grad(self.network, self.weights)(*inputs, sens)))
        return loss


def _is_array(x: Any) -> bool:
    return isinstance(x, Tensor) or (isinstance(x, np.ndarray) and x.ndim > 0)


def sum_over_micro_batches(network: Callable[..., Any], count: int, inputs: Sequence[Any]) -> Any:
    """Cut every tensor into `count` parts along dimension 0, and add the network's outputs."""

    def part(x: Any, index: int) -> Any:
        if isinstance(x, tuple | list | dict) and any(map(_is_array, flatten(x))):
            return map_nested(lambda item: part(item, index), x)
        if not _is_array(x):
            return x
        whole = x if isinstance(x, Tensor) else Tensor(x)
        return tensor_of(MicroBatch(index, count)(value_of(whole)))

    if count == 1:
        return network(*inputs)
    outputs = [network(*[part(x, index) for x in inputs]) for index in range(count)]
    columns = zip(*map(flatten, outputs))
    return map_nested(lambda _: tensor_of(total([*map(value_of, next(columns))])), outputs[0])


class PipelineCell(Cell):
    """Runs a network on `micro_size` micro-batches, and adds up its outputs.

    So, as in MindSpore, a mean loss and its gradients come out `micro_size` times the batch's.
    """

    def __init__(self, network: Cell, micro_size: int) -> None:
        super().__init__(auto_prefix=False)
        at_least("The number of micro-batches", micro_size, 1)
        self.network, self.micro_size = network, micro_size

    def construct(self, *inputs: Any) -> Any:
        return sum_over_micro_batches(self.network, self.micro_size, inputs)


class GradAccumulationCell(PipelineCell):
    """Accumulates the gradients of `micro_size` micro-batches in one step. It adds the outputs."""


class MicroBatchInterleaved(PipelineCell):
    """Adds the outputs of `interleave_num` micro-batches, which a cluster would overlap."""

    def __init__(self, network: Cell, interleave_num: int = 2) -> None:
        super().__init__(network, interleave_num)
        self.interleave_num = interleave_num


class _VirtualDatasetCell(Cell):
    """Marks where the dataset enters. Inputs arrive split anyway, so it only calls its backbone."""

    def __init__(self, backbone: Cell) -> None:
        super().__init__(auto_prefix=False)
        self._backbone, self._virtual_dataset = backbone, _VirtualDataset()

    def construct(self, *inputs: Tensor) -> Any:
        return self._backbone(*inputs)


class VirtualDatasetCellTriple(_VirtualDatasetCell):
    """The older name of `_VirtualDatasetCell`, for three inputs."""
