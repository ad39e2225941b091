"""Sources of choices. Every choice is an integer, and a smaller one gives a simpler case."""

from __future__ import annotations

import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")
# The choices behind a case, in sections: one for its settings, then one for each operator.
Tape = list[list[int]]


class Source(ABC):
    """An operator's `Draw`, and more. `size` picks among `sizes`."""

    sizes: Sequence[int] = range(1, 13)

    @abstractmethod
    def below(self, count: int) -> int:
        """An integer from 0 to `count - 1`."""

    def integer(self, low: int, high: int) -> int:
        if high < low:
            raise ValueError(f"There is no integer from {low} to {high}.")
        return low + self.below(high - low + 1) if high > low else low

    def choice(self, options: Sequence[T]) -> T:
        return options[self.integer(0, len(options) - 1)]

    def size(self) -> int:
        return self.choice(self.sizes)

    def one_in(self, count: int) -> bool:
        return self.below(count) == count - 1

    def section(self, expected: int) -> bool:
        """Whether another section follows. About `expected` do; 0 says that one must."""
        return not expected or self.below(expected + 1) > 0


class Seeded(Source):
    """Random choices, which it records on `tape`."""

    def __init__(self, seed: int | str) -> None:
        self._random = random.Random(seed).random
        self.tape: Tape = [[]]

    def below(self, count: int) -> int:
        self.tape[-1].append(int(self._random() * count))
        return self.tape[-1][-1]

    def section(self, expected: int) -> bool:
        if expected and self._random() * (expected + 1) < 1:
            return False
        self.tape.append([])
        return True


class Replayed(Source):
    """The choices of an edited tape, and 0 where a section runs out. `tape` is what was used."""

    def __init__(self, tape: Tape) -> None:
        self._sections = iter(tape)
        self._choices = iter(next(self._sections, []))
        self.tape: Tape = [[]]

    def below(self, count: int) -> int:
        self.tape[-1].append(min(next(self._choices, 0), count - 1))
        return self.tape[-1][-1]

    def section(self, expected: int) -> bool:
        choices = next(self._sections, None)
        if choices is None and expected:
            return False
        self._choices = iter(choices or [])
        self.tape.append([])
        return True
