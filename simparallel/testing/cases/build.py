"""The kinds of case: one operator, a large product, a shared weight, an illegal one, a network."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from simparallel.checking.data import SIGNED
from simparallel.dtypes import FLOAT16, FLOAT32, is_float
from simparallel.operators.rearrange import Transpose
from simparallel.operators.shape import Cast, Reshape
from simparallel.testing.cases import catalogue, products, scales, setting, splits, values
from simparallel.testing.cases.blueprint import Blueprint, Operand
from simparallel.testing.cases.builder import ATTEMPTS, Builder
from simparallel.testing.cases.case import Case
from simparallel.testing.cases.catalogue import Kind
from simparallel.testing.cases.draws import Source
from simparallel.testing.cases.training import Training

MAX_OPERATORS = 12
_NOT_FINITE = (np.nan, np.inf, -np.inf)


def single(
    draw: Source,
    kinds: tuple[Kind, ...],
    given: Mapping[str, Any],
    dtype: Any = None,
    max_elements: int = scales.USUAL,
    kinds_of_data: tuple[str, ...] = setting.DATA,
) -> Case:
    """One operator with a legal strategy."""
    drawn = setting.varied(draw, given, dtype, max_elements, kinds_of_data)
    kind = catalogue.operator(draw, kinds)
    builder = Builder(draw, drawn.tame() if kind.custom else drawn)
    builder.begin(kind)
    return _case(builder, arrives=True)


def product(draw: Source, kind: Kind, given: Mapping[str, Any], dtype: Any = None) -> Case:
    """A large matrix product or convolution. `kind` is in `products.SAMPLES`."""
    counts = (2, 2, 3, 4) if given.get("rules") in (None, "any") else (2, 2, 4)
    given = {"devices": draw.choice(counts), **given}
    if dtype is None:  # these kernels have a block size for each dtype
        dtype, given = FLOAT32, ({"precision": "native"} if draw.one_in(3) else {}) | given
    drawn = setting.varied(draw, given, dtype, scales.LARGEST)
    builder = Builder(draw, dataclasses.replace(drawn, scale=products.SCALE, training=Training()))
    draw.section(0)
    devices, unit = min(drawn.settings.devices, 4), min(builder.unit, 8)
    if not any(builder.add(products.SAMPLES[kind](draw, devices, unit)) for _ in range(ATTEMPTS)):
        builder.begin(kind)
    return _case(builder, arrives=False)


def shared_weight(draw: Source, given: Mapping[str, Any], dtype: Any = None) -> Case:
    """A weight that is cast or relabelled once, and then used under several strategies.

    Its gradient is a sum of sums, whose terms lie in different layouts, reduced or not.
    """
    drawn = setting.varied(draw, {"rules": "any", **given}, dtype, scales.SMALL.most, ("plain",))
    training = dataclasses.replace(drawn.training, micro_batches=draw.integer(1, 2), half=False)
    builder = Builder(draw, dataclasses.replace(drawn, training=training))
    draw.section(0)
    shape = scales.small_shape(draw, 2)
    leads = (Transpose((1, 0)), Reshape((shape[1], shape[0])), Cast(FLOAT16), Cast(FLOAT16))
    builder.share_weight(draw.choice(leads), shape)
    return _case(builder, arrives=False)


def illegal(draw: Source, kinds: tuple[Kind, ...], given: Mapping[str, Any]) -> Case:
    """One operator with a strategy that breaks a rule."""
    sharded = tuple([kind for kind in kinds if not kind.follows])
    if not sharded:
        raise ValueError(f"{kinds[0].__name__} takes no strategy, so it has no illegal one.")
    builder = Builder(draw, setting.plain(draw, {"mode": "semi_auto_parallel", **given}))
    kind = catalogue.operator(draw, sharded)
    for _ in range(ATTEMPTS):  # an operator may find that it has nothing to do
        builder.begin(kind)
        if builder.sharded:
            index, node = builder.sharded[0]
            step = builder.steps[index]
            assert step.strategy is not None
            strategy, reason = splits.illegal(draw, node, step.strategy, builder.settings)
            builder.steps[index] = step._replace(strategy=strategy)
            return dataclasses.replace(_case(builder, arrives=False), illegal=reason)
        kind = catalogue.operator(draw, sharded)
    raise ValueError(f"{kind.__name__} takes no strategy with these options.")


def network(
    draw: Source,
    kinds: tuple[Kind, ...],
    given: Mapping[str, Any],
    dtype: Any = None,
    most: int = MAX_OPERATORS,
    max_elements: int = scales.USUAL,
) -> Case:
    """Up to `most` operators, with branches and shared parameters."""
    free = not any(given.get(key) for key in ("devices", "pipeline_stages", "mode"))
    if not given.keys() & {"mode", "pipeline_stages", "dataset_strategy"} and draw.one_in(20):
        given, free = {**given, "mode": "data_parallel"}, False
    drawn = setting.varied(draw, given, dtype, max_elements)
    builder = Builder(draw, drawn.tame() if any(kind.custom for kind in kinds) else drawn)
    most = builder.setting.operators(most)
    arrives, stages = draw.one_in(2), draw.choice((1, 1, 1, 1, 1, 1, 2, 3))
    for turn in range(2 * most):
        if len(builder.steps) >= most or not draw.section(2 * most if turn else 0):
            break
        # A reshape decides which splits survive, so networks have many.
        reshapes = builder.steps and Reshape in kinds and draw.one_in(4)
        builder.extend(Reshape if reshapes else catalogue.operator(draw, kinds), most)
    if not builder.steps:
        builder.begin(catalogue.operator(draw, kinds))
    case = _case(builder, arrives=arrives)
    return _pipelined(case, builder, stages) if stages > 1 and free else case


def _pipelined(case: Case, builder: Builder, stages: int) -> Case:
    """The network in stages, each on as many ranks as it had, if it can have so many."""
    blueprint, working, rulebook = case.blueprint, builder.working, builder.settings.rulebook
    devices = builder.settings.devices * stages
    if len(working) < stages or not rulebook.device_counts.include(devices):
        return case
    if rulebook.micro_batch_per_stage and blueprint.training.micro_batches < stages:
        return case
    starts = [working[len(working) * stage // stages] for stage in range(1, stages)]
    steps = [x._replace(stage=bisect.bisect(starts, i)) for i, x in enumerate(blueprint.steps)]
    options = {**case.options, "devices": devices, "pipeline_stages": stages}
    return Case(options, dataclasses.replace(blueprint, steps=tuple(steps)))


def _case(builder: Builder, *, arrives: bool) -> Case:
    """With `arrives` the inputs come in drawn layouts, unless the options say how."""
    draw, drawn, operands = builder.draw, builder.setting, builder.operands
    options, training = dict(drawn.options), _fitting(builder)
    shapes = [x.array.shape for x in operands if x.kind == "input"]
    if arrives and shapes and builder.settings.partitions and "dataset_strategy" not in options:
        # An input that arrives as its operator needs it tests no redistribution.
        needed = (builder.steps[0].strategy or [None])[0]
        for _ in range(3):
            arrival = splits.arrival(draw, shapes, builder.settings)
            if arrival[0] != needed:
                break
        options["dataset_strategy"] = arrival
    if training.half:
        operands = _as_float32(operands, drawn.seed)
    if (count := training.micro_batches) > 1:
        operands = [x.edited(values.repeated, count) if x.kind == "input" else x for x in operands]
    if drawn.data in ("tied", "masked") or (drawn.data == "not finite" and draw.one_in(2)):
        operands = [_tied(x) for x in operands]
    if drawn.data == "masked":
        operands = _masked(draw, operands)
    if drawn.data == "not finite":
        operands = _spoiled(draw, operands)
    steps, outputs = tuple(builder.steps), tuple(builder.unused)
    return Case(options, Blueprint(drawn.seed, tuple(operands), steps, outputs, training))


def _fitting(builder: Builder) -> Training:
    """The drawn way of training, without what this network cannot do."""
    training, operands = builder.setting.training, builder.operands
    floats = [x for x in operands if is_float(x.array.dtype)]
    inputs = [x for x in operands if x.kind == "input"]
    outputs = [builder.dtypes[name] for name in builder.unused]
    trains = any(x.kind == "weight" for x in operands) and builder.trainable
    if not trains or builder.setting.magnitude:
        training = Training(micro_batches=training.micro_batches, half=training.half)
    if not (inputs and all(x.array.ndim for x in inputs) and all(map(is_float, outputs))):
        training = dataclasses.replace(training, micro_batches=1, loss_scale=())
    if not all(x.array.dtype == FLOAT16 and x.kind != "state" for x in floats):
        training = dataclasses.replace(training, half=False)
    return training


def _as_float32(operands: list[Operand], seed: int) -> list[Operand]:
    """The same draws in float32, which `to_float` casts to the float16 that the network takes."""
    rng, found = np.random.default_rng(seed), []
    for x in operands:
        dtype = FLOAT32 if is_float(x.array.dtype) else x.array.dtype
        found.append(x._replace(array=values.revealing(rng, x.array.shape, dtype, *x.domain)))
    return found


def _tied(operand: Operand) -> Operand:
    if not is_float(operand.array.dtype) or operand.kind == "state":
        return operand
    bounds = () if operand.domain is SIGNED else operand.domain
    return operand.edited(values.tied, *bounds)


def _masked(draw: Source, operands: list[Operand]) -> list[Operand]:
    """With -inf in many places of the first tensor of floats."""
    first = next((x for x in operands if is_float(x.array.dtype) and x.array.size > 1), None)
    return [x.edited(values.masked, draw.below(100)) if x is first else x for x in operands]


def _spoiled(draw: Source, operands: list[Operand]) -> list[Operand]:
    """With NaN or infinity in a few places of the first tensor of floats, and of some others."""
    found, first = [], True
    for x in operands:
        if is_float(x.array.dtype) and x.array.size > 1 and (first or draw.one_in(3)):
            special = tuple([draw.choice(_NOT_FINITE) for _ in range(draw.integer(1, 4))])
            x, first = x.edited(values.sprinkled, special, draw.below(100)), False
        found.append(x)
    return found
