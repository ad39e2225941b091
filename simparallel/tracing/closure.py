"""Tells when a Python function is sure to trace as it did before.

That is so if all that its code can reach is known, and is unchanged. Whatever might act or change
unseen, such as NumPy, `print` or an import, makes it unknown.
"""

from __future__ import annotations

import builtins
import dataclasses
import dis
import functools
import numbers
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from simparallel.tracing.parameter import Parameter
from simparallel.tracing.recipes import Initializer
from simparallel.tracing.snapshot import RECORDS
from simparallel.tracing.tensor import Tensor, edition

_PLAIN = (numbers.Number, str, bytes, range, slice, np.dtype, type(None), type(...))
_PACKAGES = ("simparallel", "mindspore", "math")
_PURE_NAMES = """
    AssertionError RuntimeError TypeError ValueError abs all any bool dict divmod enumerate filter
    float int isinstance len list map max min object range reversed round sorted sum super tuple zip
"""
_PURE = frozenset([id(getattr(builtins, name)) for name in _PURE_NAMES.split()])
# What a class has that a trace does not run.
_INERT = frozenset(["__init__", "__dict__", "__weakref__", "__annotations__", "__doc__"])
_UNBOUND = object()
# What a tensor has without a user's doing.
_TENSOR_FIELDS = frozenset([*dir(Parameter), *vars(Parameter(0.0))])


class _Unknown(Exception):
    """Something is within reach whose behaviour cannot be watched."""


def reach(root: Any) -> list[Any] | None:
    """Everything that calling `root` can read, in a fixed order. None if that is unknown."""
    found, pending, seen = [], [root], set()
    try:
        while pending:
            found.append(item := pending.pop())
            if not isinstance(item, _PLAIN) and id(item) not in seen:
                seen.add(id(item))
                pending += _inside(item)
    except _Unknown:
        return None
    return found[1:]


def same(first: list[Any] | None, second: list[Any] | None) -> bool:
    """Whether two results of `reach` are known, and hold the same."""
    if first is None or second is None or len(first) != len(second):
        return False
    return all(
        a is b or (type(a) is type(b) and isinstance(a, _PLAIN) and repr(a) == repr(b))
        for a, b in zip(first, second)
    )


def effects(reached: list[Any] | None) -> tuple[Any, ...]:
    """It differs after a call that has drawn an initial value, or set a parameter's data."""
    _, key, position, *_ = np.random.get_state()
    editions = [edition(item) for item in reached or () if isinstance(item, Parameter)]
    return np.asarray(key).tobytes(), position, editions


def _is_ours(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _PACKAGES


def _inside(item: Any) -> list[Any]:
    kind = type(item)
    if item is _UNBOUND or id(item) in _PURE:
        return []
    if isinstance(item, Parameter):  # whose values are state
        return [item.name, item.requires_grad, *_added(item)]
    if isinstance(item, Tensor):  # to which an operator may give another array
        return [edition(item), *_added(item)]
    if isinstance(item, list | tuple):
        return [len(item), *item, *_added(item)]
    if isinstance(item, dict):
        return [len(item), *item, *item.values(), *_added(item)]
    if kind is MethodType:
        return [item.__func__, item.__self__]
    if kind is functools.partial:
        return [item.func, *item.args, *item.keywords.values()]
    if kind in (staticmethod, classmethod, property):
        return [item.fget if kind is property else item.__func__]
    if kind is FunctionType:
        return _of_function(item)
    if isinstance(item, ModuleType | type(len)):
        if _is_ours(item.__name__ if isinstance(item, ModuleType) else item.__module__):
            return []
        raise _Unknown
    if isinstance(item, type):
        return _of_class(item)
    if not hasattr(item, "__dict__"):
        raise _Unknown
    if _is_ours(kind.__module__) and not hasattr(kind, "construct"):
        if dataclasses.is_dataclass(kind) or isinstance(item, Initializer):  # such as an operator
            return []
        if not hasattr(kind, "add_prim_attr"):  # such as a dataset or a metric
            raise _Unknown
    return [kind, *[x for name, x in vars(item).items() if name not in RECORDS]]


def _added(item: Any) -> list[Any]:
    """What a user may have added to a tensor or a container: a subclass, and attributes."""
    kind, own = type(item), getattr(item, "__dict__", {})
    if isinstance(item, Tensor):
        own = {name: x for name, x in own.items() if name not in _TENSOR_FIELDS}
    if kind.__module__ in ("builtins", "collections"):
        return [*own.values()]
    return [kind, *own.values()]


def _of_class(kind: type) -> list[Any]:
    if _is_ours(kind.__module__) or issubclass(kind, np.generic):
        return []
    return [*kind.__bases__, *[x for name, x in vars(kind).items() if name not in _INERT]]


def _of_function(function: FunctionType) -> list[Any]:
    if _is_ours(function.__globals__.get("__name__")):  # which may wrap a function of the user's
        return [x for x in _free(function) if callable(x)]
    names, space = _global_names(function.__code__), function.__globals__
    used = [space.get(name, getattr(builtins, name, _UNBOUND)) for name in names]
    defaults = function.__defaults__, function.__kwdefaults__
    return [*used, *_free(function), *defaults, *vars(function).values()]


def _free(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:
            yield _UNBOUND


@functools.lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> tuple[str, ...]:
    names: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            raise _Unknown
        if instruction.opname.endswith(("_GLOBAL", "_NAME")):
            names.append(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += _global_names(constant)
    return tuple(names)
