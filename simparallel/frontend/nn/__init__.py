"""Layers, losses, optimizers and training wrappers, with MindSpore's signatures."""

from typing import Any

from simparallel.errors import missing_name
from simparallel.frontend.cell import Cell
from simparallel.frontend.nn.containers import CellList, SequentialCell
from simparallel.frontend.nn.layers import AvgPool2d, Conv2d, Dense, Flatten, MaxPool2d, PReLU, ReLU
from simparallel.frontend.nn.losses import LossBase, MSELoss, SoftmaxCrossEntropyWithLogits
from simparallel.frontend.nn.normalization import BatchNorm1d, BatchNorm2d, LayerNorm
from simparallel.frontend.nn.optim import Momentum, Optimizer
from simparallel.frontend.nn.wrap import TrainOneStepCell, WithLossCell, _VirtualDatasetCell

__all__ = [
    "AvgPool2d",
    "BatchNorm1d",
    "BatchNorm2d",
    "Cell",
    "CellList",
    "Conv2d",
    "Dense",
    "Flatten",
    "LayerNorm",
    "LossBase",
    "MSELoss",
    "MaxPool2d",
    "Momentum",
    "Optimizer",
    "PReLU",
    "ReLU",
    "SequentialCell",
    "SoftmaxCrossEntropyWithLogits",
    "TrainOneStepCell",
    "WithLossCell",
    "_VirtualDatasetCell",
]


def __getattr__(name: str) -> Any:
    raise missing_name("nn", name)
