"""Turns inputs with dynamic dimensions into inputs of several concrete sizes."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from simparallel.errors import Unsupported
from simparallel.planner import dynamic
from simparallel.tracing.job import Job
from simparallel.tracing.recipes import One
from simparallel.tracing.symbols import TRIALS, Symbol
from simparallel.tracing.tensor import Tensor, declared_shape

# So many ways to tie dynamic dimensions to static sizes are tried.
_ATTEMPTS = 200


class _Dimension(NamedTuple):
    """A dynamic dimension of an input."""

    input: int
    dim: int
    symbol: Symbol


Sizes = dict[_Dimension, int]


def trials(job: Job, sharded: Callable[[Job], Job], given: Sequence[Any] = ()) -> list[Job]:
    """`sharded(job)` at each size that is checked. There are none if no dimension is dynamic.

    The network may tie dynamic dimensions to each other, or to one that is static. Such a
    dimension keeps the size that it has in the inputs `given`, if they have one.
    """
    dimensions = [
        _Dimension(index, dim, size)
        for index, item in enumerate(job.inputs)
        for dim, size in enumerate(declared_shape(item) or ())
        if isinstance(size, Symbol)
    ]
    if not dimensions:
        return []
    devices = job.settings.devices
    divisors = [x.symbol.divisor if x.symbol.divisor > 1 else devices for x in dimensions]
    common = Symbol(divisor=math.lcm(*divisors))
    apart = [{x: x.symbol.size(trial, devices) for x in dimensions} for trial in range(TRIALS)]
    alike = [dict.fromkeys(dimensions, common.size(trial, devices)) for trial in range(TRIALS)]
    ties = itertools.islice(_ties(dimensions, _static_sizes(job, dimensions, given)), _ATTEMPTS)
    for tied in ties:
        for choices in (apart, alike):
            distinct = {tuple((x | tied).items()): x | tied for x in choices}.values()
            jobs = [sharded(_sized(job, sizes)) for sizes in distinct if _allowed(sizes)]
            if jobs and all(map(traces, jobs)):
                return jobs
    return [sharded(_sized(job, sizes)) for sizes in apart]  # which raise the network's own error


def _static_sizes(
    job: Job, dimensions: Sequence[_Dimension], given: Sequence[Any]
) -> dict[_Dimension, list[int]]:
    """The sizes to which each dimension may be tied."""
    tensors = [*job.inputs, *getattr(job.function, "get_parameters", tuple)()]
    static = sorted({1, *[size for x in tensors for size in getattr(x, "shape", ()) if size > 1]})
    known = {x: given[x.input].shape[x.dim] if given else -1 for x in dimensions}
    return {x: [size] if size > 0 else static[::-1] for x, size in known.items()}


def _ties(dimensions: list[_Dimension], sizes: dict[_Dimension, list[int]]) -> Iterator[Sizes]:
    """Static sizes for none of the dimensions, for one, for all, and then for some."""
    total = len(dimensions)
    yield {}
    for count in dict.fromkeys([1, total, *range(2, total)]):
        for some in itertools.combinations(dimensions, count):
            if count == total and math.prod([len(sizes[x]) for x in some]) > _ATTEMPTS // 4:
                yield from (dict.fromkeys(some, size) for size in sizes[some[0]] if size > 1)
            else:
                choices = itertools.product(*[sizes[x] for x in some])
                yield from (dict(zip(some, chosen)) for chosen in choices)


def _allowed(sizes: Sizes) -> bool:
    return all(dimension.symbol.allows(size) for dimension, size in sizes.items())


def traces(job: Job) -> bool:
    """Whether the network takes inputs of these shapes."""
    try:
        job.trace()
    except ValueError:
        return False
    except (TypeError, RuntimeError, Unsupported):  # which the job's own trace reports
        return True
    return True


def _sized(job: Job, sizes: Sizes) -> Job:
    inputs = list(job.inputs)
    for index, item in enumerate(inputs):
        if declared := declared_shape(item):
            shape = [
                sizes[_Dimension(index, dim, size)] if isinstance(size, Symbol) else size
                for dim, size in enumerate(declared)
            ]
            inputs[index] = Tensor(shape=shape, dtype=item.dtype, init=One())
    return dataclasses.replace(job, inputs=tuple(inputs))


def require_legal(jobs: Sequence[Job]) -> None:
    """Apply the rulebook's limits on dynamic shapes to the trials of one job."""
    if len(jobs) > 1:
        dynamic.require_legal(jobs[0].trace().graph, jobs[1].trace().graph, jobs[0].settings)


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
