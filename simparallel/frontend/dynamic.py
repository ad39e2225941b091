"""Turns inputs with dynamic dimensions into inputs of several concrete sizes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from simparallel.tracing.job import Job
from simparallel.tracing.recipes import One
from simparallel.tracing.symbols import TRIALS, Symbol
from simparallel.tracing.tensor import Tensor, declared_shape


def trials(job: Job, sharded: Callable[[Job], Job]) -> list[Job]:
    """`sharded(job)` at each size that is checked. There are none if no dimension is dynamic.

    The network may tie dynamic dimensions to each other, or to one that is static.
    """
    sizes = [size for item in job.inputs for size in declared_shape(item) or ()]
    if not (symbols := [size for size in sizes if isinstance(size, Symbol)]):
        return []
    devices = job.settings.devices
    common = Symbol(divisor=math.lcm(*[x.divisor if x.divisor > 1 else devices for x in symbols]))
    tensors = [*job.inputs, *getattr(job.function, "get_parameters", tuple)()]
    static = {size for item in tensors for size in getattr(item, "shape", ()) if size > 1}
    apart = [{x: x.size(trial, devices) for x in symbols} for trial in range(TRIALS)]
    alike = [dict.fromkeys(symbols, common.size(trial, devices)) for trial in range(TRIALS)]
    fixed = [dict.fromkeys(symbols, size) for size in sorted(static)]

    def sized(chosen: dict[Symbol, int]) -> Job:
        return sharded(
            dataclasses.replace(job, inputs=tuple(_sized(x, chosen) for x in job.inputs))
        )

    for choices in (apart, alike, fixed):
        allowed = [x for x in choices if all(symbol.allows(size) for symbol, size in x.items())]
        found = list(filter(_traces, map(sized, allowed)))
        if found and (len(found) == len(allowed) or choices is fixed):
            return found
    return list(map(sized, apart))  # which raise the network's own error


def _traces(job: Job) -> bool:
    try:
        job.trace()
    except ValueError:
        return False
    return True


def _sized(item: Any, chosen: dict[Symbol, int]) -> Any:
    if not (shape := declared_shape(item)):
        return item
    sizes = [chosen[x] if isinstance(x, Symbol) else x for x in shape]
    return Tensor(shape=sizes, dtype=item.dtype, init=One())


def as_declared(declared: Sequence[Any], inputs: Sequence[Any]) -> tuple[Any, ...]:
    """The inputs, with the dynamic declaration of each that has one and fits it."""
    if len(declared) != len(inputs):
        raise ValueError(f"set_inputs declares {len(declared)} inputs, but {len(inputs)} came.")
    for index, (promise, item) in enumerate(zip(declared, inputs)):
        shape = declared_shape(promise)
        if shape and not declared_shape(item) and not _fits(shape, item.shape):
            raise ValueError(f"Input {index} has shape {item.shape}, but set_inputs says {shape}.")
    return tuple([x if declared_shape(x) else item for x, item in zip(declared, inputs)])


def _fits(declared: Sequence[int | Symbol], shape: Sequence[int]) -> bool:
    return len(declared) == len(shape) and all(
        x.allows(size) if isinstance(x, Symbol) else x == size for x, size in zip(declared, shape)
    )
