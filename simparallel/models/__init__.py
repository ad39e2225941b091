"""Ready networks."""

from simparallel.models.convnet import ConvNet

__all__ = ["ConvNet"]
