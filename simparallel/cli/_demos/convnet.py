"""A small hybrid-parallel convolutional network that learns to tell noisy patterns apart."""

from __future__ import annotations

import numpy as np

from simparallel.cli._training import Demo
from simparallel.frontend import nn
from simparallel.frontend.initializer import set_seed
from simparallel.models import ConvNet


def build() -> Demo:
    set_seed(0)
    rng = np.random.default_rng(0)
    labels = rng.integers(8, size=32, dtype=np.int32)
    images = rng.standard_normal((8, 3, 16, 16))[labels] + rng.standard_normal((32, 3, 16, 16))
    network = nn.WithLossCell(ConvNet(), nn.SoftmaxCrossEntropyWithLogits(True, "mean"))
    options = {"devices": 8, "optimizer": nn.Momentum(network.trainable_params(), 0.01, 0.9)}
    title = "A convolutional network on 8 ranks, split by batch, height, width and channel"
    return Demo(title, network, (images.astype(np.float32), labels), 30, options)
