"""ResNet-50, with strategies that split its batch, its channels or both."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from simparallel.arguments import require_positive
from simparallel.frontend import nn, ops
from simparallel.frontend.initializer import HeNormal
from simparallel.tracing.tensor import Tensor

_EXPANSION = 4


class _Split(NamedTuple):
    """How many ways the batch and the channels are split."""

    batch: int
    channels: int

    def images(self, whole_channels: bool = False) -> tuple[int, ...]:
        return self.batch, 1 if whole_channels else self.channels, 1, 1


class _Unit(nn.Cell):
    """A convolution, its batch normalisation and, if `active`, a ReLU."""

    def __init__(
        self, inputs: int, outputs: int, size: int, stride: int = 1, active: bool = True, **pad: Any
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, size, stride, weight_init=HeNormal(), **pad)
        self.norm = nn.BatchNorm2d(outputs, eps=1e-5)
        self.relu, self.active = ops.ReLU(), active

    def distribute(self, split: _Split, contraction: bool = False) -> None:
        """Split the output channels, or else the input channels, which leaves a sum to reduce."""
        weight = (1, split.channels) if contraction else (split.channels, 1)
        self.conv.conv2d.shard((split.images(not contraction), (*weight, 1, 1)))
        result = split.images(contraction)
        for norm in (self.norm.bn_train, self.norm.bn_infer):
            norm.shard((result, *[result[1:2]] * 4))
        self.relu.shard((result,))

    def construct(self, x: Tensor) -> Any:
        y = self.norm(self.conv(x))
        return self.relu(y) if self.active else y


class _Bottleneck(nn.Cell):
    def __init__(self, inputs: int, width: int, stride: int, projects: bool) -> None:
        super().__init__()
        self.reduce = _Unit(inputs, width, 1, stride)
        self.spatial = _Unit(width, width, 3)
        self.expand = _Unit(width, width * _EXPANSION, 1, active=False)
        self.skip = _Unit(inputs, width * _EXPANSION, 1, stride, False) if projects else None
        self.add, self.relu = ops.Add(), ops.ReLU()

    def distribute(self, split: _Split) -> None:
        """The wide tensors stay split, so that mostly the narrow ones cross ranks."""
        self.reduce.distribute(split, contraction=True)
        for unit in filter(None, (self.spatial, self.expand, self.skip)):
            unit.distribute(split)
        self.add.shard((split.images(), split.images()))
        self.relu.shard((split.images(),))

    def construct(self, x: Tensor) -> Any:
        shortcut = x if self.skip is None else self.skip(x)
        return self.relu(self.add(self.expand(self.spatial(self.reduce(x))), shortcut))


class ResNet50(nn.Cell):
    """Classifies (batch, 3, height, width) images, of any size, and returns the logits.

    `ways=(batch, channels)` gives every operator a strategy: (8, 1) is data-parallel, (1, 8)
    splits channels and (2, 4) is hybrid. Without it the strategies are the default ones, or
    those that a search finds. A smaller `width` or fewer `blocks` per stage make a reduced
    network of the same form.
    """

    def __init__(
        self,
        classes: int = 1001,
        *,
        ways: tuple[int, int] | None = None,
        width: int = 64,
        blocks: Sequence[int] = (3, 4, 6, 3),
    ) -> None:
        super().__init__()
        require_positive(classes=classes, width=width, stages=len(blocks))
        self.stem = _Unit(3, width, 7, 2, pad_mode="pad", padding=(2, 3, 2, 3))
        self.pool = ops.MaxPool(3, 2, "same")
        bottlenecks, channels = [], width
        for stage, count in enumerate(blocks):
            require_positive(blocks=count)
            for index in range(count):
                stride = 2 if stage and not index else 1
                bottlenecks.append(_Bottleneck(channels, width << stage, stride, index == 0))
                channels = (width << stage) * _EXPANSION
        self.blocks = nn.SequentialCell(bottlenecks)
        self.mean, self.head = ops.ReduceMean(), nn.Dense(channels, classes)
        if ways is not None:
            self._distribute(ways, bottlenecks)

    def _distribute(self, ways: Any, bottlenecks: list[_Bottleneck]) -> None:
        if not isinstance(ways, tuple | list) or len(ways) != 2:
            raise TypeError(f"ways must be a pair (batch, channels), not {ways!r}.")
        for count in ways:
            require_positive(ways=count)
        split = _Split(*map(int, ways))
        self.stem.distribute(split)
        for block in bottlenecks:
            block.distribute(split)
        self.pool.shard((split.images(),))
        self.mean.shard((split.images(),))
        self.head.matmul.shard((tuple(split), (1, split.channels)))
        self.head.bias_add.shard(((split.batch, 1), (1,)))

    def construct(self, x: Tensor) -> Any:
        return self.head(self.mean(self.blocks(self.pool(self.stem(x))), (2, 3)))
