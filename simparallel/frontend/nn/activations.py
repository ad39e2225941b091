"""Activation layers. Each holds its primitive under MindSpore's attribute name."""

from __future__ import annotations

from typing import Any, ClassVar

from simparallel.arguments import at_least
from simparallel.errors import Unsupported
from simparallel.frontend import ops
from simparallel.frontend.cell import Cell
from simparallel.frontend.initializer import initializer
from simparallel.tracing.parameter import Parameter
from simparallel.tracing.tensor import Tensor


class _Activation(Cell):
    # The attribute that holds the primitive, and the primitive's name.
    _holds: ClassVar[tuple[str, str]]

    def __init__(self) -> None:
        self._hold()

    def _hold(self, *attributes: Any) -> None:
        super().__init__()
        setattr(self, self._holds[0], getattr(ops, self._holds[1])(*attributes))

    def construct(self, x: Tensor) -> Any:
        return getattr(self, self._holds[0])(x)


class ReLU(_Activation):
    """max(x, 0). Its primitive is `.relu`."""

    _holds = "relu", "ReLU"
    relu: Any


class ReLU6(_Activation):
    """min(max(x, 0), 6). Its primitive is `.relu6`."""

    _holds = "relu6", "ReLU6"


class Tanh(_Activation):
    """The hyperbolic tangent. Its primitive is `.tanh`."""

    _holds = "tanh", "Tanh"


class Sigmoid(_Activation):
    """1 / (1 + exp(-x)). Its primitive is `.sigmoid`."""

    _holds = "sigmoid", "Sigmoid"


class HSigmoid(_Activation):
    """min(max(x / 6 + 1 / 2, 0), 1). Its primitive is `.hsigmoid`."""

    _holds = "hsigmoid", "HSigmoid"


class HSwish(_Activation):
    """x * HSigmoid(x). Its primitive is `.hswish`."""

    _holds = "hswish", "HSwish"


class FastGelu(_Activation):
    """A sigmoid approximation of GELU. Its primitive is `.fast_gelu`."""

    _holds = "fast_gelu", "FastGeLU"


class GELU(_Activation):
    """x * Phi(x), by the tanh approximation (the primitive `.gelu`) or exactly (through `.erf`)."""

    _holds = "gelu", "GeLU"
    gelu: Any

    def __init__(self, approximate: bool = True) -> None:
        self._hold()
        self.approximate, self.erf = approximate, ops.Erf()

    def construct(self, x: Tensor) -> Any:
        return self.gelu(x) if self.approximate else x * 0.5 * (self.erf(x * 0.5**0.5) + 1.0)


class ELU(_Activation):
    """x where it is positive, and `alpha * (exp(x) - 1)` elsewhere. Its primitive is `.elu`."""

    _holds = "elu", "Elu"

    def __init__(self, alpha: float = 1.0) -> None:
        self._hold(alpha)


class Softmax(_Activation):
    """exp(x), normalised along `axis`. Its primitive is `.softmax`."""

    _holds = "softmax", "Softmax"

    def __init__(self, axis: Any = -1) -> None:
        self._hold(axis)


class LogSoftmax(_Activation):
    """The logarithm of Softmax. Its primitive is `.log_softmax`."""

    _holds = "log_softmax", "LogSoftmax"

    def __init__(self, axis: int = -1) -> None:
        self._hold(axis)


class LeakyReLU(Cell):
    """x if it is positive, else `alpha * x`. Its primitives are `.mul` and `.select_op`."""

    def __init__(self, alpha: float = 0.2) -> None:
        super().__init__()
        self.alpha, self.mul = alpha, ops.Mul()
        self.select_op = ops.Maximum() if alpha <= 1 else ops.Minimum()

    def construct(self, x: Tensor) -> Any:
        return self.select_op(self.mul(self.alpha, x), x)


class PReLU(Cell):
    """ReLU with learnt slopes, which are kept from going negative. Its primitive is `.prelu`."""

    def __init__(self, channel: int = 1, w: Any = 0.25) -> None:
        super().__init__()
        at_least("channel", channel, 1)
        self.w = Parameter(initializer(Tensor(w) if isinstance(w, list) else w, (channel,)), "a")
        self.prelu, self.relu, self.assign = ops.PReLU(), ops.ReLU(), ops.Assign()

    def construct(self, x: Tensor) -> Any:
        slope = self.relu(self.w)
        y = self.prelu(x, slope.astype(x.dtype))
        if self.training:
            self.assign(self.w, slope)
        return y


_KINDS = (
    ELU,
    GELU,
    HSigmoid,
    HSwish,
    LeakyReLU,
    LogSoftmax,
    PReLU,
    ReLU,
    ReLU6,
    Sigmoid,
    Softmax,
    Tanh,
)
_BY_NAME = {kind.__name__.lower(): kind for kind in _KINDS} | {"fast_gelu": FastGelu}


def get_activation(name: str | None, prim_name: str | None = None) -> Cell | None:
    """A new activation layer by its name, such as "relu" or "gelu"; None for None."""
    if name is None:
        return None
    if name not in _BY_NAME:
        raise Unsupported(f"The activation {name!r} is not one of {', '.join(_BY_NAME)}.")
    return _BY_NAME[name]()
