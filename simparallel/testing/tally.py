"""What every fuzzing campaign counts."""

from __future__ import annotations

import dataclasses
from collections import Counter
from dataclasses import dataclass, field
from typing import TypeVar

_Counts = TypeVar("_Counts", bound="Counts")


@dataclass
class Counts:
    """The counters count cases. Two add up field by field, a subclass's own fields too."""

    verdicts: Counter[str] = field(default_factory=Counter)
    operators: Counter[str] = field(default_factory=Counter)
    collectives: Counter[str] = field(default_factory=Counter)
    splits: Counter[str] = field(default_factory=Counter)
    features: Counter[str] = field(default_factory=Counter)
    communicating: int = 0

    def __add__(self: _Counts, other: _Counts) -> _Counts:
        names = [item.name for item in dataclasses.fields(self)]
        return type(self)(*[getattr(self, name) + getattr(other, name) for name in names])

    @property
    def cases(self) -> int:
        return sum(self.verdicts.values())
