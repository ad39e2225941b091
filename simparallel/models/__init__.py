"""Ready networks."""

from simparallel.models.convnet import ConvNet
from simparallel.models.gpt import GPT
from simparallel.models.llama import Llama
from simparallel.models.resnet import ResNet50

__all__ = ["GPT", "ConvNet", "Llama", "ResNet50"]
