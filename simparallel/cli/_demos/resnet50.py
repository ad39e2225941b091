"""The whole of ResNet-50, on images small enough to train and check in a minute or so."""

from __future__ import annotations

import numpy as np

from simparallel.cli._training import Demo
from simparallel.frontend import nn
from simparallel.frontend.initializer import set_seed
from simparallel.models.resnet import ResNet50

_BATCH, _SIZE = 8, 64


def build() -> Demo:
    set_seed(0)
    rng = np.random.default_rng(0)
    images = rng.standard_normal((_BATCH, 3, _SIZE, _SIZE), np.float32)
    labels = rng.integers(1001, size=_BATCH, dtype=np.int32)
    loss = nn.SoftmaxCrossEntropyWithLogits(True, "mean")
    network = nn.WithLossCell(ResNet50(ways=(2, 4)), loss)
    options = {"devices": 8, "optimizer": nn.Momentum(network.trainable_params(), 0.001, 0.9)}
    title = f"ResNet-50 on {_SIZE}x{_SIZE} images and 8 ranks: batch split 2 ways, channels 4"
    return Demo(title, network, (images, labels), 12, options)
