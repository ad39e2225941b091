"""What one call of check_spmd is asked to compare."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from simparallel.dtypes import DType
from simparallel.frontend.cell import Cell
from simparallel.frontend.nn.optim import Optimizer
from simparallel.host.types import Array
from simparallel.layout import Layout
from simparallel.sharded.conversion import read_only
from simparallel.tracing.comm import Comm
from simparallel.tracing.parameter import Parameter
from simparallel.tracing.tensor import Tensor


class Key(NamedTuple):
    """A result: an "output", a "gradient", or the "state" that a step leaves."""

    step: int
    role: str
    name: Any


class Operand(NamedTuple):
    """An input or a Cell's parameter. `source` is the object that the caller gave."""

    name: str
    source: Any
    array: Array
    dtype: DType
    layout: Layout


def settled(layout: Layout) -> Layout:
    """The layout of a value's gradient: each term of a pending sum has the whole of it."""
    return dataclasses.replace(layout, partial=(), reduction="sum")


def outputs_of(found: Any) -> dict[Any, Any]:
    """A function's outputs, by position or by key."""
    if isinstance(found, Mapping):
        return dict(found)
    return dict(enumerate(found)) if isinstance(found, tuple | list) else {0: found}


@dataclasses.dataclass(frozen=True)
class Problem:
    """`arguments` are Operands, or things that are passed as they are.

    `out_layout(name, count, ndim)` is the layout of one of the reference's `count` outputs.
    """

    reference: Any
    function: Any
    arguments: Sequence[Any]
    parameters: Sequence[Operand]
    out_layout: Callable[[Any, int, int], Layout]
    seed: int
    steps: int
    optimizer: Callable[[list[Parameter]], Optimizer] | None
    sync: Callable[[Comm, dict[str, Tensor]], Mapping[str, Tensor]] | None

    @cached_property
    def operands(self) -> list[Operand]:
        return [x for x in (*self.arguments, *self.parameters) if isinstance(x, Operand)]

    @cached_property
    def cells(self) -> bool:
        return isinstance(self.reference, Cell) or _is_cell(self.function)

    @cached_property
    def traced(self) -> bool:
        return self.cells or any(isinstance(x.source, Tensor) for x in self.operands)

    def bound(self, items: Mapping[str, Any]) -> list[Any]:
        return [items[x.name] if isinstance(x, Operand) else read_only(x) for x in self.arguments]


def _is_cell(item: Any) -> bool:
    return isinstance(item, Cell) or (isinstance(item, type) and issubclass(item, Cell))
