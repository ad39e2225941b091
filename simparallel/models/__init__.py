"""Ready networks."""

from simparallel.models.convnet import ConvNet
from simparallel.models.resnet import ResNet50

__all__ = ["ConvNet", "ResNet50"]
