"""A case: a chain of a framework's calls, as source text, with its operands and their layouts.

It holds nothing of the framework, so it can travel between processes and be edited in any.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from string import Template
from typing import Any

from simparallel.host.types import Array
from simparallel.layout import Layout
from simparallel.layout.mesh import Mesh, Strided


@dataclass(frozen=True)
class Placing:
    """A layout apart from its mesh, so that the mesh can shrink. See `Mesh.layout`."""

    dims: tuple[tuple[Strided, ...], ...]
    partial: tuple[str, ...] = ()
    reduction: str = "sum"

    @classmethod
    def whole(cls, ndim: int) -> Placing:
        return cls(((),) * ndim)

    def on(self, mesh: Mesh) -> Layout:
        reduction = self.reduction if self.partial else "sum"
        return mesh.layout(*self.dims, partial=self.partial, reduction=reduction, split="nested")

    def without(self, axis: str) -> Placing:
        dims = tuple(tuple(cut for cut in cuts if cut.axis != axis) for cuts in self.dims)
        return replace(self, dims=dims, partial=tuple(x for x in self.partial if x != axis))

    def unstrided(self, mesh: Mesh) -> Placing:
        """With plain cuts, in the order of the mesh's axes."""
        dims = []
        for cuts in self.dims:
            used = {cut.axis for cut in cuts}
            dims.append(tuple(Strided(axis, 1) for axis in mesh.shape if axis in used))
        return replace(self, dims=tuple(dims))


@dataclass(frozen=True, eq=False)
class Operand:
    array: Array
    placing: Placing
    differentiated: bool = False


@dataclass(frozen=True)
class Step:
    """A statement that assigns `y`. In its `source`, `$t0` is the value so far, and `$t1`, `$t2`
    and so on are its `operands`. The result is `then` moved to another layout, if one is given.

    An `earlier` call comes first and is thrown away, so that a stale entry in a cache shows.
    If the operator is `trusting`, it does not check that its operands' sizes agree, so sizes that
    are equal must stay so.
    """

    operator: str
    source: str
    operands: tuple[Operand, ...] = ()
    then: Placing | None = None
    in_place: bool = False
    earlier: str = ""
    trusting: bool = False


@dataclass(frozen=True)
class Origin:
    """A function of the user's is `name` in `module`, which is found from `folder`."""

    folder: str
    module: str
    name: str


@dataclass(frozen=True, repr=False)
class Case:
    """Its results are the last step's value and, given an `upstream` one, the gradients."""

    against: str
    mesh: Mesh
    first: Operand
    steps: tuple[Step, ...]
    upstream: Operand | None = None
    origin: Origin | None = None

    @property
    def operands(self) -> dict[str, Operand]:
        """By the names that they have in the source."""
        listed = [self.first, *[operand for step in self.steps for operand in step.operands]]
        named = {f"x{index}": operand for index, operand in enumerate(listed)}
        return named | {"g": self.upstream} if self.upstream else named

    @property
    def operators(self) -> str:
        return " then ".join(dict.fromkeys(step.operator for step in self.steps))

    @property
    def differentiated(self) -> list[str]:
        return [name for name, x in self.operands.items() if self.upstream and x.differentiated]

    def statements(self) -> Iterator[tuple[str, Step]]:
        """Each step's source, with the operands' names filled in."""
        running, used = "x0", 1
        for step in self.steps:
            names = [running, *[f"x{used + index}" for index in range(len(step.operands))]]
            fields = {f"t{index}": name for index, name in enumerate(names)}
            source = f"{step.earlier}; {step.source}" if step.earlier else step.source
            yield Template(source).substitute(fields), step
            running, used = "y", used + len(step.operands)

    def prefix(self, count: int) -> Case:
        """The forward pass of the first steps."""
        return replace(self, steps=self.steps[:count], upstream=None)

    def with_operands(self, change: Callable[[Operand], Operand]) -> Case:
        steps = [replace(x, operands=tuple(map(change, x.operands))) for x in self.steps]
        upstream = self.upstream and change(self.upstream)
        return replace(self, first=change(self.first), steps=tuple(steps), upstream=upstream)

    def with_placings(self, change: Callable[[Placing], Placing]) -> Case:
        steps = tuple(replace(x, then=x.then and change(x.then)) for x in self.steps)
        moved = replace(self, steps=steps)
        return moved.with_operands(lambda x: replace(x, placing=change(x.placing)))

    def arguments(self) -> str:
        """The calls, and each operand's dtype, shape and layout."""
        calls = []
        for statement, step in self.statements():
            calls.append(
                f"{statement}, moved to {self._show(step.then)}" if step.then else statement
            )
        operands = [
            f"{name}: {x.array.dtype}{list(x.array.shape)} in {self._show(x.placing)}"
            for name, x in self.operands.items()
        ]
        return f"{'; '.join(calls)} on {self.mesh}, with {', '.join(operands)}"

    def _show(self, placing: Placing) -> str:
        return (
            str(placing.on(self.mesh)).replace(", split='nested'", "").replace("split='nested'", "")
        )

    def __repr__(self) -> str:
        return f"<{self.against} case: {self.arguments()}>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Hypothesis would otherwise print every field."""
        printer.text(repr(self))
