"""Normalisation layers."""

from __future__ import annotations

from typing import Any, ClassVar

from simparallel.arguments import require_positive
from simparallel.frontend import ops
from simparallel.frontend.cell import Cell
from simparallel.frontend.initializer import initializer
from simparallel.tracing.parameter import Parameter
from simparallel.tracing.tensor import Tensor


class _BatchNorm(Cell):
    _ndim: ClassVar[int]
    _training_primitive: ClassVar[Any] = ops.BatchNorm

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.9,
        affine: bool = True,
        gamma_init: Any = "ones",
        beta_init: Any = "zeros",
        moving_mean_init: Any = "zeros",
        moving_var_init: Any = "ones",
        use_batch_statistics: bool | None = None,
        data_format: str = "NCHW",
    ) -> None:
        super().__init__()
        require_positive(num_features=num_features)
        shape = (num_features,)
        self.use_batch_statistics = use_batch_statistics
        self.moving_mean = Parameter(initializer(moving_mean_init, shape), requires_grad=False)
        self.moving_variance = Parameter(initializer(moving_var_init, shape), requires_grad=False)
        self.gamma = Parameter(initializer(gamma_init, shape), requires_grad=affine)
        self.beta = Parameter(initializer(beta_init, shape), requires_grad=affine)
        self.bn_train = self._training_primitive(True, eps, 1 - momentum, data_format)
        self.bn_infer = ops.BatchNorm(False, eps, data_format=data_format)

    def construct(self, x: Tensor) -> Any:
        if x.ndim != self._ndim:
            raise ValueError(
                f"{type(self).__name__} needs {self._ndim} dimensions, not the shape {x.shape}."
            )
        batch = self.training if self.use_batch_statistics is None else self.use_batch_statistics
        norm = self.bn_train if batch else self.bn_infer
        return norm(x, self.gamma, self.beta, self.moving_mean, self.moving_variance)[0]


class BatchNorm1d(_BatchNorm):
    """Synchronised batch normalisation of (N, C), by the primitives `.bn_train` and `.bn_infer`."""

    _ndim = 2


class BatchNorm2d(_BatchNorm):
    """Synchronised batch normalisation of NCHW. Its primitives are `.bn_train` and `.bn_infer`."""

    _ndim = 4


class LayerNorm(Cell):
    """Layer normalisation. Its primitive is `.layer_norm`."""

    def __init__(
        self,
        normalized_shape: Any,
        begin_norm_axis: int = -1,
        begin_params_axis: int = -1,
        gamma_init: Any = "ones",
        beta_init: Any = "zeros",
        epsilon: float = 1e-7,
    ) -> None:
        super().__init__()
        self.gamma = Parameter(initializer(gamma_init, normalized_shape))
        self.beta = Parameter(initializer(beta_init, normalized_shape))
        self.layer_norm = ops.LayerNorm(begin_norm_axis, begin_params_axis, epsilon)

    def construct(self, x: Tensor) -> Any:
        return self.layer_norm(x, self.gamma, self.beta)[0]
