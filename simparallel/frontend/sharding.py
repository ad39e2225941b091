"""Strategies for a stretch of a network: its edges are laid out, and its inside follows them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from simparallel.frontend.primitive import primitive_for
from simparallel.operators.shape import Identity
from simparallel.tracing.tensor import Tensor
from simparallel.tracing.tracer import Tracer


def pinned(x: Tensor, entry: Any, label: str = "") -> Any:
    """A tensor, laid out by a tuple of counts or a layout."""
    return primitive_for(Identity)().shard((entry,)).set_prim_instance_name(label)(x)


def laid_out(items: Sequence[Any], strategy: Sequence[Any], name: str) -> tuple[Any, ...]:
    if len(strategy) != len(items):
        raise ValueError(f"The {name} has {len(strategy)} entries for {len(items)} tensors.")
    return tuple(
        item if entry is None else pinned(item, entry) for item, entry in zip(items, strategy)
    )


def outputs_laid_out(output: Any, strategy: Sequence[Any] | None) -> Any:
    if strategy is None:
        return output
    if isinstance(output, tuple):
        return laid_out(output, strategy, "out_strategy")
    return laid_out((output,), strategy, "out_strategy")[0]


@contextmanager
def following(tracer: Tracer, *, unless_searched: bool = False) -> Iterator[None]:
    """Operators in the block that have no strategy take their operands' layouts."""
    nodes, start = tracer.graph.nodes, len(tracer.graph.nodes)
    yield
    if not (unless_searched and tracer.settings.mode == "auto_parallel"):
        for node in nodes[start:]:
            node.follows = True
