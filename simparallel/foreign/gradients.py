"""Refuses the gradients that check_spmd would otherwise leave unchecked."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from simparallel.dtypes import is_float
from simparallel.errors import Unsupported
from simparallel.tracing.parameter import Parameter
from simparallel.tracing.tensor import Tensor


def refuse_torch_gradients(item: Any, what: str) -> None:
    """Torch's tensors become NumPy arrays here, and their autograd would be lost on the way."""
    for part in _parts(item):
        if hasattr(part, "grad_fn") and part.requires_grad:
            raise Unsupported(
                f"{what} has a torch tensor that requires a gradient, and check_spmd does not "
                "support torch's autograd. To check gradients use simparallel's Tensors, or give "
                "each rank's .grad to assert_shards. To check values alone, detach() it."
            )


def refuse_torch_modules(function: Any, what: str) -> None:
    """A module, or a method of one, brings parameters that no input shows."""
    owner = getattr(function, "__self__", function)
    if hasattr(owner, "named_parameters") and not isinstance(owner, type):
        refuse_torch_gradients(dict(owner.named_parameters()), what)


def refuse_nested_tensors(item: Any, what: str) -> None:
    """Only a Tensor that is an input of its own has a layout, and so a gradient to compare."""
    if isinstance(item, Tensor):
        return
    for part in _parts(item):
        frozen = isinstance(part, Parameter) and not part.requires_grad
        if isinstance(part, Tensor) and is_float(part.dtype) and not frozen:
            raise Unsupported(
                f"{what} is a {type(item).__name__} that holds Tensors, whose gradients would go "
                "unchecked. Pass each as an input of its own."
            )


def _parts(item: Any) -> Iterator[Any]:
    """An item and all that it holds, in containers and in attributes."""
    seen, pending = set(), [item]
    while pending:
        part = pending.pop()
        if id(part) in seen or isinstance(part, type | ModuleType | int | float | str):
            continue
        seen.add(id(part))
        yield part
        if isinstance(part, Mapping):
            pending += part.values()
        elif isinstance(part, tuple | list | set | frozenset | deque):
            pending += part
        elif dataclasses.is_dataclass(part):
            pending += [getattr(part, field.name, None) for field in dataclasses.fields(part)]
        elif not hasattr(part, "shape"):
            pending += getattr(part, "__dict__", {}).values()
