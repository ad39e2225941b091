"""`mindspore.mint.nn`: layers and losses with PyTorch's signatures."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from simparallel.dtypes import FLOAT32
from simparallel.frontend import nn
from simparallel.frontend.mindspore2 import functional, layers
from simparallel.frontend.mindspore2.initializers import initializer
from simparallel.frontend.mindspore2.layers import CrossEntropyLoss, Identity, SiLU
from simparallel.tracing.parameter import Parameter
from simparallel.tracing.recipes import Normal
from simparallel.tracing.tensor import Tensor


class Linear(layers.Dense):
    """x @ weight.T + bias."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        weight_init: Any = None,
        bias_init: Any = None,
        dtype: Any = None,
    ) -> None:
        kind = FLOAT32 if dtype is None else dtype
        super().__init__(in_features, out_features, weight_init, bias_init, bias, dtype=kind)


class Embedding(nn.Cell):
    """The rows of `.weight` that the indices name."""

    def __init__(self, num_embeddings: int, embedding_dim: int, *, dtype: Any = None) -> None:
        super().__init__()
        kind = FLOAT32 if dtype is None else dtype
        self.weight = Parameter(initializer(Normal(1.0), (num_embeddings, embedding_dim), kind))

    def construct(self, input: Tensor) -> Any:
        return functional.embedding(input, self.weight)


class LayerNorm(nn.Cell):
    """Layer normalisation over the last dimensions."""

    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.normalized_shape, self.eps = normalized_shape, eps
        ones, zeros = (
            Parameter(initializer(level, normalized_shape, FLOAT32 if dtype is None else dtype))
            for level in (1, 0)
        )
        self.weight = ones if elementwise_affine else None
        self.bias = zeros if elementwise_affine and bias else None

    def construct(self, input: Tensor) -> Any:
        return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class Dropout(layers.Dropout):
    """In training, drops each element with `p`."""

    def __init__(self, p: float = 0.5) -> None:
        super().__init__(p=p)


class _OfFunction(nn.Cell):
    """A function of `functional`, whose arguments after the tensors go to the constructor."""

    _function: ClassVar[Callable[..., Any]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self._given = args, kwargs

    def construct(self, *tensors: Tensor) -> Any:
        return type(self)._function(*tensors, *self._given[0], **self._given[1])


_OF_FUNCTIONS = """
    BCELoss:binary_cross_entropy BCEWithLogitsLoss:binary_cross_entropy_with_logits ELU:elu
    GELU:gelu L1Loss:l1_loss LogSigmoid:logsigmoid LogSoftmax:log_softmax MSELoss:mse_loss
    Mish:mish NLLLoss:nll_loss ReLU:relu ReLU6:relu6 Sigmoid:sigmoid SmoothL1Loss:smooth_l1_loss
    Softmax:softmax Tanh:tanh
"""
_KINDS = {
    name: type(name, (_OfFunction,), {"_function": getattr(functional, function)})
    for name, function in (pair.split(":") for pair in _OF_FUNCTIONS.split())
}
__all__ = ["CrossEntropyLoss", "Dropout", "Embedding", "Identity", "LayerNorm", "Linear", "SiLU"]
__all__ += list(_KINDS)


def __getattr__(name: str) -> Any:
    if name not in _KINDS:
        raise AttributeError(name)
    return _KINDS[name]
