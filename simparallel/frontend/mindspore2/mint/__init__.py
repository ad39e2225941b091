"""`mindspore.mint`: functions with PyTorch's signatures, made of the operators that exist."""

from __future__ import annotations

from typing import Any

from simparallel.frontend.mindspore2.mint import arithmetic, making, reductions, shapes, tabled

_FUNCTIONS = tabled.FUNCTIONS | {
    name: getattr(module, name)
    for module in (arithmetic, making, reductions, shapes)
    for name in module.__all__
}
__all__ = list(_FUNCTIONS)


def __getattr__(name: str) -> Any:
    if name not in _FUNCTIONS:
        raise AttributeError(name)
    return _FUNCTIONS[name]
