"""What a cell holds in containers. A path into one has brackets, as in `blocks[0].weight`."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from simparallel.errors import Unsupported

_CONTAINERS = (list, tuple, deque, Mapping, Set, SimpleNamespace)


def _is_container(kind: type) -> bool:
    """Collections, namespaces, and users' dataclasses that are no cells."""
    if dataclasses.is_dataclass(kind):
        return not (kind.__module__.startswith("simparallel.") or hasattr(kind, "construct"))
    return issubclass(kind, _CONTAINERS)


# It is asked of every attribute of every cell.
is_container: Callable[[type], bool] = lru_cache(maxsize=1024)(_is_container)


def is_contained(path: str) -> bool:
    return "[" in path


def entries(container: Any) -> Mapping[Any, Any]:
    """A container's items, by key, position or field."""
    if isinstance(container, Mapping):
        return container
    if isinstance(container, Sequence | Set):
        return dict(enumerate(container))
    if isinstance(container, SimpleNamespace):
        return vars(container)
    return {x.name: getattr(container, x.name, None) for x in dataclasses.fields(container)}


def contained(
    path: str, container: Any, kind: Any, outer: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Each instance of `kind` in a container, at any depth, with its path."""
    items = entries(container)
    types: set[type] = set(map(type, items.values()))
    wanted = {found for found in types if issubclass(found, kind) or is_container(found)}
    if not wanted or id(container) in outer:
        return
    if isinstance(container, Set):
        items = _ordered(path, [x for x in container if _holds(x, kind)])
    for position, (key, item) in enumerate(items.items()):
        if type(item) in wanted:
            # The text of another key may hold an address, which differs from run to run.
            inner = f"{path}[{key if isinstance(key, str | int) else position!r}]"
            if isinstance(item, kind):
                yield inner, item
            else:
                yield from contained(inner, item, kind, (*outer, id(container)))


def _holds(item: Any, kind: Any) -> bool:
    return isinstance(item, kind) or (is_container(type(item)) and any(contained("", item, kind)))


def _ordered(path: str, members: list[Any]) -> dict[int, Any]:
    names = [getattr(member, "name", "") for member in members]
    if len(set(names)) < len(names):
        raise Unsupported(
            f"The members of the set {path!r} have no names of their own and no order, so a "
            "checkpoint could not tell them apart. Use a list or a dict."
        )
    return dict(enumerate(members[names.index(name)] for name in sorted(names)))
