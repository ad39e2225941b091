"""The base of optimizers, and gradient descent. State lies on the ranks as its parameter does."""

from __future__ import annotations

import functools
import inspect
import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from simparallel.dtypes import BOOL, FLOAT64, INT32
from simparallel.errors import StrategyError, Unsupported
from simparallel.frontend import context, launch, ops
from simparallel.frontend.cell import Cell
from simparallel.frontend.nn import lone_update
from simparallel.frontend.nn.schedules import Listed, number
from simparallel.graph import Value
from simparallel.operators.reduce import ReduceMean
from simparallel.operators.shape import Cast
from simparallel.operators.state import ApplyMomentum, Choose
from simparallel.tracing import release
from simparallel.tracing.parameter import Parameter, ParameterTuple
from simparallel.tracing.tensor import Tensor
from simparallel.tracing.tracer import Tracer, active
from simparallel.tracing.values import scalar, tensor_of, tracing, updating, value_of, wide, write

_GROUP_KEYS = ("params", "lr", "weight_decay", "grad_centralization")
_NO_STEPS = Tensor([0], INT32)


class Group(NamedTuple):
    """One parameter's hyperparameters. A cell gives its number from the step."""

    rate: Parameter | Cell
    decay: float | Cell
    centralised: bool = False


class Update(NamedTuple):
    """One parameter's operands, in at least float32. `decay` is None if it has none."""

    parameter: Parameter
    weight: Value
    gradient: Value
    rate: Value
    decay: Value | None

    def descend(self, direction: Value) -> None:
        write(self.parameter, self.weight - self.rate * direction)


class Optimizer(Cell):
    """The base of optimizers. Call one with the gradients, in the order of `parameters`.

    `parameters` is a list of Parameters, or of groups: dicts with "params" and any of "lr",
    "weight_decay" and "grad_centralization". A learning rate is a number, a list with one number
    per update, or a schedule; a weight decay is a number or a cell of the step.
    """

    _unlisted = Cell._unlisted | {"_groups", "_squares"}
    # Whether, without groups, names with "beta" or "gamma" are decayed too.
    _decays_all: ClassVar[bool] = False
    # Whether it heeds a group's "grad_centralization". In MindSpore not all do.
    _centralises: ClassVar[bool] = True
    # Whether MindSpore shards it in data_parallel mode.
    _support_parallel_optimizer: ClassVar[bool] = False
    # With `assignadd`, how a subclass counts its updates in MindSpore 2.
    global_step_increase_tensor = Tensor([1], INT32)

    def __init__(
        self,
        learning_rate: Any,
        parameters: Iterable[Any],
        weight_decay: Any = 0.0,
        loss_scale: float = 1.0,
    ) -> None:
        super().__init__(auto_prefix=False)
        listed = _listed(parameters, type(self).__name__)
        self.loss_scale = number("loss_scale", loss_scale, positive=True)
        self.learning_rate = _rate(learning_rate, "learning_rate")
        self.weight_decay = _decay(weight_decay)
        self.is_group = bool(listed) and all(isinstance(item, dict) for item in listed)
        self.is_group_lr = self.is_group and any("lr" in item for item in listed)
        pairs = self._grouped(listed) if self.is_group else [(p, self._default(p)) for p in listed]
        if not pairs:
            raise ValueError(f"{type(self).__name__} was given no parameters to optimize.")
        self.parameters = ParameterTuple([parameter for parameter, _ in pairs])
        self._groups = [group for _, group in pairs]
        if len(set(map(id, self.parameters))) < len(pairs):
            ids = list(map(id, self.parameters))
            twice = next(p for p in self.parameters if ids.count(id(p)) > 1)
            raise ValueError(f"{type(self).__name__} was given {twice.name!r} more than once.")
        self.dynamic_lr = any(isinstance(group.rate, Cell) for group in self._groups)
        self.global_step = Parameter(_NO_STEPS, "global_step", False)
        self._require_shardable()

    def __setattr__(self, name: str, value: Any) -> None:
        """The groups hold the rates and decays, so to rebind their attributes would do nothing."""
        if name in self.__dict__:
            value = self._replacement(name, self.__dict__[name], value)
        elif type(value) in (bool, float) or name in self._unlisted:  # nothing for a cell to find
            self.__dict__[name] = value
            return
        super().__setattr__(name, value)

    def _replacement(self, name: str, held: Any, value: Any) -> Any:
        groups = vars(self).get("_groups")
        if name == "learning_rate" and groups and all(x.rate is not held for x in groups):
            raise Unsupported(
                "Every parameter group has its own lr, so a new learning_rate would do nothing. "
                "Set learning_rate_group_0 and so on."
            )
        if isinstance(held, Parameter) and isinstance(value, numbers.Real):
            value = Tensor(number(name, value), held.dtype)
        elif name in ("learning_rate", "weight_decay") and "_groups" in vars(self):
            writes = isinstance(held, Parameter) and type(value) is Tensor
            if not (writes or value is held or (isinstance(value, numbers.Real) and value == held)):
                raise Unsupported(
                    f"Replacing an optimizer's {name} is not supported. A fixed learning rate "
                    "takes a new number; for anything else, make a new optimizer."
                )
        return value

    def _default(self, parameter: Any) -> Group:
        name = getattr(parameter, "name", "")
        exempt = not self._decays_all and ("beta" in name or "gamma" in name)
        return Group(self.learning_rate, 0.0 if exempt else self.weight_decay)

    def _grouped(self, groups: list[dict[str, Any]]) -> list[tuple[Any, Group]]:
        pairs, order = [], None
        for index, given in enumerate(groups):
            if list(given) == ["order_params"]:
                order = {id(p): place for place, p in enumerate(given["order_params"])}
                continue
            if "params" not in given or given.keys() - _GROUP_KEYS:
                raise KeyError(
                    f"A parameter group has 'params' and any of {_GROUP_KEYS[1:]}, or else only "
                    f"'order_params'. Group {index} has {list(given)}."
                )
            rate, name = self.learning_rate, f"learning_rate_group_{index}"
            if "lr" in given:
                setattr(self, name, rate := _rate(given["lr"], name))
            decay = _decay(given.get("weight_decay", self.weight_decay))
            if isinstance(decay, Cell):  # so that its own parameters are saved
                setattr(self, f"weight_decay_group_{index}", decay)
            centralised = given.get("grad_centralization", False)
            if centralised not in (True, False):
                raise TypeError(f"grad_centralization must be True or False, not {centralised!r}.")
            group = Group(rate, decay, centralised and self._centralises)
            pairs += [
                (parameter, group) for parameter in _listed(given["params"], f"Group {index}")
            ]
        if order is None:
            return pairs
        if order.keys() != {id(parameter) for parameter, _ in pairs}:
            raise ValueError("order_params must list exactly the parameters of the groups.")
        return sorted(pairs, key=lambda pair: order[id(pair[0])])

    def _require_shardable(self) -> None:
        """MindSpore's limits on a context with enable_parallel_optimizer."""
        option, reason = context.get_auto_parallel_context, ""
        if not option("enable_parallel_optimizer"):
            return
        if option("parallel_mode") == "stand_alone":
            reason = "in stand_alone mode"
        elif option("parallel_mode") != "data_parallel":
            return
        elif context.get_context("device_target") != "Ascend":
            reason = "in data_parallel mode on any device but Ascend"
        elif not self._support_parallel_optimizer:
            reason = "in data_parallel mode, where it shards AdamWeightDecay, Lamb and AdaFactor"
        elif (devices := option("device_num")) > len(self.parameters):
            reason = f"over {devices} data_parallel ranks with {len(self.parameters)} parameters"
        if reason:
            name, rule = type(self).__name__, "parallel-optimizer"
            message = f"MindSpore cannot shard {name} {reason} (rule {rule})."
            raise StrategyError(message, rule=rule, operator=name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if active() or not launch.per_rank():
            return super().__call__(*args, **kwargs)
        named = inspect.signature(self.construct).bind(*args, **kwargs).args if kwargs else args
        return lone_update.update(self, self._get_caller(), *named)

    def _trace(self, tracer: Tracer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args and len(args[0]) != len(self.parameters):
            raise ValueError(f"{len(self.parameters)} gradients are needed, not {len(args[0])}.")
        for parameter, gradient in zip(self.parameters, args[0] if args else ()):
            if gradient.shape != parameter.shape:
                raise ValueError(
                    f"{parameter.name!r} has shape {parameter.shape}, but its gradient has "
                    f"{gradient.shape}. Gradients go in the order of the optimizer's parameters."
                )
        with updating():
            return super()._trace(tracer, args, kwargs)

    def get_lr_parameter(self, param: Parameter | list[Parameter]) -> Any:
        """The Parameter or the schedule that holds a parameter's learning rate."""
        if isinstance(param, list):
            return [self.get_lr_parameter(item) for item in param]
        for parameter, group in zip(self.parameters, self._groups):
            if parameter is param:
                return group.rate
        raise ValueError(f"{param!r} is not one of this optimizer's parameters.")

    def get_lr(self) -> Any:
        """This update's learning rate, or each parameter's if groups have their own.

        Except in MindSpore 2, it counts the update in `global_step`, so a subclass calls it once.
        """
        rates = self._now([group.rate for group in self._groups])
        if release.current.get_lr_counts:
            self._count()
        return tuple(rates) if self.is_group_lr else rates[0]

    def assignadd(self, variable: Parameter, value: Tensor) -> Any:
        """`ops.AssignAdd`. For subclasses."""
        return ops.AssignAdd()(variable, value)

    def decay_weight(self, gradients: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Gradients that are still scaled, with the weight decay added. For subclasses."""
        decays = self._now([group.decay for group in self._groups])
        return tuple(
            g + p * tensor_of(scalar(decay, p.dtype) * self.loss_scale) if _decays(decay) else g
            for g, p, decay in zip(gradients, self.parameters, decays)
        )

    def scale_grad(self, gradients: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The gradients divided by `loss_scale`. For subclasses."""
        return tuple(g if self.loss_scale == 1 else g / self.loss_scale for g in gradients)

    def _now(self, sources: Sequence[Any]) -> list[Any]:
        """Each number as it is, and each cell's number for this step."""
        cells = {id(source): source for source in sources if isinstance(source, Cell)}
        found = {key: cell(self.global_step) for key, cell in cells.items()}
        return [found.get(id(source), source) for source in sources]

    def _count(self) -> None:
        write(self.global_step, value_of(self.global_step) + 1)

    def _update_number(self) -> Value:
        """The number of the update that is about to be made, from 1."""
        return scalar(self.global_step, FLOAT64) + 1

    def _updates(self, gradients: Sequence[Tensor], l2: bool = False) -> Iterator[Update]:
        """Each parameter's operands, and then the count. With `l2` the decay joins the gradient."""
        graph, as_scalar = tracing().graph, functools.cache(scalar)
        rates = map(value_of, self._now([group.rate for group in self._groups]))
        decays = self._now([group.decay for group in self._groups])
        for parameter, given, group, rate, decay in zip(
            self.parameters, gradients, self._groups, rates, decays
        ):
            graph.label = f"{type(self).__name__}({parameter.name})"
            weight = wide(parameter)
            dtype, gradient = weight.dtype, Cast(weight.dtype)(value_of(given))
            decay = value_of(decay) if isinstance(decay, Tensor) else decay
            decay = as_scalar(decay, dtype) if _decays(decay) else None
            if self.loss_scale != 1:
                gradient = gradient / self.loss_scale
            if l2 and decay:
                gradient, decay = gradient + decay * weight, None
            # As in MindSpore, only where dimension 1 is a multiple of 16.
            if group.centralised and gradient.ndim > 1 and gradient.shape[1] % 16 == 0:
                gradient -= ReduceMean(True, tuple(range(1, gradient.ndim)))(gradient)
            yield Update(parameter, weight, gradient, as_scalar(rate, dtype), decay)
        graph.label = ""
        self._count()


def _listed(parameters: Any, taker: str) -> list[Any]:
    if isinstance(parameters, (Tensor, dict)) or not isinstance(parameters, (list, Iterable)):
        raise TypeError(
            f"{taker} takes a list of Parameters, such as net.trainable_params(), not "
            f"{type(parameters).__name__}."
        )
    return list(parameters)


def _rate(given: Any, name: str) -> Any:
    if isinstance(given, Cell):
        return given
    if hasattr(given, "__array__"):
        given = given.__array__().tolist()
    if not isinstance(given, (float, str)) and isinstance(given, Iterable):
        return Listed(given)
    return Parameter(Tensor(number("learning_rate", given), FLOAT64), name, False)


def _decay(given: Any) -> float | Cell:
    return given if isinstance(given, Cell) else number("weight_decay", given)


def _decays(decay: Any) -> bool:
    return not isinstance(decay, float) or decay > 0


class Momentum(Optimizer):
    """`v = momentum * v + g` and `w -= learning_rate * v`.

    There `g = grad / loss_scale + weight_decay * w`.
    """

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: Any,
        momentum: float,
        weight_decay: Any = 0.0,
        loss_scale: float = 1.0,
        use_nesterov: bool = False,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay, loss_scale)
        if not isinstance(momentum, float):
            raise TypeError(f"momentum must be a float, not {momentum!r}.")
        self.momentum = Parameter(Tensor(number("momentum", momentum), FLOAT64), "momentum", False)
        self.moments = self.parameters.clone("moments", "zeros")
        self.use_nesterov = use_nesterov

    def construct(self, gradients: Sequence[Tensor]) -> bool:
        if self.dynamic_lr or any(g.centralised or isinstance(g.decay, Cell) for g in self._groups):
            op = ApplyMomentum(self.use_nesterov)
            for index, update in enumerate(self._updates(gradients, l2=True)):
                self._apply(op, index, update.rate, update.gradient)
            return True
        # Nothing depends on the step, so one kernel does it all.
        graph = tracing().graph
        for index, (gradient, (rate, decay, _)) in enumerate(zip(gradients, self._groups)):
            assert isinstance(rate, Parameter)
            assert isinstance(decay, float)
            graph.label = f"ApplyMomentum({self.parameters[index].name})"
            op = ApplyMomentum(self.use_nesterov, False, 1 / self.loss_scale, decay)
            self._apply(op, index, value_of(rate), value_of(gradient))
        graph.label = ""
        # The count adds a tenth to the step of a tiny network, so only MindSpore's programs pay.
        if release.current is not release.OWN:
            self._count()
        return True

    def _apply(self, op: ApplyMomentum, index: int, rate: Value, gradient: Value) -> None:
        graph, weight, moment = tracing().graph, self.parameters[index], self.moments[index]
        new = op(graph.read(weight), graph.read(moment), rate, gradient, graph.read(self.momentum))
        graph.write(weight, new[0])
        graph.write(moment, new[1])


class SGD(Optimizer):
    """`v = momentum * v + (1 - dampening) * g` and `w -= learning_rate * v`; at first `v = g`.

    There `g = grad / loss_scale + weight_decay * w`. Without momentum it keeps no state.
    """

    _decays_all = True

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: Any = 0.1,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: Any = 0.0,
        nesterov: bool = False,
        loss_scale: float = 1.0,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay, loss_scale)
        self.momentum, self.dampening = number("momentum", momentum), number("dampening", dampening)
        if nesterov and (not momentum or dampening):
            raise ValueError("nesterov needs a momentum above 0 and no dampening.")
        self.nesterov = nesterov
        self.accum = self.parameters.clone("accum", "zeros") if momentum else ParameterTuple(())

    def construct(self, gradients: Sequence[Tensor]) -> bool:
        if self.momentum and not self.accum:
            raise Unsupported("This SGD was made without momentum. Make a new optimizer.")
        begun = scalar(self.global_step, BOOL)
        for index, update in enumerate(self._updates(gradients, l2=True)):
            direction = gradient = update.gradient
            if self.momentum:
                fresh = gradient
                if self.dampening:
                    fresh = Choose()(gradient * (1 - self.dampening), gradient, begun)
                velocity = wide(self.accum[index]) * self.momentum + fresh
                write(self.accum[index], velocity)
                direction = gradient + velocity * self.momentum if self.nesterov else velocity
            update.descend(direction)
        return True
