"""What the fuzzer needs of a framework. Its modules are imported only where they are used."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple, Protocol, cast

from simparallel.errors import Unsupported
from simparallel.frameworks.case import Case, Origin, Step
from simparallel.host.types import Array
from simparallel.testing.cases.draws import Source


class Refused(Exception):
    """The framework raised an error on sharded operands, which is no silent fault."""


class Crashed(Exception):
    """The framework's process died, or its ranks waited for each other for ever."""


class Sharded(NamedTuple):
    """A sharded run: each result as each rank sees it, whole, and the collectives that it took."""

    results: Sequence[Sequence[Array]]
    collectives: frozenset[str] = frozenset()


class Runner(Protocol):
    """A framework's module `runner`.

    `sharded` may take short cuts. A run without them is `join` and then `on_own_rank` in one
    process for each rank, or else `as_scripted`.
    """

    def prepare(self, devices: int) -> None:
        """Set up a process that is given over to the framework."""

    def outputs(self, case: Case) -> dict[str, Array]:
        """Arrays of the shape and kind of those in `y`, by the suffix that picks each out of it.

        Raises some error if the case is invalid even without sharding.
        """

    def unsharded(self, case: Case) -> list[Array]:
        """The results on one device."""

    def sharded(self, case: Case) -> Sharded:
        """Raises Refused, Crashed or TooLarge."""

    def cause(self, case: Case) -> str:
        """What failures of one cause have in common, for a case without needless parts."""

    def script(self, case: Case) -> str:
        """A program that needs only the framework, and fails if the results differ."""


class Catalogue(Protocol):
    """The operators to draw: a framework's module `catalogue`, or a function of the user's."""

    def names(self) -> Sequence[str]:
        """Every operator, as often as it should be drawn."""

    def step(self, draw: Source, name: str, value: Array | None, dtype: Any) -> tuple[Array, Step]:
        """A call that may be valid, on an array like `value` or else a new one, and that array."""


@dataclass(frozen=True)
class Framework:
    name: str
    # The packages to install. The first is the framework itself.
    packages: tuple[str, ...]
    # Whether a layout may be strided or hold a pending reduction.
    rich_layouts: bool
    # Whether a hit is confirmed by one process for each rank, or else by `as_scripted`.
    rank_processes: bool

    def module(self, part: str) -> str:
        return f"simparallel.frameworks.{self.name}.{part}"

    def runner(self) -> Runner:
        return cast(Runner, importlib.import_module(self.module("runner")))

    def catalogue(self) -> Catalogue:
        return cast(Catalogue, importlib.import_module(self.module("catalogue")))

    def version(self) -> str:
        return f"{self.packages[0]} {importlib.metadata.version(self.packages[0])}"

    def require_installed(self) -> None:
        if missing := [name for name in self.packages if not importlib.util.find_spec(name)]:
            raise Unsupported(f"Fuzzing {self.name} needs: pip install {' '.join(missing)}")


FRAMEWORKS = {
    "dtensor": Framework(
        "dtensor", ("torch", "expecttest"), rich_layouts=True, rank_processes=True
    ),
    "jax": Framework("jax", ("jax",), rich_layouts=False, rank_processes=False),
}


def defined(source: str, origin: Origin | None) -> dict[str, Any]:
    """The names that a piece of a case's source defines."""
    if origin and origin.folder not in sys.path:
        sys.path.append(origin.folder)
    names: dict[str, Any] = {}
    exec(_compiled(source), names)
    return names


@functools.lru_cache(256)
def _compiled(source: str) -> CodeType:
    """A case is run when it is drawn, and twice when it is checked."""
    return compile(source, "<case>", "exec")


def squeezed(*blocks: Sequence[str] | str) -> str:
    """A script of under 20 lines. The statements of a list are joined as far as that needs."""
    lines = [[block] if isinstance(block, str) else list(block) for block in blocks]
    while sum(map(len, lines)) >= 20 and len(longest := max(lines, key=len)) > 1:
        longest[-2:] = [f"{longest[-2]}; {longest[-1].strip()}"]
    return "".join(f"{line}\n" for block in lines for line in block)
