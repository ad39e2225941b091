"""The names of `mindspore.common` that come from `tracing`, without that package's helpers."""

from simparallel.tracing.parameter import Parameter, ParameterTuple
from simparallel.tracing.tensor import Tensor

__all__ = ["Parameter", "ParameterTuple", "Tensor"]
