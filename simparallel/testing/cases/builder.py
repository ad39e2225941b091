"""Builds a network one operator at a time, on real values, so that every input is in its domain."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from simparallel import reference
from simparallel.checking.data import SIGNED
from simparallel.dtypes import INT32, DType, is_float, limits
from simparallel.errors import Unsupported
from simparallel.graph import Graph, Node, Spec, Value
from simparallel.host.types import Array, Shape
from simparallel.operators import REGISTRY, Operator
from simparallel.operators.base import Domain, Sample
from simparallel.operators.shape import Reshape, StopGradient
from simparallel.planner import optimizer_shards
from simparallel.planner import strategy as strategies
from simparallel.planner.partition import takes_strategy
from simparallel.planner.rulebook import Strategy
from simparallel.testing.cases import scales, splits
from simparallel.testing.cases.blueprint import Operand, Step
from simparallel.testing.cases.catalogue import Kind
from simparallel.testing.cases.draws import Source
from simparallel.testing.cases.setting import Setting
from simparallel.testing.cases.splits import Parameters
from simparallel.testing.cases.values import revealing

ATTEMPTS = 12
# A network goes on only from tensors up to so many times its scale, and up to this magnitude.
_GROWTH, _MAGNITUDE = 5, 12.0
# Training on a larger result than this diverges, and takes the second step out of every domain.
_TRAINABLE = 1e3
_INTEGERS, _SIGNED_INTEGERS = Domain(1, 9), Domain(-9, 10)


class _Tensor(NamedTuple):
    """`kind` is an operand's, or "result". `array` holds its values in the first step."""

    name: str
    kind: str
    value: Value
    array: Array


class Builder:
    def __init__(self, draw: Source, setting: Setting) -> None:
        self.draw, self.setting = draw, setting
        self.dtype, self.scale, self.settings = setting.dtype, setting.scale, setting.settings
        # An optimizer's state is split only evenly.
        even = self.settings.split == "even" or self.settings.enable_parallel_optimizer
        draw.sizes = scales.sizes(self.settings.devices, self.scale, even=even)
        # What a long dimension must be a multiple of, if every strategy is to fit it.
        self.unit = self.settings.devices if even else 1
        # Whether the results are such that an optimizer can run on them.
        self.trainable = True
        # How many more steps may go into fitting a tensor to the next operator.
        self.room = 0
        self.rng, self.graph = np.random.default_rng(setting.seed), Graph()
        self.operands: list[Operand] = []
        self.steps: list[Step] = []
        # The steps that add a node to the graph, and those of them that have a strategy.
        self.working: list[int] = []
        self.sharded: list[tuple[int, Node]] = []
        # What later operators may take, and the results that none has taken yet.
        self.pool: list[_Tensor] = []
        self.unused: dict[str, None] = {}
        self.dtypes: dict[str, DType] = {}
        # MindSpore keeps a parameter in one layout.
        self.layouts: dict[str, Any] = {}

    def begin(self, kind: Kind) -> None:
        """Apply an operator to new tensors. Some can be split only if sizes divide."""
        draw, devices = self.draw, self.settings.devices
        sizes = draw.sizes
        draw.section(0)
        for attempt in range(8 * ATTEMPTS):
            shape = self.shape(kind)
            if attempt % 2 and shape:
                shape = (devices, *shape[1:])
            if attempt >= ATTEMPTS // 2:
                shape, draw.sizes = (devices, *[4] * len(shape))[: len(shape)], (devices,)
            done = self.sample(kind, shape, None)
            draw.sizes = sizes
            if done:
                return
        if self.setting.magnitude:
            # In a narrow dtype, even the shortest product of such values could overflow.
            self.setting = dataclasses.replace(self.setting, data="plain", magnitude=None)
            self.begin(kind)
            return
        options = self.setting.options
        raise ValueError(f"No sample of {kind.__name__} has a legal strategy with {options}.")

    def extend(self, kind: Kind, most: int) -> None:
        """Apply an operator, mostly to the latest result, which is reshaped if need be."""
        draw = self.draw
        back = draw.choice((0, 0, 0, 0, 1, 2, 3))
        fresh = self.shape(kind)
        usable = [x for x in self.pool if x.kind == "result" and is_float(x.value.dtype)]
        self.room = most - len(self.steps) - 1
        x = usable[max(0, len(usable) - 1 - back)] if usable else None
        if x and (x.value.ndim not in kind.ndims or x.array.size < 4):
            shape = _refolded(x.value.shape, len(fresh)) if x.array.size >= 4 else None
            x = self.apply(Reshape(shape), [x]) if shape is not None and self.room else None
            self.room -= 1
        self.sample(kind, x.value.shape if x else fresh, x)

    def share_weight(self, lead: Operator, shape: Shape) -> None:
        """Apply `lead` to a new weight, and multiply two or three new inputs by the result."""
        weight = self.apply(lead, [_blank("weight", Spec(shape, self.dtype), SIGNED)])
        assert weight is not None
        for _ in range(self.draw.integer(2, 3)):
            self.draw.section(0)
            spec = Spec((self.draw.size(), weight.value.shape[0]), weight.value.dtype)
            self.apply(REGISTRY["MatMul"](), [_blank("input", spec, SIGNED), weight])

    def shape(self, kind: Kind) -> Shape:
        return scales.shape(self.draw, self.draw.choice(_ndims(kind.ndims)), self.scale, self.unit)

    def sample(self, kind: Kind, shape: Shape, x: _Tensor | None) -> bool:
        """Add a sample of an operator that takes x if it can. False if it has no legal strategy."""
        found = kind.sample(self.draw, shape)
        return found is not None and self.add(found, x)

    def add(self, sample: Sample, x: _Tensor | None = None) -> bool:
        op, described = sample
        dtype = x.value.dtype if x else self.dtype
        specs = [s if isinstance(s, Spec) else Spec(tuple(s), dtype) for s in described]
        domains = [*op.domains(*[Value(*spec) for spec in specs]), *[None] * len(specs)]
        if self.setting.data == "integers" and x is None:
            specs, domains = _as_integers(op, specs, domains)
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
            # MindSpore has a rule of its own for a weight that only a Reshape takes.
            special = op.follows and self.settings.rulebook.splits_reshaped_parameters
            leads = self.setting.training.optimizer and not special
            has_weight = any(x.kind == "weight" for x in self.operands)
            may_train = index or (leads and not has_weight)
            if domain and not spec.shape:  # such as a probability, which must stay in its range
                may_train = False
            trained = may_train and is_float(spec.dtype) and self.draw.below(4) < 3
            kind = "weight" if trained else "input"
        usual = _INTEGERS if spec.dtype.kind in "iu" else SIGNED
        if self.setting.magnitude and is_float(spec.dtype) and not (index and self.draw.one_in(2)):
            usual = self.setting.magnitude
        return _blank(kind, spec, domain or usual)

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
        if not all(scales.affords(self.scale, node) for node in nodes):
            return None
        multiplies = main and main.rule.reduction == "prod"
        if multiplies and any(self.could_overflow(x, nodes[-1].rule.terms) for x in inputs):
            return None
        step = Step("", op, (), ())
        if main and takes_strategy(main, self.settings):
            strategy = self.legal(main, inputs)
            if strategy is None:
                return None
            step = self.sharding(step, main, strategy, _weights(inputs))
            self.sharded.append((len(self.steps), main))
        taken = [self.define(x, v) if isinstance(x, Operand) else x for x, v in zip(inputs, values)]
        tensors = [x for x in taken if isinstance(x, _Tensor)]
        if main and step.strategy is not None:
            splits.settle(main, step.strategy, self.settings, _weights(taken), self.layouts)
            if self.leaves_out(main, step):
                step = step._replace(strategy=None)
        results = results[: op.visible]
        arrays = reference.run(nodes, {x.value: x.array for x in tensors}, results)
        if nodes:
            self.working.append(len(self.steps))
        number = len(self.steps) + 1
        names = [f"t{number}_{i}" if i else f"t{number}" for i in range(len(results))]
        label = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(op).__name__).lower()
        arguments = tuple([x.name if isinstance(x, _Tensor) else x for x in taken])
        name = f"{label}_{number}"
        self.steps.append(step._replace(name=name, inputs=arguments, outputs=tuple(names)))
        self.dtypes.update(zip(names, [x.dtype for x in results]))
        for x in tensors:
            self.unused.pop(x.name, None)
        made = [_Tensor(name, "result", x, a) for name, x, a in zip(names, results, arrays)]
        return self.offer(made, _differentiable(graph, main, len(made)), pooled)

    def legal(self, node: Node, inputs: Sequence[_Tensor | Operand | float]) -> Strategy | None:
        """A legal strategy. For a sharded optimizer, one that leaves it a weight to split."""
        settings, devices = self.settings, self.settings.stage_devices
        weights = [i for i, x in enumerate(inputs) if getattr(x, "kind", "") == "weight"]
        for _ in range(4 if weights and settings.enable_parallel_optimizer else 1):
            strategy = splits.legal(self.draw, node, settings, _weights(inputs), self.layouts)
            if strategy is None or not settings.enable_parallel_optimizer:
                break
            layouts = strategies.place(node, strategy, settings, range(devices)).inputs
            if any(optimizer_shards.sharded(node.inputs[i], layouts[i], settings) for i in weights):
                break
        return strategy

    def sharding(self, step: Step, node: Node, strategy: Strategy, weights: Parameters) -> Step:
        """The step with a legal strategy: at times the default, as layouts, or with an output's."""
        draw, settings = self.draw, self.settings
        if self.is_searched() or not self.setting.varied:
            return step._replace(strategy=strategy)
        if not (weights and settings.rulebook.one_layout_per_parameter):
            if draw.one_in(16) and self.has_default(node):
                default = strategies.default(node, settings, settings.stage_devices)
                return step._replace(strategy=default)
            if draw.one_in(6) and (matrix := splits.as_layouts(draw, node, strategy, settings)):
                return step._replace(strategy=strategy, matrix=matrix)
        out_strategy = splits.scattered(draw, node, strategy, settings)
        return step._replace(strategy=strategy, out_strategy=out_strategy)

    def leaves_out(self, node: Node, step: Step) -> bool:
        """Whether the planner is to find a strategy. The drawn one shows that there is one."""
        settings = self.settings
        if self.is_searched():
            return not (settings.search_mode == "sharding_propagation" and self.draw.one_in(2))
        if not self.setting.varied or step.matrix or step.out_strategy:
            return False
        return step.strategy == strategies.default(node, settings, settings.stage_devices)

    def could_overflow(self, x: _Tensor | Operand | float, terms: int) -> bool:
        """Whether a product of so many of these values could be infinite in one order only."""
        if not isinstance(x, _Tensor | Operand) or not is_float(x.array.dtype):
            return False
        # A new tensor has no values yet. They will be spread evenly over its domain.
        factors = x.array if isinstance(x, _Tensor) else np.linspace(*x.domain, terms)
        most = 0.4 * math.log(limits(self.setting.computed)[2])
        return bool(np.log(np.maximum(np.abs(factors), 1)).sum() > most)

    def offer(self, made: list[_Tensor], differentiable: int, pooled: bool) -> _Tensor | None:
        """Make results available. Those that have no gradient are cut off from it."""
        first = None
        for index, x in reversed(list(enumerate(made))):
            if index >= differentiable and is_float(x.value.dtype):
                first = None if index else self.apply(StopGradient(), [x])
                continue
            self.unused[x.name] = None
            if x.array.dtype.kind == "f" and not np.abs(x.array).max() <= _TRAINABLE:
                self.trainable = False
            fits = x.array.size <= _GROWTH * self.scale.most and x.value.ndim <= 5
            tame = fits and np.isfinite(x.array).all()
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


def _blank(kind: str, spec: Spec, domain: Domain) -> Operand:
    return Operand("", kind, np.broadcast_to(np.zeros((), spec.dtype), spec.shape), domain)


def _as_integers(
    op: Operator, specs: list[Spec], domains: list[Domain | None]
) -> tuple[list[Spec], list[Domain | None]]:
    """The inputs with integers in place of floats, if the operator takes those."""
    changed, within = list(specs), list(domains)
    for index, spec in enumerate(specs):
        if is_float(spec.dtype):
            changed[index] = Spec(spec.shape, INT32)
            within[index] = _INTEGERS if domains[index] else _SIGNED_INTEGERS
    try:
        op.dtypes(*[Value(*spec) for spec in changed])
    except TypeError:
        return specs, domains
    return changed, within


def _value(x: _Tensor | Operand | float) -> Any:
    if isinstance(x, Operand):
        return Value(x.array.shape, x.array.dtype)
    return x.value if isinstance(x, _Tensor) else x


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
