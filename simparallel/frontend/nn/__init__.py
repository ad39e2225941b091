"""Layers, losses, optimizers and training wrappers, with MindSpore's signatures."""

from typing import Any

from simparallel.errors import missing_name
from simparallel.frontend.cell import Cell
from simparallel.frontend.nn.activations import (
    ELU,
    GELU,
    FastGelu,
    HSigmoid,
    HSwish,
    LeakyReLU,
    LogSoftmax,
    PReLU,
    ReLU,
    ReLU6,
    Sigmoid,
    Softmax,
    Tanh,
    get_activation,
)
from simparallel.frontend.nn.adaptive import FTRL, AdaFactor, Adam, AdamWeightDecay, Lamb, LazyAdam
from simparallel.frontend.nn.containers import CellList, SequentialCell
from simparallel.frontend.nn.dropout import Dropout
from simparallel.frontend.nn.embedding import Embedding, EmbeddingLookup, MultiFieldEmbeddingLookup
from simparallel.frontend.nn.layers import (
    AvgPool2d,
    Conv2d,
    Conv2dTranspose,
    Dense,
    Flatten,
    MaxPool2d,
    ResizeBilinear,
)
from simparallel.frontend.nn.loss_scale import (
    DynamicLossScaleUpdateCell,
    FixedLossScaleUpdateCell,
    TrainOneStepWithLossScaleCell,
)
from simparallel.frontend.nn.losses import (
    BCELoss,
    BCEWithLogitsLoss,
    CosineEmbeddingLoss,
    L1Loss,
    LossBase,
    MAELoss,
    MSELoss,
    RMSELoss,
    SmoothL1Loss,
    SoftMarginLoss,
    SoftmaxCrossEntropyWithLogits,
)
from simparallel.frontend.nn.metrics import MAE, MSE, Accuracy, Loss, Metric
from simparallel.frontend.nn.normalization import BatchNorm1d, BatchNorm2d, LayerNorm
from simparallel.frontend.nn.optim import SGD, Momentum, Optimizer
from simparallel.frontend.nn.optim_wrap import (
    LARS,
    AccumulatingOptimizer,
    ClipByNorm,
    ClippedOptimizer,
)
from simparallel.frontend.nn.reducers import DistributedGradReducer
from simparallel.frontend.nn.schedules import (
    CosineDecayLR,
    ExponentialDecayLR,
    InverseDecayLR,
    LearningRateSchedule,
    NaturalExpDecayLR,
    PolynomialDecayLR,
    WarmUpLR,
)
from simparallel.frontend.nn.wrap import (
    ForwardValueAndGrad,
    GradAccumulationCell,
    MicroBatchInterleaved,
    PipelineCell,
    TrainOneStepCell,
    WithEvalCell,
    WithGradCell,
    WithLossCell,
)

__all__ = [
    "ELU",
    "FTRL",
    "GELU",
    "LARS",
    "MAE",
    "MSE",
    "SGD",
    "AccumulatingOptimizer",
    "Accuracy",
    "AdaFactor",
    "Adam",
    "AdamWeightDecay",
    "AvgPool2d",
    "BCELoss",
    "BCEWithLogitsLoss",
    "BatchNorm1d",
    "BatchNorm2d",
    "Cell",
    "CellList",
    "ClipByNorm",
    "ClippedOptimizer",
    "Conv2d",
    "Conv2dTranspose",
    "CosineDecayLR",
    "CosineEmbeddingLoss",
    "Dense",
    "DistributedGradReducer",
    "Dropout",
    "DynamicLossScaleUpdateCell",
    "Embedding",
    "EmbeddingLookup",
    "ExponentialDecayLR",
    "FastGelu",
    "FixedLossScaleUpdateCell",
    "Flatten",
    "ForwardValueAndGrad",
    "GradAccumulationCell",
    "HSigmoid",
    "HSwish",
    "InverseDecayLR",
    "L1Loss",
    "Lamb",
    "LayerNorm",
    "LazyAdam",
    "LeakyReLU",
    "LearningRateSchedule",
    "LogSoftmax",
    "Loss",
    "LossBase",
    "MAELoss",
    "MSELoss",
    "MaxPool2d",
    "Metric",
    "MicroBatchInterleaved",
    "Momentum",
    "MultiFieldEmbeddingLookup",
    "NaturalExpDecayLR",
    "Optimizer",
    "PReLU",
    "PipelineCell",
    "PolynomialDecayLR",
    "RMSELoss",
    "ReLU",
    "ReLU6",
    "ResizeBilinear",
    "SequentialCell",
    "Sigmoid",
    "SmoothL1Loss",
    "SoftMarginLoss",
    "Softmax",
    "SoftmaxCrossEntropyWithLogits",
    "Tanh",
    "TrainOneStepCell",
    "TrainOneStepWithLossScaleCell",
    "WarmUpLR",
    "WithEvalCell",
    "WithGradCell",
    "WithLossCell",
    "get_activation",
]


def __getattr__(name: str) -> Any:
    raise missing_name("nn", name)
