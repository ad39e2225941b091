"""A pytest plugin for MindSpore's parallel tests: stands in for the helpers that they import."""

from __future__ import annotations

import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from simparallel import ParameterTuple, Tensor, context, nn, ops


class MindData:
    """The base of the tests' mock datasets. Most subclasses bring `__next__` and `reset`."""

    def __init__(
        self,
        size: int = 1,
        batch_size: int | None = None,
        repeat_count: int = 1,
        np_types: Sequence[Any] = (),
        output_shapes: Sequence[Any] = (),
        input_indexs: Sequence[int] = (),
    ) -> None:
        self._size, self._np_types, self._output_shapes = size, np_types, output_shapes
        self._iter_num = 0

    def get_dataset_size(self) -> int:
        return self._size

    def create_tuple_iterator(self, num_epochs: int = -1, do_copy: bool = True) -> Iterator[Any]:
        return iter(self)

    def __iter__(self) -> MindData:
        return self

    def __next__(self) -> tuple[Tensor, ...]:
        if self._iter_num == self._size:
            raise StopIteration
        self._iter_num += 1
        return tuple(Tensor(np.ones(*spec)) for spec in zip(self._output_shapes, self._np_types))

    def reset(self) -> None:
        self._iter_num = 0


class Hccl:
    """The mock cluster, through which a test says which rank it is."""

    @property
    def rank_id(self) -> int:
        return int(context.get_auto_parallel_context("global_rank"))

    @rank_id.setter
    def rank_id(self, rank: int) -> None:
        context.set_auto_parallel_context(global_rank=rank)

    @property
    def rank_size(self) -> int:
        return int(context.get_auto_parallel_context("device_num"))

    @rank_size.setter
    def rank_size(self, count: int) -> None:
        context.set_auto_parallel_context(device_num=count)


def train_step_with_loss_warp(network: nn.Cell) -> nn.Cell:
    """One step of Momentum on a network's cross-entropy."""
    loss = nn.WithLossCell(network, nn.SoftmaxCrossEntropyWithLogits())
    optimizer = nn.Momentum(ParameterTuple(network.trainable_params()), 0.1, 0.9)
    return nn.TrainOneStepCell(loss.set_train(), optimizer)


def _provide(name: str, **members: Any) -> None:
    sys.modules[name] = module = types.ModuleType(name)
    vars(module).update(members)


# Some tests reach past the decorator that checks this function's arguments in MindSpore.
vars(context.set_context)["__wrapped__"] = lambda **options: context.set_context(**options)
_provide("hccl_test.manage.api", Hccl=Hccl)
_provide("tests.dataset_mock", MindData=MindData)
_provide("train_step_wrap", train_step_with_loss_warp=train_step_with_loss_warp)
_provide("tests.security_utils", security_off_wrap=lambda test: test)
_provide("tests.train_step_wrap", train_step_with_loss_warp=train_step_with_loss_warp)
_provide("tests.ut.python.ops.test_math_ops", VirtualLoss=ops.VirtualLoss)
