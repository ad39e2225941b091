"""Works out which memory a torch function reads and writes, while calls are in flight."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from simparallel.torch import flights, memory

# They give no tensor, yet read the values.
_EXPORTS = re.compile(
    "item|tolist|numpy|equal|allclose|is_nonzero|backward|"
    "__(array|bool|complex|contains|float|format|index|int|reduce_ex|repr)__"
)
_IN_PLACE = re.compile(r".*[^_]_|__i(add|and|div|floordiv|mod|mul|or|pow|sub|xor)__")
# They end in an underscore, and leave the values alone.
_HARMLESS = {"requires_grad_", "detach_", "squeeze_", "unsqueeze_", "t_", "transpose_"}


def inspect_call(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
) -> None:
    """Report a call that has used the values of a buffer in flight. A view of one is no use."""
    name = getattr(function, "__name__", "")
    if name in _HARMLESS or name == "__get__" or not flights.guarded:
        return
    if "distributed" in (getattr(function, "__module__", "") or ""):
        return
    with torch._C.DisableTorchFunction():
        read, written = list(_tensors((args, list(kwargs.values())))), []
        if name == "__setitem__":
            read, written = list(_tensors(args[1:])), [args[0][args[1]]]
            if not _alias(written[0], args[0]):  # an index tensor: the seal shows where it wrote
                written = []
        elif _IN_PLACE.fullmatch(name):
            written = list(_tensors(args[:1]))
        elif kwargs.get("out") is not None:
            written = list(_tensors(kwargs["out"]))
        elif (
            not _EXPORTS.fullmatch(name) and not _computes(name, read, result)
        ) or name == "__getitem__":
            return
        for tensor in written:
            flights.touch(memory.words(tensor), name, writes=True)
        for tensor in read:
            flights.touch(memory.words(tensor), name, writes=False)


def _computes(name: str, operands: list[Tensor], result: Any) -> bool:
    if name.endswith(("_like", "_as")) or name.startswith("new"):
        return False
    outputs = list(_tensors(result))
    return any(not any(_alias(x, operand) for operand in operands) for x in outputs)


def _alias(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def _tensors(item: Any) -> Iterator[Tensor]:
    """The tensors in nested lists whose memory can be seen."""
    if isinstance(item, list | tuple):
        for part in item:
            yield from _tensors(part)
    elif type(item) in (Tensor, torch.nn.Parameter) and item.is_cpu and torch._C._has_storage(item):
        yield item
