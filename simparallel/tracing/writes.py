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
from simparallel.tracing.tensor import (
    Tensor,
    become,
    belongs_to,
    is_part,
    lift,
    take,
    written_tensor,
)
from simparallel.tracing.tracer import Tracer


def targets(op: Operator) -> Collection[int]:
    """The inputs that an operator changes."""
    return () if isinstance(op, BatchNorm) and not op.is_training else op.writes


def with_targets(name: str, written: Collection[int], args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments, in which the result of an earlier write gives way to its target."""
    items = tuple(
        written_tensor(item) if index in written and isinstance(item, Tensor) else item
        for index, item in enumerate(args)
    )
    first, *others = [x for index, x in enumerate(items) if index in written] or [None]
    if isinstance(first, Tensor) and any(x is first for x in others):
        what = repr(first.name) if isinstance(first, Parameter) else "one tensor"
        raise ValueError(f"{name} would write {what} twice, as two inputs.")
    return items


def follow_write(tracer: Tracer | None, stand_in: Tensor, found: Tensor) -> None:
    """Let the result of an earlier write, which stood for the target, show this write too."""
    if tracer is None:
        take(stand_in, found)
    elif belongs_to(stand_in, tracer):
        become(stand_in, lift(found, tracer), tracer)


def _require_whole(writer: object, operand: int, target: Any) -> None:
    if isinstance(target, Tensor) and is_part(target):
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
        isinstance(target, Tensor) and not belongs_to(target, tracer)
    ):
        raise TypeError(f"{refusal}: a constant keeps its values from step to step.")
    # An input goes back to its caller, so any result that is used will do.
    kept = node.outputs if tracer.returns(node.inputs[operand]) else (value,)
    tracer.require_use(kept, f"{refusal} unless the result is used.")
    if isinstance(target, Tensor):
        become(target, value, tracer)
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
        take(args[operand], stand_in)  # for a Parameter, this counts as setting its data
    return found
