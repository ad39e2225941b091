"""Notices that a network has changed since it was traced."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, MutableSequence, MutableSet
from operator import is_
from typing import Any

from simparallel.tracing.holding import entries, is_container
from simparallel.tracing.parameter import Parameter
from simparallel.tracing.tensor import Tensor

# A cell's records of its runs, which no trace depends on.
RECORDS = frozenset(["_caller", "_plan", "_made_draws"])


class Snapshot:
    """The attributes of these cells and constants, and of the primitives and containers in them.

    A parameter's values are state, and are left out.
    """

    def __init__(self, sources: Iterable[Any]) -> None:
        self._mappings: list[Mapping[Any, Any]] = []
        self._collections: list[Iterable[Any]] = []
        self._parameters: list[Parameter] = []
        pending = [vars(source) for source in sources if hasattr(source, "__dict__")]
        seen: dict[int, Any] = {}
        while pending:
            if id(item := pending.pop()) not in seen:
                seen[id(item)] = item
                pending += self._watch(item)
        self._taken = self._contents()

    def _watch(self, item: Any) -> Iterable[Any]:
        """Watch what can change in an item, and return what lies inside it."""
        if isinstance(item, Parameter):
            self._parameters.append(item)
        elif isinstance(item, Mapping):
            self._mappings.append(item)
            return [value for key, value in item.items() if key not in RECORDS]
        elif isinstance(item, MutableSequence | MutableSet):
            self._collections.append(item)
            return item
        elif is_container(type(item)):
            return [vars(item)] if getattr(item, "__dict__", None) else entries(item).values()
        elif not isinstance(item, Tensor) and hasattr(type(item), "add_prim_attr"):
            return [vars(item)]
        return ()

    def _contents(self) -> list[Any]:
        found = [x for items in self._mappings for key, x in items.items() if key not in RECORDS]
        found += [x for items in self._collections for x in items]
        return found + [parameter.requires_grad for parameter in self._parameters]

    def holds(self) -> bool:
        """Whether everything is still the object that it was."""
        now = self._contents()
        return len(now) == len(self._taken) and all(map(is_, now, self._taken))
