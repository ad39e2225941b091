"""A write to a tensor that is no Parameter takes effect, or is refused."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from simparallel.errors import Unsupported
from simparallel.graph import Value
from simparallel.operators import Operator
from simparallel.operators.batch_norm import BatchNorm
from simparallel.tracing.parameter import Parameter
from simparallel.tracing.tensor import Tensor
from simparallel.tracing.tracer import Tracer

# The operators whose result a user may take for the operand's own elements.
_VIEWS = """
    DiagPart EmbeddingLookup ExpandDims Flatten Gather GatherD GatherNd Identity Reshape ReverseV2
    Slice SparseGatherV2 Split Squeeze StopGradient StridedSlice Transpose Unstack
"""
VIEWS = frozenset(_VIEWS.split())


def targets(op: Operator) -> Collection[int]:
    """The inputs that an operator changes."""
    return () if isinstance(op, BatchNorm) and not op.is_training else op.writes


def mark_views(source: Any, found: Any) -> None:
    """Remember that results are views of a parameter, if `source` is one or is such a view."""
    if isinstance(source, Tensor) and (
        source._is_part or any(isinstance(x, Parameter) for x in (source, source._written_to))
    ):
        for view in found if isinstance(found, tuple) else (found,):
            view._is_part = True


def _require_whole(writer: object, operand: int, target: Any) -> None:
    if isinstance(target, Tensor) and target._is_part:
        raise Unsupported(
            f"{writer} writes to its input {operand}, which is a slice or a view of another "
            "tensor, and that tensor would not change. Write to the whole, as ops.ScatterUpdate "
            "does."
        )


def write_traced(tracer: Tracer, operand: int, target: Any, value: Value) -> None:
    """Later reads of a tensor of this step see the write. Any other tensor would lose it."""
    node = value.node
    assert node is not None
    _require_whole(node, operand, target)
    refusal = f"{node} writes to its input {operand}, which must be a {tracer.state_class}"
    if isinstance(target, np.ndarray) or (
        isinstance(target, Tensor) and not target._belongs_to(tracer)
    ):
        raise TypeError(f"{refusal}: a constant keeps its values from step to step.")
    # An input goes back to its caller, so any result that is used will do.
    kept = node.outputs if tracer.returns(node.inputs[operand]) else (value,)
    tracer.require_use(kept, f"{refusal} unless the result is used.")
    if isinstance(target, Tensor):
        target._become(value, tracer)
        tracer.calls.clear()  # a gradient must not reuse a call on the old values


def write_eagerly(
    name: str, written: Collection[int], args: tuple[Any, ...], run: Callable[..., Any]
) -> Any:
    """`run(*args)` outside any trace, after which the written tensors hold their new values."""
    stand_ins = {}
    for operand, target in enumerate(args):
        if operand in written and isinstance(target, np.ndarray):
            raise TypeError(f"{name} writes to its input {operand}, which must be a Tensor.")
        if operand in written and isinstance(target, Tensor):
            _require_whole(name, operand, target)
            own = isinstance(target, Parameter)
            stand_ins[operand] = target if own else Parameter(target, f"target {operand}")
    found = run(*[stand_ins.get(operand, item) for operand, item in enumerate(args)])
    for operand, stand_in in stand_ins.items():
        args[operand]._take(stand_in)  # for a Parameter, this counts as setting its data
    return found
