"""Draws a case: a mesh, a chain of operators, layouts for the operands, and a backward pass."""

from __future__ import annotations

import contextlib
import difflib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from simparallel.arguments import require_positive
from simparallel.dtypes import is_float
from simparallel.frameworks import values
from simparallel.frameworks.case import Case, Operand, Origin, Placing
from simparallel.frameworks.framework import FRAMEWORKS, Catalogue
from simparallel.host.types import Array, Shape
from simparallel.layout.mesh import Mesh, Strided
from simparallel.testing.cases import layouts
from simparallel.testing.cases.draws import Source

DEVICES = (2, 2, 2, 2, 2, 2, 2, 3, 3, 3, 4, 4, 4, 4, 4, 6)
# The numbers of operators in a case of each kind.
LENGTHS = {"operator": (1,), "network": (2, 2, 3), None: (1, 1, 1, 1, 1, 1, 2, 2, 3)}
# The operators that are tried for a case, and the calls that are tried for an operator.
_NAMES, _ATTEMPTS = 4, 8
_MOST_ELEMENTS = 2000


class Invalid(Exception):
    """No variation of an operator was accepted, even without sharding."""


@dataclass(frozen=True)
class Scope:
    """What to draw from. Where a field is None, it is drawn too."""

    against: str
    operators: tuple[str, ...] | None = None
    kind: str | None = None
    devices: int | None = None
    dtype: Any = None
    origin: Origin | None = None

    def __post_init__(self) -> None:
        if self.devices is not None:
            require_positive(devices=self.devices)
        if self.devices == 1:
            raise ValueError("devices must be at least 2: on one device nothing is sharded.")


def selected(catalogue: Catalogue, wanted: Sequence[str] | None) -> Sequence[str]:
    """The catalogue's names for those that are wanted, which may leave out their modules."""
    names = catalogue.names()
    if wanted is None:
        return names
    if not wanted:
        raise ValueError("Name at least one operator.")
    known, found = dict.fromkeys(names), []
    for word in wanted:
        matches = [word] if word in known else [x for x in known if x.endswith(f".{word}")]
        if not matches:
            near = difflib.get_close_matches(word, {x.rpartition(".")[2] for x in known}, 3)
            hint = f" Did you mean {' or '.join(near)}?" if near else ""
            raise ValueError(f"There is no operator named {word!r}.{hint}")
        found += matches
    return found


def draw_case(draw: Source, scope: Scope, catalogue: Catalogue) -> Case:
    """Raises Invalid."""
    names = selected(catalogue, scope.operators)
    mesh = layouts.mesh(draw, scope.devices or draw.choice(DEVICES), 3, permuted=False)
    dtype = scope.dtype or draw.choice([np.float64] * 13 + [np.int64] * 2 + [np.bool_])
    chain = _Chain(draw, scope, catalogue, mesh)
    for _ in range(_NAMES):
        name = draw.choice(names)
        if chain.extend(name, dtype) or (not scope.dtype and chain.extend(name, np.float64)):
            break
    else:
        raise Invalid(name)
    for _ in range(draw.choice(LENGTHS[scope.kind]) - 1):
        # Ties among integers cannot be told by disturbing them, so a chain ends there.
        if is_float(chain.value.dtype):
            chain.extend(draw.choice(names), chain.value.dtype)
    if is_float(chain.value.dtype) and not draw.one_in(3):
        chain.differentiate()
    return chain.placed()


class _Chain:
    """A case as it grows. `value` is like the result of its last step."""

    case: Case
    value: Array

    def __init__(self, draw: Source, scope: Scope, catalogue: Catalogue, mesh: Mesh) -> None:
        self.draw, self.scope, self.catalogue, self.mesh = draw, scope, catalogue, mesh
        self.framework = FRAMEWORKS[scope.against]
        self._shapes: list[Shape] = []

    def extend(self, name: str, dtype: Any) -> bool:
        """Add a step, unless no attempt at one is valid."""
        draw, scope = self.draw, self.scope
        for _ in range(_ATTEMPTS):
            try:
                array, step = self.catalogue.step(
                    draw, name, self.value if self._shapes else None, dtype
                )
            except Invalid:
                continue
            if self._shapes:
                case = replace(self.case, steps=(*self.case.steps, step))
            else:
                first = Operand(array, Placing.whole(array.ndim))
                case = Case(scope.against, self.mesh, first, (step,), origin=scope.origin)
            given = self.value if self._shapes else array
            if outputs := [x for x in self._outputs(case).items() if _holds(x[1].dtype, given)]:
                suffix, self.value = draw.choice(outputs)
                picked = replace(step, source=step.source + suffix)
                self.case = replace(case, steps=(*case.steps[:-1], picked))
                self._shapes.append(self.value.shape)
                return True
        return False

    def _outputs(self, case: Case) -> dict[str, Array]:
        """Those that are worth checking."""
        if any(x.array.size > _MOST_ELEMENTS for x in case.operands.values()):
            return {}
        with contextlib.suppress(Exception):  # whatever the framework raises for bad arguments
            return {
                suffix: x
                for suffix, x in self.framework.runner().outputs(case).items()
                if 0 < x.size <= _MOST_ELEMENTS and np.isfinite(x).all()
            }
        return {}

    def differentiate(self) -> None:
        """Ask for the gradients of all floats or else of the first, if the operators have them."""
        shape, dtype = self.value.shape, self.value.dtype
        upstream = Operand(values.upstream(shape, dtype), Placing.whole(len(shape)))
        every = self.case.with_operands(
            lambda x: replace(x, differentiated=is_float(x.array.dtype))
        )
        for case in (every, replace(self.case, first=every.first)):
            case = replace(case, upstream=upstream)
            if case.differentiated and self._outputs(case):
                self.case = case
                return

    def placed(self) -> Case:
        draw, case = self.draw, self.case
        lead = self._placing(case.first.array, split=len(case.operands) == 1 or not draw.one_in(4))
        if (disputed := _disputed_dims(case)) and not draw.one_in(3):
            lead = _cut_along(lead, draw.choice(disputed), draw.choice(list(self.mesh.shape)))
            lead = lead.unstrided(self.mesh)

        def place(operand: Operand) -> Operand:
            array = operand.array
            alike = array.ndim == len(lead.dims) and array.dtype.kind == case.first.array.dtype.kind
            if operand is case.first or (
                alike and array.shape == case.first.array.shape and draw.one_in(3)
            ):
                return replace(operand, placing=lead)
            if array.ndim == len(lead.dims) and draw.one_in(3):
                return replace(operand, placing=Placing(lead.unstrided(self.mesh).dims))
            return replace(operand, placing=self._placing(array, split=draw.one_in(2)))

        case, steps = case.with_operands(place), []
        for step, shape in zip(case.steps, self._shapes):
            moved = draw.one_in(8 if self.framework.rich_layouts else 2)
            then = Placing(self._placing(np.empty(shape), split=False).dims) if moved else None
            steps.append(replace(step, then=then))
        return replace(case, steps=tuple(steps))

    def _placing(self, array: Array, *, split: bool) -> Placing:
        """With `split`, seldom one that only copies."""
        draw, mesh, rich = self.draw, self.mesh, self.framework.rich_layouts
        pending = rich and draw.one_in(2)
        for _ in range(3 if split else 1):
            layout = layouts.layout(draw, mesh, array.ndim, array.shape, "nested", partial=pending)
            if layout.copies < mesh.size:
                break
        names = {axis: name for name, axis in mesh.axes.items()}
        dims = []
        for size, axes in zip(array.shape, layout.dims):
            cuts = [Strided(names[axis], 1) for axis in axes]
            ways = math.prod(axis.size for axis in axes)
            if rich and size % ways:
                cuts.sort(key=lambda cut: -mesh.axes[cut.axis].stride)  # DTensor's own order
            elif rich and len(cuts) == 1 and size > ways and draw.one_in(3):
                parts = [n for n in range(2, size // ways + 1) if size % (n * ways) == 0]
                cuts = [Strided(cuts[0].axis, draw.choice(parts))]
            dims.append(tuple(cuts))
        partial = tuple(names[axis] for axis in layout.partial)
        return Placing(tuple(dims), partial, draw.choice(_reductions(array)) if partial else "sum")


def _holds(dtype: Any, given: Array) -> bool:
    """A float that an integer type cannot hold is cast to what the processor likes."""
    if dtype.kind not in "iu" or not is_float(given.dtype):
        return True
    limits, wide = np.iinfo(dtype), given.astype(float)
    return not np.any(np.isfinite(wide) & ((wide < limits.min) | (wide > limits.max)))


def _disputed_dims(case: Case) -> list[int]:
    """Where the first step's operands have different sizes, their shards do not line up."""
    own = case.first.array.shape
    shapes = [x.array.shape for x in case.steps[0].operands if x.array.ndim == len(own)]
    return [dim for dim, size in enumerate(own) if any(shape[dim] != size for shape in shapes)]


def _cut_along(placing: Placing, dim: int, axis: str) -> Placing:
    rest = placing.without(axis)
    dims = [(*cuts, Strided(axis, 1)) if d == dim else cuts for d, cuts in enumerate(rest.dims)]
    return replace(rest, dims=tuple(dims))


def _reductions(array: Array) -> tuple[str, ...]:
    if array.dtype.kind == "b":
        return ("max", "min")
    return ("sum", "sum", "max", "min", "mean") if is_float(array.dtype) else ("sum", "max", "min")
