"""A small convolutional classifier, sharded in every direction at once."""

from __future__ import annotations

from typing import Any

from simparallel.frontend import nn
from simparallel.frontend.initializer import HeNormal
from simparallel.tracing.tensor import Tensor


class ConvNet(nn.Cell):
    """Classifies (batch, 3, 16, 16) images on 8 ranks.

    The first convolution splits batch, height and width, so it exchanges halos. The second splits
    batch and both kinds of channel. The dense layer splits its contraction.
    """

    def __init__(self, classes: int = 8) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 8, 3, weight_init=HeNormal())
        self.norm = nn.BatchNorm2d(8)
        self.relu1, self.pool = nn.ReLU(), nn.MaxPool2d(2, 2)
        self.conv2 = nn.Conv2d(8, 16, 3, stride=2, weight_init=HeNormal())
        self.relu2, self.flatten = nn.ReLU(), nn.Flatten()
        self.dense = nn.Dense(16 * 4 * 4, classes)

        tiles = (2, 1, 2, 2)
        self.conv1.conv2d.shard((tiles, (1, 1, 1, 1)))
        self.norm.bn_train.shard((tiles, (1,), (1,), (1,), (1,)))
        self.relu1.relu.shard((tiles,))
        self.pool.max_pool.shard((tiles,))
        self.conv2.conv2d.shard(((2, 2, 1, 1), (2, 2, 1, 1)))
        self.relu2.relu.shard(((2, 4, 1, 1),))
        self.dense.matmul.shard(((2, 4), (1, 4)))

    def construct(self, x: Tensor) -> Any:
        x = self.pool(self.relu1(self.norm(self.conv1(x))))
        return self.dense(self.flatten(self.relu2(self.conv2(x))))
