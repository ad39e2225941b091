"""Makes a failing case simpler, for as long as it fails."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from simparallel.dtypes import is_float
from simparallel.frameworks import samples, values
from simparallel.frameworks.case import Case, Operand, Placing
from simparallel.frameworks.framework import FRAMEWORKS
from simparallel.host.types import Array
from simparallel.layout.mesh import Mesh, Strided

# A case's result without sharding, or None if the case is invalid.
Result = Callable[[Case], Array | None]
Edits = Callable[[Case, Result], Iterator[Case]]


def shrunk(
    case: Case, passes: Sequence[Edits], fails: Callable[[Case], bool], result: Result, runs: int
) -> Case:
    """Tries at most `runs` simpler cases."""
    tried = {_identity(case)}
    for edits in passes:
        candidates = edits(case, result)
        while len(tried) <= runs and (edited := next(candidates, None)):
            simpler = _with_upstream_refitted(edited, result)
            if simpler and _cuts_fit(simpler) and _identity(simpler) not in tried:
                tried.add(_identity(simpler))
                if fails(simpler):
                    case, candidates = simpler, edits(simpler, result)
    return case


def _identity(case: Case) -> tuple[object, ...]:
    arrays = [x.array.tobytes() for x in case.operands.values()]
    return case.arguments(), *case.differentiated, *arrays


def _with_upstream_refitted(case: Case, result: Result) -> Case | None:
    if (found := result(case.prefix(len(case.steps)))) is None or not found.size:
        return None
    if any(x.then and len(x.then.dims) != found.ndim for x in case.steps[-1:]):
        return None
    old = case.upstream
    if old is None or (old.array.shape, old.array.dtype) == (found.shape, found.dtype):
        return case
    placing = old.placing if old.array.ndim == found.ndim else Placing.whole(found.ndim)
    return replace(case, upstream=Operand(values.upstream(found.shape, found.dtype), placing))


def _cuts_fit(case: Case) -> bool:
    """A strided cut is drawn only where it divides, and must stay so."""
    if not FRAMEWORKS[case.against].rich_layouts:
        return True
    for x in case.operands.values():
        plain = x.placing.unstrided(case.mesh).dims
        for size, cuts, usual in zip(x.array.shape, x.placing.dims, plain):
            if cuts != usual and size % math.prod(c.parts * case.mesh.shape[c.axis] for c in cuts):
                return False
    return True


def _fewer_steps(case: Case, result: Result) -> Iterator[Case]:
    if any(step.earlier for step in case.steps):
        yield replace(case, steps=tuple(replace(step, earlier="") for step in case.steps))
    if case.upstream:
        yield replace(case, upstream=None)
    for count in range(1, len(case.steps)):
        yield replace(case, steps=case.steps[:count])
    for count in reversed(range(1, len(case.steps))):
        if (value := result(case.prefix(count))) is not None:
            for placing in _likely_placings(case, count, value):
                first = Operand(value, placing, differentiated=True)
                yield replace(case, first=first, steps=case.steps[count:])
    for index, step in enumerate(case.steps):
        if step.then:
            unmoved = replace(step, then=None)
            yield replace(case, steps=(*case.steps[:index], unmoved, *case.steps[index + 1 :]))


def _likely_placings(case: Case, count: int, value: Array) -> Iterator[Placing]:
    """Where the framework may have put the result of the first steps."""
    for placing in (case.steps[count - 1].then, case.first.placing):
        if placing and len(placing.dims) == value.ndim:
            yield placing
    cuts = tuple(Strided(axis, 1) for axis in case.mesh.shape)
    for dim in range(value.ndim):
        yield Placing(tuple(cuts if d == dim else () for d in range(value.ndim)))


def _plainer_layouts(case: Case, _: Result) -> Iterator[Case]:
    yield case.with_placings(lambda x: Placing(x.dims))
    yield case.with_placings(lambda x: x.unstrided(case.mesh))
    yield case.with_placings(lambda x: x if x.reduction in ("sum", "mean") else Placing(x.dims))
    # A pending or strided operand may only have been moved to the plain cut that is at fault.
    for dim in range(case.first.array.ndim):
        yield case.with_placings(partial(_plainly_cut, mesh=case.mesh, dim=dim))


def _plainly_cut(placing: Placing, mesh: Mesh, dim: int) -> Placing:
    """If it is pending or strided, with all its axes on this dimension."""
    if dim >= len(placing.dims) or placing == Placing(placing.unstrided(mesh).dims):
        return placing
    used = {*placing.partial, *[cut.axis for cuts in placing.dims for cut in cuts]}
    cuts = tuple(Strided(axis, 1) for axis in mesh.shape if axis in used)
    return Placing(tuple(cuts if d == dim else () for d in range(len(placing.dims))))


def _fewer_ranks(case: Case, _: Result) -> Iterator[Case]:
    sizes = case.mesh.shape
    for axis in sizes if len(sizes) > 1 else ():
        smaller = Mesh({name: size for name, size in sizes.items() if name != axis})
        yield replace(case.with_placings(partial(Placing.without, axis=axis)), mesh=smaller)
    for axis, size in sizes.items():
        for fewer in range(2, min(size, 4)):
            yield replace(case, mesh=Mesh(sizes | {axis: fewer}))


def _plainer_operands(case: Case, _: Result) -> Iterator[Case]:
    for operand in case.operands.values():
        yield _with(case, operand, replace(operand, placing=Placing.whole(operand.array.ndim)))
        if operand.differentiated and len(case.differentiated) > 1:
            yield _with(case, operand, replace(operand, differentiated=False))


def _with(case: Case, old: Operand, new: Operand) -> Case:
    return case.with_operands(lambda x: new if x is old else x)


def _smaller(case: Case, _: Result) -> Iterator[Case]:
    """Cuts all dimensions of one size, and then single dimensions."""
    if any(x.then and x.then != x.then.unstrided(case.mesh) for x in case.steps):
        return
    operands = [x for x in case.operands.values() if x is not case.upstream]
    dims = [(x, dim, size) for x in operands for dim, size in enumerate(x.array.shape)]
    for size in sorted({size for _, _, size in dims}, reverse=True):
        for less in sorted({1, 2, 3, 4, size // 2} & set(range(1, size))):
            for cut in _cut(case, [(x, dim) for x, dim, own in dims if own == size], size, less):
                yield cut
                sources = [samples.with_sizes(x.source, {size: less}) for x in cut.steps]
                steps = [replace(x, source=source) for x, source in zip(cut.steps, sources)]
                yield replace(cut, steps=tuple(steps))
    if any(step.trusting for step in case.steps):
        return
    for (operand, dim, size), less in itertools.product(dims, (1, 2)):
        if less < size:
            alike = [(x, dim) for x in operands if x.array.shape == operand.array.shape]
            yield from _cut(case, alike, size, less)
            yield from _cut(case, [(operand, dim)], size, less)


def _cut(case: Case, dims: list[tuple[Operand, int]], size: int, less: int) -> Iterator[Case]:
    """The case with these dimensions cut from `size` to `less`, if it keeps one right result.

    Indices that pointed into such a dimension must still do so, and must not come to repeat.
    """
    arrays = {x: x.array for x in case.operands.values()}
    for operand, dim in dims:
        arrays[operand] = arrays[operand].take(range(less), dim)
    for operand, array in arrays.items():
        if array.dtype.kind == "i" and operand is not case.first:
            lost = (-size <= array) & (array < size) & ((array < -less) | (array >= less))
            arrays[operand] = np.asarray(np.where(lost, array % less, array), array.dtype)
            if np.unique(arrays[operand]).size < np.unique(array).size == array.size:
                return
    yield case.with_operands(lambda x: replace(x, array=arrays[x]))


def _rounder_values(case: Case, _: Result) -> Iterator[Case]:
    """Small whole numbers, with the signs and in the order of the values."""
    for operand in case.operands.values():
        if is_float(operand.array.dtype) and operand.array.size:
            own, places = np.unique(operand.array, return_inverse=True)
            counted = np.arange(len(own)) - np.count_nonzero(own <= 0) + (own > 0)
            array = np.asarray(counted[places], operand.array.dtype).reshape(operand.array.shape)
            yield _with(case, operand, replace(operand, array=array))


# What is needless to a failure must go before its cause is named.
ESSENTIAL: tuple[Edits, ...] = (_fewer_steps, _plainer_layouts, _plainer_operands)
THOROUGH: tuple[Edits, ...] = (
    _fewer_ranks,
    _plainer_operands,
    _smaller,
    _fewer_ranks,
    _rounder_values,
)
