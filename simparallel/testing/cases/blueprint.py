"""A generated network as data: its tensors, its operators and how it is trained."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from simparallel.frontend.layouts import Layout
from simparallel.host.types import Array
from simparallel.operators import Operator
from simparallel.operators.base import Domain
from simparallel.planner.rulebook import Strategy
from simparallel.testing.cases.training import Training


class Operand(NamedTuple):
    """An "input", a "weight" or a "state", which is a parameter that is not trained."""

    name: str
    kind: str
    array: Array
    domain: Domain
    # The functions that the drawn array went through, each with its further arguments.
    edits: tuple[tuple[Callable[..., Array], tuple[Any, ...]], ...] = ()

    def edited(self, edit: Callable[..., Array], *arguments: Any) -> Operand:
        edits = (*self.edits, (edit, arguments))
        return self._replace(array=edit(self.array, *arguments), edits=edits)


class Matrix(NamedTuple):
    """A strategy as layouts: a device matrix with named axes, and each tensor's map onto it."""

    sizes: tuple[int, ...]
    names: tuple[str, ...]
    maps: tuple[tuple[Any, ...], ...]

    def layouts(self) -> tuple[Any, ...]:
        return tuple([Layout(self.sizes, self.names)(*entries) for entries in self.maps])


class Step(NamedTuple):
    """One operator. Its inputs are the names of tensors, or numbers."""

    name: str
    op: Operator
    inputs: tuple[str | float, ...]
    outputs: tuple[str, ...]
    strategy: Strategy | None = None
    out_strategy: Strategy | None = None
    stage: int | None = None
    matrix: Matrix | None = None


@dataclass(frozen=True, eq=False)
class Blueprint:
    """`seed` draws the operands, and the upstream gradients of a check."""

    seed: int
    operands: tuple[Operand, ...]
    steps: tuple[Step, ...]
    outputs: tuple[str, ...]
    training: Training
