"""The exceptions. Their base classes are chosen so that no test passes for the wrong reason."""

from __future__ import annotations

from typing import Any


class StrategyError(RuntimeError):
    """A strategy is refused.

    `rule` is the broken rule's id, `operator` the operator's type, `name` its path in the
    network, and `nearest` the closest legal strategy, if there is one.
    """

    def __init__(
        self,
        message: str,
        *,
        rule: str = "",
        operator: str = "",
        name: str = "",
        nearest: tuple[tuple[int, ...], ...] | None = None,
    ) -> None:
        super().__init__(message)
        self.rule = rule
        self.operator = operator
        self.name = name
        self.nearest = nearest


class Unsupported(Exception):
    """simparallel lacks a feature. Not a RuntimeError, so it never counts as a refusal."""


class UnsupportedName(Unsupported, AttributeError):
    """A MindSpore name that is not provided. `hasattr` still answers False."""


class TooLarge(MemoryError):
    """A run would not fit in this machine's memory. Nothing has been allocated."""


class Mismatch(AssertionError):
    """A sharded result differs from the unsharded one.

    `operator` is the path of the first operator that diverges, `index` the worst element in
    global coordinates, and `cause` the pattern that was recognised, if any.
    """

    def __init__(
        self,
        message: str,
        *,
        operator: str = "",
        phase: str = "",
        step: int = 0,
        ranks: tuple[int, ...] = (),
        index: tuple[int, ...] = (),
        cause: str = "",
    ) -> None:
        super().__init__(message)
        self.operator = operator
        self.phase = phase
        self.step = step
        self.ranks = ranks
        self.index = index
        self.cause = cause


class Inconclusive(AssertionError):
    """A check found no fault, but could not have found one. `report` has what it did compare."""

    def __init__(self, message: str, *, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


class CollectiveError(RuntimeError):
    """Ranks disagree about a collective, or would wait for each other for ever."""


class RankError(CollectiveError):
    """The process of each of `ranks` failed in the same way. `error` is what the first raised."""

    def __init__(
        self, message: str, *, ranks: tuple[int, ...] = (), error: BaseException | None = None
    ) -> None:
        super().__init__(message)
        self.ranks = ranks
        self.error = error


def missing_name(module: str, name: str) -> AttributeError:
    """The error that a module's `__getattr__` raises for a name it does not have."""
    if name.startswith("__"):
        return AttributeError(name)
    return UnsupportedName(f"{module}.{name} is not supported by simparallel.")
