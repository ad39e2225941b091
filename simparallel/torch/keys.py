"""The host's side of torch's key-value stores."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

from simparallel.ranks.forked.host import Service

SERVICE = "store"
TIMED_OUT = "timed out"


class Question(NamedTuple):
    """Once all `awaited` keys are set, call the method `action` of the named store's `Keys`.

    One that is `impatient` is answered with TIMED_OUT when no rank is left that could set them.
    """

    store: str
    awaited: tuple[str, ...]
    action: str
    arguments: tuple[Any, ...]
    impatient: bool


class Keys(dict[str, bytes]):
    def put(self, key: str, value: bytes) -> None:
        self[key] = value

    def add(self, key: str, amount: int) -> int:
        total = int(self.get(key, b"0")) + amount
        self[key] = str(total).encode()
        return total

    def append(self, key: str, value: bytes) -> None:
        self[key] = self.get(key, b"") + value

    def swap(self, key: str, expected: bytes, value: bytes) -> bytes:
        if self.get(key, b"") == expected:
            self[key] = value
        return self.get(key, expected)

    def remove(self, key: str) -> bool:
        return self.pop(key, None) is not None

    def has(self, keys: list[str]) -> bool:
        return all(key in self for key in keys)

    def names(self) -> list[str]:
        return list(self)


class Stores(Service):
    def __init__(self) -> None:
        self._stores: dict[str, Keys] = defaultdict(Keys)
        self._open: dict[int, Question] = {}

    def hear(self, rank: int, question: Question) -> None:
        self._open[rank] = question

    def answers(self) -> dict[int, Any]:
        answers = {}
        while ready := [
            r for r, x in self._open.items() if self._stores[x.store].has([*x.awaited])
        ]:
            question = self._open.pop(ready[0])
            action = getattr(self._stores[question.store], question.action)
            answers[ready[0]] = action(*question.arguments)
        return answers

    def relieve(self) -> dict[int, Any]:
        late = [rank for rank, question in self._open.items() if question.impatient]
        for rank in late:
            del self._open[rank]
        return dict.fromkeys(late, TIMED_OUT)
