"""What a user declares about a script, in the file that `--declare` names.

A pattern is matched against a parameter's name, with `*` for any text.
"""

from __future__ import annotations

import runpy
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from simparallel.arguments import at_least, whole_number
from simparallel.ranks.forked.frames import show_traceback


@dataclass(frozen=True)
class Declaration:
    kind: str
    subject: str
    value: Any = None

    def __str__(self) -> str:
        return f"declare.{self.kind}({self.subject!r})" if self.subject else f"declare.{self.kind}"


class Declare:
    """Its methods are called in the file that `simparallel run --declare` names."""

    def __init__(self) -> None:
        self._made: list[Declaration] | None = None

    def layout(
        self,
        pattern: str,
        cut: Callable[[Any, int], Any] | None = None,
        *,
        dim: int | None = None,
        blocks: int = 1,
    ) -> None:
        """A rank holds `cut(whole, rank)`, or along `dim` its share of each of `blocks` blocks."""
        if (cut is None) == (dim is None) or not (cut is None or callable(cut)):
            raise TypeError("declare.layout takes either a function (whole, rank), or dim=.")
        at_least("blocks", blocks, 1)
        self._add("layout", pattern, cut or (whole_number(dim, "dim"), blocks))

    def batch(self, function: str, *, dim: int = 0) -> None:
        """The function, such as "data:get_batch", gives a rank's samples along `dim`."""
        self._add("batch", _function_name(function), whole_number(dim, "dim"))

    def step(self, function: str) -> None:
        """The function, such as "engine:Engine.step", updates the parameters from their `.grad`."""
        self._add("step", _function_name(function))

    def scale(self, factor: Callable[[int], float]) -> None:
        """The ranks' gradients are meant to be `factor(world_size)` times the twin's."""
        if not callable(factor):
            raise TypeError("declare.scale takes a function of the world size.")
        self._add("scale", "", factor)

    def local(self, pattern: str) -> None:
        """These parameters are meant to differ between ranks, and are not compared."""
        self._add("local", pattern)

    def tolerance(self, pattern: str, share: float) -> None:
        """These gradients may be off by this share of their largest entry, as when compressed."""
        if not isinstance(share, float | int) or not 0 < share < 1:
            raise ValueError(f"A tolerance lies between 0 and 1, and {share!r} does not.")
        self._add("tolerance", pattern, share)

    def _add(self, kind: str, subject: str, value: Any = None) -> None:
        if not isinstance(subject, str):
            raise TypeError(f"declare.{kind} takes a string first, not {subject!r}.")
        if self._made is None:
            raise RuntimeError("Declarations go in a file of their own, which --declare names.")
        self._made.append(Declaration(kind, subject, value))

    def _read(self, path: str) -> list[Declaration]:
        self._made = made = list[Declaration]()
        try:
            runpy.run_path(path)
        finally:
            self._made = None
        return made


declare = Declare()


def _function_name(text: str) -> str:
    module, colon, name = text.partition(":") if isinstance(text, str) else ("", "", "")
    if not (module and colon and name):
        raise ValueError(f'A function is named as "module:function", not as {text!r}.')
    return text


def read(path: str) -> tuple[Declaration, ...]:
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file of declarations at {path}.")
    try:
        made = declare._read(path)
    except Exception as error:
        raise ValueError(f"{path} failed:\n{show_traceback(error)}") from None
    if not made:
        raise ValueError(f"{path} declares nothing.")
    return tuple(made)


class Declared:
    """A run's declarations. `matched` has those that have applied to something."""

    def __init__(self, declarations: tuple[Declaration, ...]) -> None:
        self.all, self.matched = declarations, set[str]()

    def of_kind(self, kind: str) -> list[Declaration]:
        return [x for x in self.all if x.kind == kind]

    def find(self, kind: str, name: str = "") -> Declaration | None:
        """The last declaration of a kind whose pattern matches a name."""
        found = [x for x in self.of_kind(kind) if fnmatchcase(name, x.subject)]
        self.matched.update(map(str, found))
        return found[-1] if found else None
