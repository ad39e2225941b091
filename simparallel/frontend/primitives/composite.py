"""Functions of functions. A trace runs them as plain Python."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from simparallel.errors import Unsupported
from simparallel.tracing.tensor import Tensor

__all__ = ["HyperMap", "Map", "MultitypeFuncGraph", "constexpr", "ms_function"]

Function = Callable[..., Any]

_TYPES: dict[str, Callable[[Any], bool]] = {
    "Tensor": lambda x: isinstance(x, Tensor | np.ndarray),
    "Number": lambda x: isinstance(x, int | float | np.number),
    "Bool": lambda x: isinstance(x, bool),
    "Int": lambda x: isinstance(x, int | np.integer) and not isinstance(x, bool),
    "Float": lambda x: isinstance(x, float | np.floating),
    "String": lambda x: isinstance(x, str),
    "Tuple": lambda x: isinstance(x, tuple),
    "List": lambda x: isinstance(x, list),
    "Dictionary": lambda x: isinstance(x, dict),
    "None": lambda x: x is None,
    "Function": callable,
    # Gradients are always dense here, so these overloads are never chosen.
    "RowTensor": lambda x: False,
    "COOTensor": lambda x: False,
    "CSRTensor": lambda x: False,
}


class MultitypeFuncGraph:
    """An overloaded function. A call runs the first overload that its arguments' types fit."""

    def __init__(self, name: str, read_value: bool = False) -> None:
        self.name = name
        self._overloads: list[tuple[tuple[str, ...], Function]] = []

    def register(self, *type_names: str) -> Callable[[Function], Function]:
        """A decorator that adds an overload for types such as "Tensor", "Number" and "Bool"."""
        for name in type_names:
            if name not in _TYPES:
                raise Unsupported(f"The type {name!r} is not one of {', '.join(_TYPES)}.")

        def add(function: Function) -> Function:
            self._overloads.append((type_names, function))
            return function

        return add

    def __call__(self, *args: Any) -> Any:
        for names, function in self._overloads:
            if len(names) == len(args) and all(_TYPES[n](x) for n, x in zip(names, args)):
                return function(*args)
        given = ", ".join(type(x).__name__ for x in args)
        known = [names for names, _ in self._overloads]
        raise ValueError(f"{self.name} has no overload for ({given}). It has {known}.")


class Map:
    """Applies a function to the items of sequences of one length, first to last or in `reverse`.

    The function is given to the constructor, or as the call's first argument.
    """

    def __init__(self, ops: Function | None = None, reverse: bool = False) -> None:
        self.ops, self.reverse = ops, reverse

    def __call__(self, *args: Any) -> Any:
        function, *rest = args if self.ops is None else (self.ops, *args)
        return self._over(function, *rest)

    def _over(self, function: Function, *sequences: Any) -> Any:
        sizes = [len(x) if isinstance(x, tuple | list) else type(x).__name__ for x in sequences]
        if len(set(sizes)) != 1 or isinstance(sizes[0], str):
            raise ValueError(f"{type(self).__name__} needs sequences of one length, not {sizes}.")
        step = -1 if self.reverse else 1
        results = [self._item(function, *items) for items in list(zip(*sequences))[::step]][::step]
        return results if isinstance(sequences[0], list) else tuple(results)

    def _item(self, function: Function, *items: Any) -> Any:
        return function(*items)


class HyperMap(Map):
    """`Map`, which also descends into nested sequences."""

    def _over(self, function: Function, *items: Any) -> Any:
        if any(isinstance(x, tuple | list) for x in items):
            return super()._over(function, *items)
        return function(*items)

    _item = _over


def constexpr(
    fn: Function | None = None,
    get_instance: bool = True,
    name: str | None = None,
    reuse_result: bool = True,
) -> Any:
    """Marks a function of constants, which a trace evaluates like any other Python."""
    if fn is None:
        return functools.partial(constexpr, get_instance=get_instance)
    return fn if get_instance else lambda: fn


def ms_function(
    fn: Function | None = None, obj: Any = None, input_signature: Any = None, hash_args: Any = None
) -> Any:
    """Marks a function for compilation. A trace takes in every function, so it stays as it is."""
    return ms_function if fn is None else fn
