"""Builds cases one operator at a time, on real values, so that every input is in its domain."""

from __future__ import annotations

import bisect
import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from simparallel import reference
from simparallel.checking.data import SIGNED
from simparallel.errors import Unsupported
from simparallel.graph import Graph, Node, Spec, Value
from simparallel.graph.dtypes import FLOAT32, checked, is_float
from simparallel.host.buffers import Array
from simparallel.layout import Shape
from simparallel.operators import REGISTRY, Operator
from simparallel.operators.base import Domain
from simparallel.operators.shape import Reshape, StopGradient
from simparallel.planner import strategy as strategies
from simparallel.planner.partition import takes_strategy
from simparallel.testing.cases import catalogue, splits
from simparallel.testing.cases.case import Case, Operand, Step
from simparallel.testing.cases.catalogue import Kind
from simparallel.testing.cases.draws import Source
from simparallel.testing.cases.values import revealing

MAX_OPERATORS = 12
# A network goes on only from tensors up to this size, and with values up to this magnitude.
_ELEMENTS, _MAGNITUDE = 6000, 12.0
# Training on a larger result than this diverges, and takes the second step out of every domain.
_TRAINABLE, _LOG_OF_PRODUCT = 1e3, 300
_INTEGERS = Domain(1, 9)
_ATTEMPTS = 12


def single(
    draw: Source, kinds: tuple[Kind, ...], given: Mapping[str, Any], dtype: Any = FLOAT32
) -> Case:
    """One operator with a legal strategy."""
    builder = _Builder(draw, given, dtype)
    builder.begin(catalogue.operator(draw, kinds))
    return builder.case(arrives=True)


def illegal(draw: Source, kinds: tuple[Kind, ...], given: Mapping[str, Any]) -> Case:
    """One operator with a strategy that breaks a rule."""
    sharded = tuple([kind for kind in kinds if not kind.follows])
    if not sharded:
        raise ValueError(f"{kinds[0].__name__} takes no strategy, so it has no illegal one.")
    builder = _Builder(draw, {"mode": "semi_auto_parallel", **given}, FLOAT32)
    kind = catalogue.operator(draw, sharded)
    for _ in range(_ATTEMPTS):  # an operator may find that it has nothing to do
        builder.begin(kind)
        if builder.sharded:
            index, node = builder.sharded[0]
            step = builder.steps[index]
            assert step.strategy is not None
            strategy, reason = splits.illegal(draw, node, step.strategy, builder.settings)
            builder.steps[index] = step._replace(strategy=strategy)
            return dataclasses.replace(builder.case(), illegal=reason)
        kind = catalogue.operator(draw, sharded)
    raise ValueError(f"{kind.__name__} takes no strategy with these options.")


def network(
    draw: Source,
    kinds: tuple[Kind, ...],
    given: Mapping[str, Any],
    dtype: Any = FLOAT32,
    most: int = MAX_OPERATORS,
) -> Case:
    """Up to `most` operators, with branches and shared parameters."""
    builder = _Builder(draw, given, dtype)
    arrives, stages = draw.one_in(2), draw.choice((1, 1, 1, 1, 1, 1, 2, 3))
    for turn in range(2 * most):
        if len(builder.steps) >= most or not draw.section(most if turn else 0):
            break
        # A reshape decides which splits survive, so networks have many.
        reshapes = builder.steps and Reshape in kinds and draw.one_in(4)
        builder.extend(Reshape if reshapes else catalogue.operator(draw, kinds), most)
    if not builder.steps:
        builder.begin(catalogue.operator(draw, kinds))
    case = builder.case(arrives)
    free = not any(given.get(key) for key in ("devices", "pipeline_stages", "mode"))
    if stages > 1 and free and not builder.settings.mindspore:
        return _pipelined(case, builder.working, stages)
    return case


def _pipelined(case: Case, working: list[int], stages: int) -> Case:
    """The network in stages, each on as many ranks as it had. Each needs a `working` step."""
    if len(working) < stages:
        return case
    starts = [working[len(working) * stage // stages] for stage in range(1, stages)]
    steps = [x._replace(stage=bisect.bisect(starts, i)) for i, x in enumerate(case._steps)]
    options = {**case.options, "devices": case.options["devices"] * stages}
    return dataclasses.replace(
        case, options=options | {"pipeline_stages": stages}, _steps=tuple(steps)
    )


class _Tensor(NamedTuple):
    """`kind` is an operand's, or "result". `array` holds its values in the first step."""

    name: str
    kind: str
    value: Value
    array: Array


class _Builder:
    def __init__(self, draw: Source, given: Mapping[str, Any], dtype: Any) -> None:
        self.draw, self.dtype = draw, checked(dtype)
        if not is_float(self.dtype):
            raise TypeError(f"dtype must be a float type, not {self.dtype}.")
        self.options = splits.options(draw, given)
        if self.options.get("mode") == "auto_parallel" and self.options["rules"] == "mindspore":
            self.options.setdefault("dataset_strategy", "as_used")  # or every batch must divide
        self.settings = splits.settings_of(self.options)
        draw.sizes = splits.sizes(self.settings.devices, self.settings.split == "even")
        self.seed = draw.below(1000)
        self.optimizer = catalogue.optimizer(draw) if draw.one_in(3) else ()
        self.shards_optimizer = draw.one_in(3)
        # How many more steps may go into fitting a tensor to the next operator.
        self.room = 0
        self.rng, self.graph = np.random.default_rng(self.seed), Graph()
        self.operands: list[Operand] = []
        self.steps: list[Step] = []
        # The steps that add a node to the graph, and those of them that have a strategy.
        self.working: list[int] = []
        self.sharded: list[tuple[int, Node]] = []
        # What later operators may take, and the results that none has taken yet.
        self.pool: list[_Tensor] = []
        self.unused: dict[str, None] = {}
        # MindSpore keeps a parameter in one layout.
        self.layouts: dict[str, Any] = {}

    def case(self, arrives: bool = False) -> Case:
        """With `arrives` the inputs come in drawn layouts, unless the options say how."""
        trains = any(operand.kind == "weight" for operand in self.operands)
        optimizer = self.optimizer if trains else ()
        if optimizer and self.shards_optimizer and self.settings.partitions:
            sharded = {"enable_parallel_optimizer": True, "parallel_optimizer_threshold": 0}
            self.options = sharded | self.options
        shapes = [operand.array.shape for operand in self.operands if operand.kind == "input"]
        if (
            arrives
            and shapes
            and self.settings.partitions
            and "dataset_strategy" not in self.options
        ):
            # An input that arrives as its operator needs it tests no redistribution.
            needed = (self.steps[0].strategy or [None])[0]
            for _ in range(3):
                arrival = splits.arrival(self.draw, shapes, self.settings)
                if arrival[0] != needed:
                    break
            self.options["dataset_strategy"] = arrival
        parts = tuple(self.operands), tuple(self.steps), tuple(self.unused)
        return Case(self.options, self.seed, *parts, optimizer)

    def begin(self, kind: Kind) -> None:
        """Apply an operator to new tensors. Some can be split only if sizes divide."""
        draw, devices = self.draw, self.settings.devices
        sizes = draw.sizes
        draw.section(0)
        for attempt in range(8 * _ATTEMPTS):
            shape = splits.shape(draw, draw.choice(_ndims(kind.ndims)))
            if attempt % 2 and shape:
                shape = (devices, *shape[1:])
            if attempt >= _ATTEMPTS // 2:
                shape, draw.sizes = (devices, *[4] * len(shape))[: len(shape)], (devices,)
            done = self.sample(kind, shape, None)
            draw.sizes = sizes
            if done:
                return
        raise ValueError(f"No sample of {kind.__name__} has a legal strategy with {self.options}.")

    def extend(self, kind: Kind, most: int) -> None:
        """Apply an operator, mostly to the latest result, which is reshaped if need be."""
        draw = self.draw
        back = draw.choice((0, 0, 0, 0, 1, 2, 3))
        fresh = splits.shape(draw, draw.choice(_ndims(kind.ndims)))
        usable = [x for x in self.pool if x.kind == "result" and is_float(x.value.dtype)]
        self.room = most - len(self.steps) - 1
        x = usable[max(0, len(usable) - 1 - back)] if usable else None
        if x and (x.value.ndim not in kind.ndims or x.array.size < 4):
            shape = _refolded(x.value.shape, len(fresh)) if x.array.size >= 4 else None
            x = self.apply(Reshape(shape), [x]) if shape is not None and self.room else None
            self.room -= 1
        self.sample(kind, x.value.shape if x else fresh, x)

    def sample(self, kind: Kind, shape: Shape, x: _Tensor | None) -> bool:
        """Add a sample of an operator that takes x if it can. False if it has no legal strategy."""
        found = kind.sample(self.draw, shape)
        if found is None:
            return False
        op, described = found
        dtype = x.value.dtype if x else self.dtype
        specs = [s if isinstance(s, Spec) else Spec(tuple(s), dtype) for s in described]
        domains = [*op.domains(*[Value(*spec) for spec in specs]), *[None] * len(specs)]
        inputs: list[_Tensor | Operand] = []
        for index, (spec, domain) in enumerate(zip(specs, domains)):
            tensor = None
            if index in op.writes:
                pass
            elif x and (x.value.shape, x.value.dtype) == spec:
                tensor, x = self.within(x, domain), None
            elif index:
                tensor = self.shared(spec, domain)
            inputs.append(tensor or self.operand(spec, domain, index, op))
        count = len(self.steps)
        self.apply(op, inputs)
        return len(self.steps) > count

    def operand(self, spec: Spec, domain: Domain | None, index: int, op: Operator) -> Operand:
        """A new tensor, which has no name or values until its operator is found legal."""
        if index in op.writes:
            kind = "state"
        else:
            kind = (
                "weight" if index and is_float(spec.dtype) and self.draw.below(4) < 3 else "input"
            )
        usual = _INTEGERS if spec.dtype.kind in "iu" else SIGNED
        return Operand("", kind, np.empty(*spec), domain or usual)

    def shared(self, spec: Spec, domain: Domain | None) -> _Tensor | None:
        """Often a tensor that is in use already: a branch joins, or a parameter is shared."""
        fitting = [
            x
            for x in reversed(self.pool)
            if (x.value.shape, x.value.dtype) == spec and _inside(x.array, domain)
        ]
        pick = self.draw.below(4)
        return fitting[(pick - 1) % len(fitting)] if fitting and pick else None

    def within(self, x: _Tensor, domain: Domain | None) -> _Tensor | None:
        """x, scaled and shifted into a domain if it is not there."""
        if _inside(x.array, domain):
            return x
        if self.room < 2 or (domain and np.ndim(domain.low) + np.ndim(domain.high)):
            return None
        low, high = float(x.array.min()), float(x.array.max())
        target = domain or SIGNED
        room = target.high - target.low
        scale = float(f"{0.7 * room / max(high - low, abs(high) * 1e-3, 1e-3):.2g}")
        shift = float(f"{(target.low + target.high - (low + high) * scale) / 2:.6g}")
        scaled = self.apply(REGISTRY["Mul"](), [x, scale], pooled=False)
        moved = scaled and self.apply(REGISTRY["Add"](), [scaled, shift])
        return moved if moved and _inside(moved.array, domain) else None

    def apply(
        self, op: Operator, inputs: Sequence[_Tensor | Operand | float], pooled: bool = True
    ) -> _Tensor | None:
        """Add a step, unless no strategy is legal. Returns its first result, if it is of use."""
        graph, first = self.graph, len(self.graph.nodes)
        values = [_value(x) for x in inputs]
        with graph:
            found = op(*values)
        nodes, results = graph.nodes[first:], found if isinstance(found, tuple) else (found,)
        main = nodes[-1] if nodes and nodes[-1].op is op else None
        if not all(self.can_arrive(x) for x in inputs if isinstance(x, Operand)):
            return None
        if not all(self.has_default(node) for node in nodes if node is not main):
            return None
        if main and main.rule.reduction == "prod" and any(map(_could_overflow, inputs)):
            return None
        strategy = out_strategy = None
        if main and takes_strategy(main, self.settings):
            strategy = splits.legal(self.draw, main, self.settings, _weights(inputs), self.layouts)
            if strategy is None:
                return None
            if not self.is_searched():
                out_strategy = splits.scattered(self.draw, main, strategy, self.settings)
            self.sharded.append((len(self.steps), main))
        taken = [self.define(x, v) if isinstance(x, Operand) else x for x, v in zip(inputs, values)]
        tensors = [x for x in taken if isinstance(x, _Tensor)]
        if main and strategy is not None:
            splits.settle(main, strategy, self.settings, _weights(taken), self.layouts)
            strategy = None if self.is_searched() else strategy  # it only shows that there is one
        results = results[: op.visible]
        arrays = reference.run(nodes, {x.value: x.array for x in tensors}, results)
        self.working += [len(self.steps)] * bool(nodes)
        number = len(self.steps) + 1
        names = [f"t{number}{f'_{i}' * bool(i)}" for i in range(len(results))]
        label = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(op).__name__).lower()
        arguments = tuple([x.name if isinstance(x, _Tensor) else x for x in taken])
        self.steps.append(
            Step(f"{label}_{number}", op, arguments, tuple(names), strategy, out_strategy)
        )
        for x in tensors:
            self.unused.pop(x.name, None)
        made = [_Tensor(name, "result", x, a) for name, x, a in zip(names, results, arrays)]
        return self.offer(made, _differentiable(graph, main, len(made)), pooled)

    def offer(self, made: list[_Tensor], differentiable: int, pooled: bool) -> _Tensor | None:
        """Make results available. Those that have no gradient are cut off from it."""
        first = None
        for index, x in reversed(list(enumerate(made))):
            if index >= differentiable and is_float(x.value.dtype):
                first = None if index else self.apply(StopGradient(), [x])
                continue
            self.unused[x.name] = None
            if x.array.dtype.kind == "f" and not np.abs(x.array).max() <= _TRAINABLE:
                self.optimizer = ()
            tame = x.array.size <= _ELEMENTS and x.value.ndim <= 5 and np.isfinite(x.array).all()
            if tame and pooled:
                self.pool.append(x)
            first = x if tame else None
        return first

    def define(self, operand: Operand, value: Value) -> _Tensor:
        kind, domain = operand.kind, operand.domain
        count = sum([other.kind == kind for other in self.operands])
        name = f"{'x' if kind == 'input' else kind[0]}{count}"
        array = revealing(self.rng, value.shape, value.dtype, *domain)
        self.operands.append(Operand(name, kind, array, domain))
        tensor = _Tensor(name, kind, value, reference.wide(array))
        if kind != "state":
            self.pool.append(tensor)
        return tensor

    def can_arrive(self, operand: Operand) -> bool:
        """Whether a new tensor is no input whose batch must divide among the ranks and does not."""
        settings, shape = self.settings, operand.array.shape
        by_batch = settings.mode == "data_parallel" and settings.split == "even"
        return not (by_batch and operand.kind == "input" and shape and shape[0] % settings.devices)

    def is_searched(self) -> bool:
        return self.settings.mode == "auto_parallel"

    def has_default(self, node: Node) -> bool:
        """Whether a node that an operator adds for itself is legal without a strategy."""
        settings = self.settings
        if not takes_strategy(node, settings):
            return True
        default = strategies.default(node, settings, settings.stage_devices)
        return strategies.is_legal(node, default, settings, settings.stage_devices)


def _value(x: _Tensor | Operand | float) -> Any:
    if isinstance(x, Operand):
        return Value(x.array.shape, x.array.dtype)
    return x.value if isinstance(x, _Tensor) else x


def _could_overflow(x: _Tensor | Operand | float) -> bool:
    """Whether a product of some of these values could be infinite in one order and not another."""
    if not isinstance(x, _Tensor) or x.array.dtype.kind != "f":
        return False
    return bool(np.log(np.maximum(np.abs(x.array), 1)).sum() > _LOG_OF_PRODUCT)


def _weights(inputs: Sequence[Any]) -> dict[int, str]:
    tensors = [pair for pair in enumerate(inputs) if isinstance(pair[1], _Tensor)]
    return {index: x.name for index, x in tensors if x.kind == "weight"}


def _ndims(allowed: Sequence[int]) -> list[int]:
    """Scalars cannot be split, so they are rare."""
    return [ndim for ndim in allowed if ndim for _ in range(2 + (ndim > 1))] + [allowed[0]]


def _inside(array: Array, domain: Domain | None) -> bool:
    if domain is None:
        return array.dtype.kind != "f" or bool(np.abs(array).max() <= _MAGNITUDE)
    return bool(((domain.low <= array) & (array < domain.high)).all())


def _refolded(shape: Shape, ndim: int) -> Shape | None:
    """As many elements in `ndim` dimensions, by merging the smallest or halving the largest."""
    sizes = list(shape)
    while len(sizes) > ndim > 0:
        at = min(range(len(sizes) - 1), key=lambda dim: sizes[dim] * sizes[dim + 1])
        sizes[at : at + 2] = [sizes[at] * sizes[at + 1]]
    while 0 < len(sizes) < ndim:
        at = sizes.index(max(sizes))
        part = max(d for d in range(1, math.isqrt(sizes[at]) + 1) if sizes[at] % d == 0)
        if part == 1:
            return None
        sizes[at : at + 1] = [part, sizes[at] // part]
    return tuple(sizes) if len(sizes) == ndim else None


def _differentiable(graph: Graph, node: Node | None, outputs: int) -> int:
    """Through how many of its first outputs a node takes a gradient: all, one or none."""
    if node is None:
        return outputs
    for count in dict.fromkeys((outputs, 1)):
        upstream = [
            Value(x.shape, x.dtype) if index < count and is_float(x.dtype) else None
            for index, x in enumerate(node.outputs)
        ]
        try:
            if any(upstream):
                with graph:
                    node.op.gradient(*node.inputs, *node.outputs, *upstream)
        except Unsupported:
            continue
        return count
    return 0
