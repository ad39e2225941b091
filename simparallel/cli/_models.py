"""The built-in models that `explain` plans. They are full-sized, and hold no data."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from simparallel.frontend import nn
from simparallel.frontend.dtype import float32, int32
from simparallel.frontend.initializer import initializer
from simparallel.models import ConvNet
from simparallel.models.dense import DenseStack
from simparallel.models.gpt import GPT
from simparallel.models.resnet import ResNet50

# For a model whose given strategies repeat some calculation, which a search would refuse.
_REPEATING: dict[str, Any] = {"fully_use_devices": False}


class Sized(NamedTuple):
    """A network, its usual batch, one example's shapes and dtypes, and the options it needs."""

    network: Any
    batch: int
    examples: list[tuple[tuple[int, ...], Any]]
    options: dict[str, Any]

    def inputs(self, batch: int | None) -> list[Any]:
        size = self.batch if batch is None else batch
        return [initializer("zeros", (size, *shape), dtype) for shape, dtype in self.examples]


def _classifier(network: Any, batch: int, size: int) -> Sized:
    with_loss = nn.WithLossCell(network, nn.SoftmaxCrossEntropyWithLogits(True, "mean"))
    return Sized(with_loss, batch, [((3, size, size), float32), ((), int32)], {})


def _convnet(devices: int, searching: bool) -> Sized:
    return _classifier(ConvNet(), 4 * devices, 16)._replace(options=_REPEATING)


def _resnet50(devices: int, searching: bool) -> Sized:
    return _classifier(ResNet50(), 32 * devices, 224)


def _mlp(devices: int, searching: bool) -> Sized:
    tensor = math.gcd(devices, 8)
    network = DenseStack(2, 4096, 16384, ways=None if searching else (devices // tensor, tensor))
    return Sized(network, 128 * devices, [((4096,), float32)], {})


def _gpt(devices: int, searching: bool) -> Sized:
    tensor = math.gcd(devices, 4)
    network = GPT(
        50304, 1024, layers=12, width=768, heads=12, data=devices // tensor, tensor=tensor
    )
    return Sized(network, devices, [((1024,), int32)] * 2, network.options | _REPEATING)


# Each takes the number of ranks, and whether a search will choose what strategies it can.
MODELS: dict[str, Callable[[int, bool], Sized]] = {
    "convnet": _convnet,
    "gpt": _gpt,
    "mlp": _mlp,
    "resnet50": _resnet50,
}
