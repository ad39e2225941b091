"""Optimizers that scale each element's step by the history of its gradient."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from simparallel.dtypes import FLOAT16, FLOAT64
from simparallel.errors import Unsupported
from simparallel.frontend.initializer import initializer
from simparallel.frontend.nn.optim import Optimizer, Update
from simparallel.frontend.nn.schedules import number
from simparallel.frontend.primitive import Primitive
from simparallel.graph import Value
from simparallel.operators.accumulate import total
from simparallel.operators.adaptive import AdamDirection, SquareSum
from simparallel.operators.arithmetic import Exp, Sqrt
from simparallel.operators.division import Pow
from simparallel.operators.logic import Greater, LogicalOr, Maximum, Minimum, NotEqual, where
from simparallel.operators.reduce import ReduceMean
from simparallel.operators.shape import Identity, filled
from simparallel.operators.state import Choose
from simparallel.tracing.parameter import Parameter, ParameterTuple
from simparallel.tracing.tensor import Tensor
from simparallel.tracing.values import scalar, tracing, wide, write

# The operators whose gradient MindSpore keeps as rows with their indices.
_SPARSE = ("SparseGatherV2", "EmbeddingLookup")


class _SparseUpdate(Primitive):
    """Scripts choose the device of the sparse update through this. That changes no result."""

    _operator = Identity


def norm_of(x: Value) -> Value:
    """The 2-norm of a whole tensor, wherever its shards lie."""
    norm: Value = Sqrt()(SquareSum(per_tensor=True)(x))
    return norm


def one_unless_positive(ratio: Value, first: Value, second: Value) -> Value:
    """A trust ratio if both its norms are above 0, and otherwise 1."""
    trust: Value = Choose()(ratio, scalar(1, ratio.dtype), Greater()(Minimum()(first, second), 0))
    return trust


def _keep_unread_rows(gradient: Tensor, parameter: Parameter, *states: Parameter) -> None:
    """Undo the latest update in the rows that no index named, if only sparse lookups read it.

    It stays wherever `gradient` is not 0, because that may hold the gradients of earlier steps.
    """
    graph = tracing().graph
    table = graph.state_of(parameter)
    readers = [node for node in graph.differentiated if table in node.inputs]
    if not readers or any(node.kind not in _SPARSE or node.op.address.axis for node in readers):
        return
    reads = [
        node.op.gradient(*node.inputs, *node.outputs, filled(node.outputs[0], 1))[0]
        for node in graph.nodes[:]
        if node in readers
    ]
    counts = total(reads)
    counts.like = table
    read = LogicalOr()(Greater()(counts, 0), NotEqual()(wide(gradient), 0))
    for state in (parameter, *states):
        old, new = graph.versions[state.name][-2:]
        write(state, where(read, new, old))


class _Moments(Optimizer):
    """Optimizers that keep moving means of the gradient and of its square."""

    def _keep_moments(
        self, names: tuple[str, str], beta1: float, beta2: float, eps: float, nesterov: bool = False
    ) -> None:
        self.beta1 = number("beta1", beta1, positive=True, below=1)
        self.beta2 = number("beta2", beta2, positive=True, below=1)
        self.eps, self.use_nesterov = number("eps", eps, positive=True), bool(nesterov)
        self.moments1 = self.parameters.clone(names[0], "zeros")
        self.moments2 = self.parameters.clone(names[1], "zeros")

    def _biases(self) -> tuple[Value, Value]:
        """`1 - beta ** t` for both betas."""
        t = self._update_number()
        return 1 - Exp()(t * math.log(self.beta1)), 1 - Exp()(t * math.log(self.beta2))

    def _directions(
        self, updates: Iterable[Update], first: Value | float, second: Value | float
    ) -> Iterator[tuple[Update, Value]]:
        op = AdamDirection(self.beta1, self.beta2, self.eps, self.use_nesterov)
        as_scalar = functools.cache(scalar)
        for update, m, v in zip(updates, self.moments1, self.moments2, strict=True):
            numbers = [
                as_scalar(x, update.weight.dtype) for x in (first, second, update.decay or 0)
            ]
            direction, *moments = op(update.weight, wide(m), wide(v), update.gradient, *numbers)
            write(m, moments[0])
            write(v, moments[1])
            yield update, direction


class Adam(_Moments):
    """`w -= learning_rate * sqrt(1 - beta2**t) / (1 - beta1**t) * m / (sqrt(v) + eps)`.

    The weight decay is added to the gradient. `use_locking` changes no result.
    """

    _lazy = False

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: Any = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        use_locking: bool = False,
        use_nesterov: bool = False,
        weight_decay: Any = 0.0,
        loss_scale: float = 1.0,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay, loss_scale)
        self._keep_moments(("moment1", "moment2"), beta1, beta2, eps, use_nesterov)
        self.sparse_opt = _SparseUpdate()

    def construct(self, gradients: Sequence[Tensor]) -> bool:
        bias1, bias2 = self._biases()
        updates = self._updates(gradients, l2=True)
        directions = self._directions(updates, Sqrt()(bias2) / bias1, 1)
        for index, (update, direction) in enumerate(directions):
            update.descend(direction)
            if self._lazy:
                moments = self.moments1[index], self.moments2[index]
                _keep_unread_rows(gradients[index], update.parameter, *moments)
        return True


class LazyAdam(Adam):
    """Adam, but a table that only sparse lookups read changes only in the rows that they name."""

    _lazy = True


class AdamWeightDecay(_Moments):
    """`w -= learning_rate * (m / (sqrt(v) + eps) + weight_decay * w)`, with no bias correction."""

    _centralises = False
    _support_parallel_optimizer = True

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: Any = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-6,
        weight_decay: Any = 0.0,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay)
        self._keep_moments(("adam_m", "adam_v"), beta1, beta2, eps)

    def construct(self, gradients: Sequence[Tensor]) -> bool:
        for update, direction in self._directions(self._updates(gradients), 1, 1):
            update.descend(direction)
        return True


class Lamb(_Moments):
    """`w -= learning_rate * |w| / |u| * u`, where `u = m / (sqrt(v) + eps) + weight_decay * w`.

    There m and v are corrected for their bias, and the ratio is 1 if either norm is 0.
    """

    _support_parallel_optimizer = True

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: Any,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-6,
        weight_decay: Any = 0.0,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay)
        self._keep_moments(("lamb_m", "lamb_v"), beta1, beta2, eps)

    def construct(self, gradients: Sequence[Tensor]) -> bool:
        bias1, bias2 = self._biases()
        for update, direction in self._directions(self._updates(gradients), 1 / bias1, 1 / bias2):
            size, length = norm_of(update.weight), norm_of(direction)
            update.descend(one_unless_positive(size / length, size, length) * direction)
        return True


class FTRL(Optimizer):
    """Follow the regularised leader, with L1 and L2 penalties. Its learning rate is one number.

    A table that only sparse lookups read changes only in the rows that they name.
    """

    _decays_all = True

    def __init__(
        self,
        params: Iterable[Any],
        initial_accum: float = 0.1,
        learning_rate: float = 0.001,
        lr_power: float = -0.5,
        l1: float = 0.0,
        l2: float = 0.0,
        use_locking: bool = False,
        loss_scale: float = 1.0,
        weight_decay: Any = 0.0,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay, loss_scale)
        if self.dynamic_lr or self.is_group_lr:
            raise ValueError("FTRL takes one fixed learning rate for all its parameters.")
        number("learning_rate", learning_rate, positive=True)
        self.lr_power = -number("The negated lr_power", -lr_power)
        self.l1, self.l2 = number("l1", l1), number("l2", l2)
        self.moments = self.parameters.clone("moments", number("initial_accum", initial_accum))
        self.linear = self.parameters.clone("linear", "zeros")
        self.sparse_opt = _SparseUpdate()

    def construct(self, gradients: Sequence[Tensor]) -> bool:
        updates = self._updates(gradients, l2=True)
        for update, given, squares, linear in zip(
            updates, gradients, self.moments, self.linear, strict=True
        ):
            _, weight, gradient, rate, _ = update
            old = wide(squares)
            new = old + gradient * gradient
            before, after = (Pow()(x, -self.lr_power) / rate for x in (old, new))
            z = wide(linear) + gradient - (after - before) * weight
            within = Maximum()(Minimum()(z, self.l1), -self.l1)
            write(squares, new)
            write(linear, z)
            # Where nothing has accumulated the quotient would be 0 / 0.
            write(update.parameter, (within - z) / Maximum()(after + 2 * self.l2, 1e-37))
            _keep_unread_rows(given, update.parameter, squares, linear)
        return True


class AdaFactor(Optimizer):
    """Adam with one mean square per row and per column of a matrix, and a clipped update.

    With `relative_step` the rate is `min(0.01, 1 / sqrt(t))`, or with `warmup_init` it is
    `min(t / 1e6, 1 / sqrt(t))`. `compression` keeps a vector's mean squares in float16.
    """

    _decays_all = _support_parallel_optimizer = True
    _centralises = False

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: Any = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = 0.8,
        beta1: float | None = 0.9,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        compression: bool = False,
        loss_scale: float = 1.0,
    ) -> None:
        if (learning_rate is None) != relative_step or (warmup_init and not relative_step):
            raise ValueError(
                "AdaFactor takes either a learning_rate or relative_step, which warmup_init needs."
            )
        super().__init__(0.0 if relative_step else learning_rate, params, weight_decay, loss_scale)
        if relative_step and self.is_group_lr:
            raise ValueError("With relative_step a parameter group takes no 'lr'.")
        # As in MindSpore, the groups' own decays do not count.
        self._groups = [group._replace(decay=self.weight_decay) for group in self._groups]
        if len(eps) != 2:
            raise ValueError(f"eps must be two numbers, not {eps!r}.")
        self.eps = number("eps[0]", eps[0]), number("eps[1]", eps[1])
        self.clip_threshold = number("clip_threshold", clip_threshold, positive=True)
        self.decay_rate = number("decay_rate", decay_rate, positive=True, below=1)
        self.beta1 = number("beta1", beta1 or 0.0, below=1)
        self.scale_parameter = scale_parameter and not self.dynamic_lr
        self.relative_step, self.warmup_init = relative_step, warmup_init
        self.exp_avg = self.parameters.clone("exp_avg", "zeros") if beta1 else ParameterTuple(())
        self._squares = [_mean_squares(parameter, compression) for parameter in self.parameters]
        self.exp_avg_sq = ParameterTuple([x for states in self._squares for x in states])

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "learning_rate" and vars(self).get("relative_step"):
            raise Unsupported("With relative_step, AdaFactor has no learning_rate to change.")
        super().__setattr__(name, value)

    def construct(self, gradients: Sequence[Tensor]) -> bool:
        if self.beta1 and not self.exp_avg:
            raise Unsupported("This AdaFactor was made without beta1. Make a new optimizer.")
        t, as_scalar = self._update_number(), functools.cache(scalar)
        fresh = Pow()(t, -self.decay_rate)
        relative = Minimum()(t * 1e-6 if self.warmup_init else scalar(0.01, FLOAT64), 1 / Sqrt()(t))
        for index, (parameter, weight, gradient, rate, decay) in enumerate(
            self._updates(gradients)
        ):
            if self.relative_step:
                rate = as_scalar(relative, weight.dtype)
            if self.scale_parameter:
                rate = rate * Maximum()(_root_mean_square(weight), self.eps[1])
            change = gradient / self._deviation(index, gradient, as_scalar(fresh, weight.dtype))
            change *= rate / Maximum()(_root_mean_square(change) / self.clip_threshold, 1)
            if self.beta1:
                change = wide(self.exp_avg[index]) * self.beta1 + change * (1 - self.beta1)
                write(self.exp_avg[index], change)
            write(parameter, (weight * (1 - decay * rate) if decay else weight) - change)
        return True

    def _deviation(self, index: int, gradient: Value, fresh: Value) -> Value:
        """Move the mean squares on, and return the root of their estimate for each element."""
        square, states = gradient * gradient + self.eps[0], self._squares[index]
        seen = [ReduceMean(True, axis)(square) for axis in (-1, -2)] if states[1:] else [square]
        for state, new in zip(states, seen):
            write(state, wide(state) * (1 - fresh) + new * fresh)
        first, *columns = map(wide, states)
        if columns:
            return Sqrt()(first / ReduceMean(True, -2)(first)) * Sqrt()(columns[0])
        return Sqrt()(first)


def _root_mean_square(x: Value) -> Value:
    return norm_of(x) / math.sqrt(math.prod(x.shape))


def _mean_squares(parameter: Parameter, compression: bool) -> list[Parameter]:
    shape, dtype = parameter.shape, parameter.dtype
    if parameter.ndim < 2:
        forms = {"exp_avg_sq": shape}
        dtype = FLOAT16 if compression else dtype
    else:
        forms = {"exp_avg_sq_row": (*shape[:-1], 1), "exp_avg_sq_col": (*shape[:-2], 1, shape[-1])}
    states = []
    for prefix, form in forms.items():
        states.append(Parameter(initializer(0, form, dtype), f"{prefix}.{parameter.name}", False))
        states[-1].follows = parameter
    return states
