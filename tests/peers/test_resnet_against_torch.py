"""ResNet-50's loss and gradients are PyTorch's, at full depth and a reduced width."""

import numpy as np
import pytest

from bench.resnet_check import ALLOWED, distance_from_pytorch
from simparallel.models import ResNet50


@pytest.mark.parametrize("ways", [(8, 1), (2, 4)])
def test_the_loss_and_every_gradient_match(ways):
    rng, model = np.random.default_rng(0), ResNet50(10, ways=ways, width=4)
    images, labels = rng.normal(size=(8, 3, 64, 64)), rng.integers(10, size=8)
    assert distance_from_pytorch(model, images, labels) < ALLOWED
