"""Primitive: an operator as users hold it. Calling one is `apply` with a strategy."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Collection, Mapping
from functools import cache, partial
from types import MappingProxyType
from typing import Any, ClassVar, TypeVar

from simparallel.arguments import one_of
from simparallel.errors import StrategyError, Unsupported, missing_name
from simparallel.frontend import interleaving, launch
from simparallel.frontend.layouts import Interleaved, of_one_turn
from simparallel.operators import Operator
from simparallel.planner import given_layouts
from simparallel.planner.settings import is_strategy
from simparallel.tracing import writes
from simparallel.tracing.parameter import Parameter
from simparallel.tracing.tensor import VIEWS, Tensor, mark_views, note_write, record, traced
from simparallel.tracing.tracer import Tracer, active

P = TypeVar("P", bound="Primitive")

# Attributes that steer MindSpore's compiler or its choice of device, and change no result.
_WITHOUT_EFFECT = (
    "primitive_target",
    "fusion",
    "parameter_start",
    "recompute",
    "recompute_comm_op",
    "side_effect_mem",
    "side_effect_io",
    "fine_grained_interleaved_index",
    "offload",
    "slice_activation",
)


class Primitive:
    """Construct it with the operator's attributes, `shard` it, and call it on tensors."""

    _operator: ClassVar[type[Operator]]
    _label = ""
    _attrs: Mapping[str, Any] = MappingProxyType({})
    _layouts: Mapping[str, Any] = MappingProxyType({})
    in_strategy: Any = None
    out_strategy: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._op = self._operator(*args, **kwargs)

    @property
    def name(self) -> str:
        """The operator's type."""
        return type(self).__name__

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes added with `add_prim_attr`."""
        attributes: dict[str, Any] = vars(self).setdefault("_attrs", {})
        return attributes

    def shard(self: P, in_strategy: Any = None, out_strategy: Any = None) -> P:
        """Say how many ways to split each dimension of each input. It is checked when planned.

        In place of tuples of counts it takes layouts, from a `parallel.Layout` or a `Mesh`.
        """
        if in_strategy is None and out_strategy is not None:
            raise ValueError(f"{self.name} was given an out_strategy, which needs an in_strategy.")
        self.in_strategy, self.out_strategy, self._layouts = _parsed(in_strategy, out_strategy)
        return self

    def strategies(self) -> tuple[Any, Any]:
        """What `shard` was given, as counts or as layouts."""
        inputs = self._layouts.get(given_layouts.INPUTS, self.in_strategy)
        return inputs, self._layouts.get(given_layouts.OUTPUTS, self.out_strategy)

    def set_strategy(self: P, strategy: Any) -> P:
        """The older name of `shard`."""
        return self.shard(strategy)

    def add_prim_attr(self: P, name: str, value: Any) -> P:
        """Set a field of the operator, or one of the extra `attributes` that it declares."""
        op = getattr(self, "_op", None)
        if op is not None and name in _field_names(op):
            self._op = dataclasses.replace(op, **{name: value})
        elif name not in (*_WITHOUT_EFFECT, *getattr(op, "attributes", ())):
            raise Unsupported(f"{self.name}'s attribute {name!r} is not supported.")
        elif name == "primitive_target":
            one_of(name, value, ("Ascend", "GPU", "CPU", "Device", ""))
        self.attrs[name] = value
        return self

    def set_prim_instance_name(self: P, instance_name: str) -> P:
        """Name this primitive in plans and messages."""
        self._label = instance_name
        return self

    def recompute(self: P, mode: bool = True) -> P:
        """Accepted without effect: recomputing an activation gives the same values."""
        return self.add_prim_attr("recompute", mode)

    def set_device(self: P, device_target: str) -> P:
        """Name the device that runs it. That changes no result."""
        return self.add_prim_attr("primitive_target", device_target)

    def __getattr__(self, name: str) -> Any:
        op, attrs = vars(self).get("_op"), self._attrs
        if op is not None and name in _field_names(op):
            return getattr(op, name)
        if name in attrs:
            return attrs[name]
        raise AttributeError(name) if name.startswith("_") else missing_name(self.name, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tracer, op = active(), vars(self).get("_op")
        if op is not None and op.writes and (written := self._targets()):
            return self._write(tracer, written, args, kwargs)
        if tracer is None:
            found = launch.run_alone(self, *args, **kwargs)
        else:
            found = self._trace(tracer, *args, **kwargs)
        if args and type(op).__name__ in VIEWS:
            mark_views(args[0], found)
        return found

    def _refusal(self, rule: str, reason: str) -> StrategyError:
        message = f"{self.name} {reason} (rule {rule})."
        return StrategyError(message, rule=rule, operator=self.name, name=self._label or self.name)

    def _targets(self) -> Collection[int]:
        """The arguments that a call changes."""
        return writes.targets(self._op)

    def _write(
        self, tracer: Tracer | None, written: Collection[int], given: tuple[Any, ...], kwargs: Any
    ) -> Any:
        args = writes.with_targets(self.name, written, given)
        if tracer is None:
            run = partial(launch.run_alone, self, **kwargs)
            found = writes.write_eagerly(self.name, written, args, run)
        else:
            found = self._trace(tracer, *args, **kwargs)
        if 0 in written and isinstance(args[0], Tensor):
            note_write(found, args[0])
            if given[0] is not args[0]:
                writes.follow_write(tracer, given[0], found)
        return found

    def _trace(self, tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
        """Apply the operator. Arguments after its tensors are the fields given at the call."""
        op = self._op
        if op.arguments:
            count = _tensor_count(type(op).rule)
            kwargs |= zip(op.arguments, args[count:])
            if (
                len(args) < count
                or len(args) > count + len(op.arguments)
                or set(kwargs) - set(op.arguments)
            ):
                raise TypeError(f"{self.name} takes {count} tensors and then {op.arguments}.")
            for name in op.arguments:
                unset = name not in kwargs and getattr(op, name) == getattr(type(op), name)
                if unset and name not in getattr(op, "optional", ()):
                    raise TypeError(f"{self.name} needs its argument {name!r}.")
            op, args = dataclasses.replace(op, **kwargs) if kwargs else op, args[:count]
        elif kwargs:
            raise TypeError(f"{self.name} takes its tensors by position, not as {list(kwargs)}.")
        return self._apply(tracer, op, args)

    def _apply(self, tracer: Tracer, op: Operator, args: tuple[Any, ...]) -> Any:
        if self._layouts and any(
            isinstance(x, Interleaved) for x in sum(self._layouts.values(), ())
        ):
            return self._apply_in_turns(tracer, op, args)
        graph = tracer.graph
        first = len(graph.nodes)
        attributes = {**self._attrs, **self._layouts} if self._attrs or self._layouts else None
        outputs = record(tracer, op, args, self._label, attributes)
        if len(graph.nodes) > first and (node := graph.nodes[-1]).op is op:
            node.strategy, node.out_strategy = self.in_strategy, self.out_strategy
        for operand, output in op.writes.items():
            if isinstance(args[operand], Parameter):
                graph.write(args[operand], outputs[output])
            elif operand in writes.targets(op):
                writes.write_traced(tracer, operand, args[operand], outputs[output])
        if len(visible := outputs[: op.visible]) == 1:
            return traced(visible[0], tracer)
        return tuple([traced(value, tracer) for value in visible])

    def _apply_in_turns(self, tracer: Tracer, op: Operator, args: tuple[Any, ...]) -> Any:
        inputs, outputs = self.strategies()
        plain = copy.copy(self).shard(_without_turns(inputs), _without_turns(outputs))
        if not tracer.settings.partitions:
            return plain._apply(tracer, op, args)
        plain._attrs = {**self._attrs, given_layouts.INTERLEAVED: True}
        keys = given_layouts.INPUTS, given_layouts.OUTPUTS
        inputs, outputs = (self._layouts.get(key, ()) for key in keys)
        once = partial(plain._apply, tracer, op)
        return interleaving.in_turns(tracer, op, args, (inputs, outputs), once)

    def __repr__(self) -> str:
        return f"Prim[{self.name}]"


def label_once(primitive: Primitive, name: str) -> None:
    """Name a primitive after the first attribute that holds it, unless it has a name."""
    primitive._label = primitive._label or name


def _without_turns(strategy: Any) -> Any:
    return tuple(map(of_one_turn, strategy)) if isinstance(strategy, tuple) else strategy


def _parsed(in_strategy: Any, out_strategy: Any) -> tuple[Any, Any, dict[str, Any]]:
    """Both strategies as counts, and those that were given as layouts."""
    if out_strategy is None and is_strategy(in_strategy):
        return in_strategy, None, {}
    counts, inputs = given_layouts.as_counts(_without_turns(in_strategy), "in_strategy")
    out_counts, outputs = given_layouts.as_counts(_without_turns(out_strategy), "out_strategy")
    layouts = {given_layouts.INPUTS: in_strategy} if inputs else {}
    if outputs:
        layouts[given_layouts.OUTPUTS] = out_strategy
    return counts, out_counts, layouts


def _field_names(op: Operator) -> list[str]:
    return [field.name for field in dataclasses.fields(op)]


@cache
def _tensor_count(rule: Any) -> int:
    return len(inspect.signature(rule).parameters) - 1


@cache
def primitive_for(operator: Any) -> type[Primitive]:
    """The primitive class of an operator."""
    doc = operator.__doc__ or f"The element-wise operator {operator.__name__}."
    members = {"_operator": operator, "__doc__": doc, "__module__": "simparallel.frontend.ops"}
    return type(operator.__name__, (Primitive,), members)
