"""Primitives through which data enters and leaves a step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from simparallel.arguments import one_of
from simparallel.dtypes import checked
from simparallel.errors import Unsupported
from simparallel.frontend.primitive import Primitive
from simparallel.graph import Result, Spec
from simparallel.operators.base import int_tuple
from simparallel.operators.shape import Fill
from simparallel.tracing.tensor import Tensor, lift, traced
from simparallel.tracing.tracer import Tracer

__all__ = ["GetNext", "Print", "_VirtualDataset"]


class _VirtualDataset(Primitive):
    """Marks where the dataset enters. Inputs arrive split anyway, so it returns its arguments."""

    # Whether the ranks that get the same slice of a dataset_strategy are neighbours.
    repeats_on_right = False

    def __init__(self) -> None:
        """Its one attribute is added: "repeat_dim_direct"."""

    def add_prim_attr(self, name: str, value: Any) -> Any:
        if name != "repeat_dim_direct":
            return super().add_prim_attr(name, value)
        one_of(name, value, ("left", "right"))
        self.repeats_on_right = value == "right"
        return self

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:  # type: ignore[override]
        return inputs


class GetNext(Primitive):
    """Inputs of these dtypes and global shapes, which arrive split as any others do.

    No queue stands behind it: its network can be planned, and checked on random data.
    """

    def __init__(
        self, types: Sequence[Any], shapes: Sequence[Any], output_num: int, shared_name: str
    ) -> None:
        if not len(types) == len(shapes) == output_num:
            raise ValueError(f"GetNext needs {output_num} types and as many shapes.")
        self._specs = [Spec(int_tuple(s, "A shape"), checked(t)) for s, t in zip(shapes, types)]

    def _trace(self, tracer: Tracer) -> tuple[Tensor, ...]:  # type: ignore[override]
        graph = tracer.graph
        values = [
            graph.leaf("input", f"GetNext {len(graph.leaves)}", spec, _no_queue)
            for spec in self._specs
        ]
        return tuple(traced(value, tracer) for value in values)


def _no_queue() -> Any:
    raise Unsupported("GetNext has no queue to read from. Pass the data as inputs.")


class Print(Primitive):
    """Prints each argument on a line when a step has run: tensors whole, and once for all ranks."""

    def __init__(self) -> None:
        """It has no attributes."""

    def _trace(self, tracer: Tracer, *items: Any) -> None:  # type: ignore[override]
        results = tracer.graph.results
        for item in items:
            # The key is a position and the text to print; without one the value is printed.
            if isinstance(item, Tensor):
                results.append(Result("print", (len(results), None), lift(item, tracer)))
            else:
                results.append(Result("print", (len(results), str(item)), Fill()()))
