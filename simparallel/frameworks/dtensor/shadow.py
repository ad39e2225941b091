"""Finds the first ATen operator that is wrong, by repeating each one on whole tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor.placement_types import _MaskPartial, _StridedShard
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode


@dataclass
class _Call:
    name: str
    right: bool = False
    # Whether it should return a view, and returned a copy.
    detached: bool = False


class Shadow(TorchDispatchMode):
    """Lists one rank's operators. It only names a failure, so its tolerance can be loose."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = _dtensors((args, kwargs))
        if not given or _masked(given):
            return func(*args, **kwargs)
        whole_args, whole_kwargs = pytree.tree_map_only(DTensor, _whole, (args, kwargs))
        call = _Call(f"{func.overloadpacket}{_traits(given)}")
        self.calls.append(call)
        result = func(*args, **kwargs)
        made = _dtensors(result)
        if func.is_view and made:
            storages = [x._local_tensor.untyped_storage()._cdata for x in (given[0], made[0])]
            call.detached = storages[0] != storages[1]
        if _masked(made):
            call.right = True
        else:
            found = pytree.tree_map_only(DTensor, _whole, result)
            call.right = _agrees(found, func, whole_args, whole_kwargs)
        return result


def first_wrong(shadows: Sequence[Shadow]) -> str:
    """The first operator that is wrong on any rank, or ""."""
    # When one rank meets an error, the others may not have come as far.
    lists = [shadow.calls for shadow in shadows]
    by_turn = [[call for call in calls if call] for calls in itertools.zip_longest(*lists)]
    for calls in by_turn:
        if not all(call.right for call in calls):
            return calls[0].name
    if any(call.detached for calls in by_turn for call in calls):
        return "a view that is a copy"
    return ""


def _dtensors(tree: Any) -> list[Any]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, DTensor)]


def _masked(tensors: list[Any]) -> bool:
    """A masked sum can be reduced only once, so looking at it would spoil it."""
    return any(isinstance(p, _MaskPartial) for x in tensors for p in x.placements)


def _whole(tensor: Any) -> Any:
    with torch.no_grad():
        return tensor.full_tensor().clone()


def _traits(tensors: list[Any]) -> str:
    placements = [p for x in tensors for p in x.placements]
    if any(isinstance(p, Partial) for p in placements):
        extreme = any(getattr(p, "reduce_op", "") in ("max", "min") for p in placements)
        return " of a pending maximum or minimum" if extreme else " of a pending sum"
    return " of strided shards" if any(isinstance(p, _StridedShard) for p in placements) else ""


def _agrees(found: Any, func: Any, args: Any, kwargs: Any) -> bool:
    try:
        expected = func(*args, **kwargs)
    except RuntimeError:  # a view that the copy's strides do not allow
        return True
    if "empty" in func.__name__:
        return True
    for ours, theirs in zip(pytree.tree_leaves(found), pytree.tree_leaves(expected)):
        if isinstance(ours, int | float) and ours != theirs:
            return False
        if isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor):
            if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
                return False
            loose = (
                max(1e-5, torch.finfo(ours.dtype).eps ** 0.5) if ours.is_floating_point() else 1e-5
            )
            if not torch.allclose(ours, theirs, rtol=loose, atol=loose, equal_nan=True):
                return False
    return True
