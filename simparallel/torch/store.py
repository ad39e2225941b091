"""A key-value store that lives in the host, and needs no port."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from simparallel.ranks.forked.frames import user_sites
from simparallel.ranks.posts import show_sites
from simparallel.torch import flights, keys
from simparallel.torch.keys import TIMED_OUT

# C++ holds a store without holding its Python half.
_alive: list[Store] = []


class Store(dist.Store):
    """Ranks that give one `name` share its keys."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name
        _alive.append(self)

    def _ask(
        self, action: str, *arguments: Any, awaited: Sequence[str] = (), timeout: Any = None
    ) -> Any:
        question = keys.Question(self._name, tuple(awaited), action, arguments, timeout is not None)
        doing = f"waiting for the keys {list(awaited)} of a store{show_sites(user_sites())}"
        return flights.link().ask(keys.SERVICE, question, doing)

    def set(self, key: str, value: str | bytes) -> None:
        self._ask("put", key, _bytes(value))

    def get(self, key: str) -> Any:
        return self._ask("get", key, awaited=[key])

    def add(self, key: str, value: int) -> Any:
        return self._ask("add", key, value)

    def append(self, key: str, value: str | bytes) -> None:
        self._ask("append", key, _bytes(value))

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> Any:
        return self._ask("swap", key, _bytes(expected), _bytes(desired))

    def delete_key(self, key: str) -> Any:
        return self._ask("remove", key)

    def check(self, keys: list[str]) -> Any:
        return self._ask("has", list(keys))

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        if self._ask("has", [], awaited=keys, timeout=timeout) == TIMED_OUT:
            raise dist.DistStoreError(f"wait timeout: no rank is left to set the keys {keys}.")

    def list_keys(self) -> Any:
        return self._ask("names")

    def num_keys(self) -> int:
        return len(self.list_keys())

    def clone(self) -> Store:
        return self


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)


def find_absent(name: str, rank: int, size: int, timeout: Any) -> list[int]:
    """Meet the other members of a group under a name. Gives those that will never come."""
    store = Store(name)
    store.set(str(rank), "")
    with suppress(dist.DistStoreError):
        store.wait([str(member) for member in range(size)], timeout)
    return sorted(set(range(size)) - set(map(int, store.list_keys())))
