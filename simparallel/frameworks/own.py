"""A function of the user's, as a catalogue of one operator."""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from simparallel.frameworks import samples
from simparallel.frameworks.case import Origin, Step
from simparallel.frameworks.samples import Sample
from simparallel.host.types import Array
from simparallel.sharded.conversion import as_array
from simparallel.testing.cases.draws import Source


class OwnFunction:
    """`examples` are its arguments: arrays, which are varied, and constants, which are not."""

    def __init__(self, function: Callable[..., Any], examples: Sequence[Any]) -> None:
        self.origin = _origin(function)
        arrays, words = list[Array](), []
        for position, item in enumerate(examples):
            if hasattr(item, "shape"):
                words.append(f"$t{len(arrays)}")
                arrays.append(as_array(item, f"Example {position}").copy())
            else:
                words.append(_constant(item, position).replace("$", "$$"))
        if not arrays:
            raise ValueError("Give examples of the function's arguments, with at least one array.")
        self._sample = Sample(f"{self.origin.name}({', '.join(words)})", tuple(arrays))

    def names(self) -> Sequence[str]:
        return [self.origin.name]

    def step(self, draw: Source, name: str, value: Array | None, dtype: Any) -> tuple[Array, Step]:
        if draw.one_in(4):
            return samples.as_given(self._sample, dtype).step(name)
        return samples.resized(draw, self._sample, dtype).step(name)

    def unvaried(self, dtype: Any) -> tuple[Array, Step]:
        return samples.as_given(self._sample, np.dtype(dtype)).step(self.origin.name)


def _constant(item: Any, position: int) -> str:
    try:
        ast.literal_eval(repr(item))
    except (ValueError, SyntaxError):
        raise TypeError(
            f"Example {position} is {item!r}, which is neither an array nor a plain constant. "
            "Pass it from inside the function."
        ) from None
    return repr(item)


def _origin(function: Callable[..., Any]) -> Origin:
    """Where another process finds the function: under a name at the top of a module."""
    home = getattr(function, "__module__", None)
    for module_name, module in sorted(sys.modules.items(), key=lambda item: item[0] != home):
        names = getattr(module, "__dict__", {})
        found = [name for name, item in names.items() if item is function]
        if found and names.get("__file__"):
            path = Path(names["__file__"]).resolve().with_suffix("")
            if path.name == "__init__":
                path = path.parent
            parts = module_name.split(".")
            if list(path.parts[-len(parts) :]) != parts or not all(map(str.isidentifier, parts)):
                parts = [path.name]  # as for a script
            return Origin(str(path.parents[len(parts) - 1]), ".".join(parts), found[0])
    raise TypeError(
        f"{function!r} runs in other processes, so it needs a name at the top level of a file. "
        "Define it there, or a function there that calls it."
    )
