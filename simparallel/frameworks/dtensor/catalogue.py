"""PyTorch's operators and examples of their calls, from its own OpInfo database."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_utils import set_rng_seed
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, SpectralFuncInfo, UnaryUfuncInfo

from simparallel.dtypes import is_float
from simparallel.frameworks import samples
from simparallel.frameworks.case import Step
from simparallel.frameworks.drawing import Invalid
from simparallel.frameworks.samples import Sample
from simparallel.host.types import Array
from simparallel.testing.cases.draws import Source

# The results of these depend on what lies in memory, which sharding rightly changes.
_OF_STORAGE = ("as_strided", "resize_")
# Internal operators and `lu_unpack` leave it to their callers to check sizes. They would read or
# write beyond an operand, and a later case would crash for it.
_TRUSTING = re.compile("_[^_]|native_|lu_unpack")
_MOST_SAMPLES = 96


@functools.cache
def _infos() -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for info in op_db:
        wanted = not (info.has_nondeterministic_output or info.name.startswith(_OF_STORAGE))
        if wanted and info.supported_dtypes("cpu") and not info.is_factory_function:
            found.setdefault(info.name, []).append(info)
    return found


@functools.cache
def names() -> Sequence[str]:
    """Families that share one sharding rule come less often than operators with their own."""
    found = []
    for name, infos in _infos().items():
        family = isinstance(infos[0], UnaryUfuncInfo | BinaryUfuncInfo | SpectralFuncInfo)
        found += [name] * (1 if family else 3)
    return found


def step(draw: Source, name: str, value: Array | None, dtype: Any) -> tuple[Array, Step]:
    fitting = [x for x in _samples(name) if value is None or x.arrays[0].ndim == value.ndim]
    trusting = bool(_TRUSTING.match(name))
    if not fitting or (trusting and value is not None):
        raise Invalid(name)
    # Scalars and empty arrays leave nothing to split.
    splittable = [x for x in fitting if x.arrays[0].size > 1 and all(a.size for a in x.arrays)]
    pool = splittable if splittable and not draw.one_in(6) else fitting
    # More dimensions give more ways to split.
    sample = draw.choice([x for x in pool for _ in range(3 if x.arrays[0].ndim > 1 else 1)])
    if value is None and is_float(np.dtype(dtype)) and draw.one_in(5):
        sample = samples.as_given(sample, dtype)
    elif trusting:
        sample = samples.resized(draw, sample, dtype)
    else:
        sample = samples.varied(draw, sample, None if value is None else value.shape, dtype)
    array, made = sample.step(name)
    made = replace(made, trusting=trusting)
    head = f"{_function(name)}($t0"
    if _is_view(name) and draw.one_in(4):
        source = f"y = $t0.clone(); {sample.call.replace('$t0', 'y')}.mul_(2)"
    elif name == "__getitem__" and draw.one_in(2):
        source = f"y = $t0.clone(); {sample.call.replace('$t0', 'y')} *= 2"
    elif hasattr(torch.Tensor, f"{name}_") and sample.call.startswith(head) and draw.one_in(4):
        source = f"y = $t0.clone().{name}_({sample.call.removeprefix(head).removeprefix(', ')}"
    else:
        earlier = samples.with_other_argument(draw, sample.call) if draw.one_in(4) else sample.call
        return array, made if earlier == sample.call else replace(made, earlier=earlier)
    return array, replace(made, source=source, in_place=True)


@functools.cache
def _is_view(name: str) -> bool:
    """Whether the result always shares memory with the input, as that of `reshape` need not."""
    if name.startswith("__") or not hasattr(torch.ops.aten, name):
        return False
    packet, composite = (
        getattr(torch.ops.aten, name),
        torch._C.DispatchKey.CompositeImplicitAutograd,
    )
    overloads = [getattr(packet, x) for x in packet.overloads()]
    views = [x for x in overloads if x.is_view and torch._C._dispatch_has_kernel(x.name())]
    return any(not x.has_kernel_for_dispatch_key(composite) for x in views)


@functools.cache
def _function(name: str) -> str:
    """The operator as a function, or "" if it is only a method."""
    with contextlib.suppress(AttributeError):
        found = operator.attrgetter(name.removeprefix("torch."))(torch)
        if callable(found):
            return f"torch.{name.removeprefix('torch.')}"
    if not hasattr(torch.Tensor, name) and hasattr(torch.ops.aten, name):
        return f"torch.ops.aten.{name}"
    return ""


@functools.cache
def _samples(name: str) -> list[Sample]:
    """The examples whose arguments can be written down, and whose first array has elements."""
    found = []
    for info in _infos()[name]:
        for given in _sample_inputs(info):
            with contextlib.suppress(TypeError):
                found.append(_written(info, given))
    return [x for x in found if x.arrays and x.arrays[0].size]


def _sample_inputs(info: Any) -> list[Any]:
    supported = info.supported_dtypes("cpu")
    dtypes = [x for x in (torch.float64, torch.float32, torch.int64, torch.bool) if x in supported]
    found: list[Any] = []
    # Some examples need packages or devices that are not there.
    with warnings.catch_warnings(), contextlib.suppress(Exception):
        warnings.simplefilter("ignore")
        set_rng_seed(0)
        # Not `sample_inputs`, which spends 50 ms on searching the stack for a running test.
        given = info.sample_inputs_func(info, "cpu", dtypes[0], False)
        found += itertools.islice(given, 10 * _MOST_SAMPLES)
    return found[:: len(found) // _MOST_SAMPLES + 1]


class _Intercepted(TorchFunctionMode):
    """Notes the arguments with which a function is called, and does not run it."""

    def __init__(self, function: Any, args: Any, kwargs: Any) -> None:
        super().__init__()
        self.function, self.args, self.kwargs = function, args, kwargs

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not self.function:
            return func(*args, **(kwargs or {}))
        self.args, self.kwargs = args, kwargs or {}
        return None


def _written(info: Any, given: Any) -> Sample:
    """`$t0` is the example's input. Raises TypeError."""
    name, function = info.name, _function(info.name)
    args, kwargs = (given.input, *given.args), given.kwargs
    # Some examples are for a wrapper that reorders the arguments, as those of `where` are.
    if function and (real := operator.attrgetter(function.partition(".")[2])(torch)) is not info.op:
        with _Intercepted(real, args, kwargs) as seen, contextlib.suppress(Exception):
            info.op(*args, **kwargs)
        args, kwargs = seen.args, seen.kwargs
    arrays: list[Array] = []
    lead = next((index for index, item in enumerate(args) if item is given.input), 0)
    leading = _literal(args[lead], arrays)
    words = [leading if index == lead else _literal(x, arrays) for index, x in enumerate(args)]
    first, *rest = [*words, *[f"{key}={_literal(x, arrays)}" for key, x in kwargs.items()]]
    if function:
        call = f"{function}({', '.join([first, *rest])})"
    elif name == "__getitem__":
        call = f"{first}[{rest[0]}]"
    elif callable(getattr(torch.Tensor, name, None)):
        call = f"{first}.{name}({', '.join(rest)})"
    else:
        call = f"{first}.{name}"
    return Sample(call, tuple(arrays))


def _literal(item: Any, arrays: list[Array]) -> str:
    """Source for an argument. Its tensors are added to `arrays`. Raises TypeError."""
    if isinstance(item, torch.Tensor):
        if item.is_complex() or item.layout != torch.strided or item.numel() > 1 << 14:
            raise TypeError(item.dtype)
        arrays.append(item.detach().numpy())
        return f"$t{len(arrays) - 1}"
    if isinstance(item, list):
        return f"[{', '.join([_literal(x, arrays) for x in item])}]"
    if isinstance(item, tuple):
        return f"({', '.join([_literal(x, arrays) for x in item])}{',' if len(item) == 1 else ''})"
    if isinstance(item, float):
        return repr(round(float(item), 12)) if math.isfinite(item) else f'float("{item}")'
    if isinstance(item, np.integer):
        return str(item)
    plain = int | str | slice | torch.dtype | torch.memory_format
    if item is None or item is ... or isinstance(item, plain):
        return repr(item)
    raise TypeError(type(item))
