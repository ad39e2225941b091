"""Small networks and data that several test modules share."""

import numpy as np

from simparallel import Parameter, nn, ops


def normal(*shape, seed=0, dtype=np.float64):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


class Mlp(nn.Cell):
    """relu(x @ w1) @ w2, from 16 features through 32 to 8."""

    def __init__(self, first=None, middle=None, second=None, dtype=np.float64):
        super().__init__()
        self.w1 = Parameter(normal(16, 32, dtype=dtype) / 4)
        self.w2 = Parameter(normal(32, 8, dtype=dtype) / 4)
        self.fc1 = ops.MatMul().shard(first)
        self.relu = ops.ReLU().shard(middle)
        self.fc2 = ops.MatMul().shard(second)

    def construct(self, x):
        return self.fc2(self.relu(self.fc1(x, self.w1)), self.w2)


def megatron(data=2, tensor=4, dtype=np.float64):
    """The Mlp with its first weight split by columns and its second by rows."""
    return Mlp(((data, 1), (1, tensor)), ((data, tensor),), ((data, tensor), (tensor, 1)), dtype)


class Convolution(nn.Cell):
    def __init__(self, strategy, kernel=3, channels=8, **attributes):
        super().__init__()
        group = attributes.get("group", 1)
        self.weight = Parameter(normal(8, channels // group, kernel, kernel))
        self.conv = ops.Conv2D(8, kernel, **{"pad_mode": "same", **attributes}).shard(strategy)

    def construct(self, x):
        return self.conv(x, self.weight)
