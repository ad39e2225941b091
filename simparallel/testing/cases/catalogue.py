"""The operators that cases are made of. Defining one enrols it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any

from simparallel.operators import REGISTRY
from simparallel.testing.cases.draws import Replayed, Source

# A subclass of Operator. mypy does not take a dataclass's type to be hashable.
Kind = Any


def enrolled(names: Iterable[str] | None = None) -> tuple[Kind, ...]:
    """The named operators, or all that have a `sample`."""
    if names is None:
        return _all(tuple(REGISTRY.values()))
    names = [names] if isinstance(names, str) else list(names)
    if not names:
        raise ValueError("operators must name at least one operator.")
    for name in names:
        if name not in REGISTRY:
            raise ValueError(f"There is no operator named {name!r}.")
        if not _has_sample(REGISTRY[name]):
            raise ValueError(f"{name} has no sample: it is tested as a part of other operators.")
    return tuple([REGISTRY[name] for name in names])


@lru_cache(maxsize=4)
def _all(kinds: tuple[Kind, ...]) -> tuple[Kind, ...]:
    return tuple(sorted(filter(_has_sample, kinds), key=lambda k: (_weight(k), k.__name__)))


@cache
def _has_sample(kind: Kind) -> bool:
    draw = Replayed([])
    draw.sizes = (4,)
    return any(kind.sample(draw, (4,) * ndim) is not None for ndim in kind.ndims)


def _weight(kind: Kind) -> int:
    """More can go wrong where a kernel knows its place, sums terms or is made of parts."""
    return (3 if kind.positional else 1) * (2 if kind.linear else 1) * (3 if kind.expand else 1)


@lru_cache(maxsize=64)
def _families(kinds: tuple[Kind, ...]) -> list[list[Kind]]:
    """Each module's operators. Both are repeated by weight."""
    modules: dict[str, list[Kind]] = defaultdict(list)
    for kind in kinds:
        modules[kind.__module__] += [kind] * _weight(kind)
    return [family for family in modules.values() for _ in range(max(map(_weight, family)))]


def operator(draw: Source, kinds: tuple[Kind, ...]) -> Kind:
    """Mostly by family, or a hundred element-wise operators would crowd out one convolution."""
    if len(kinds) == 1:
        return kinds[0]
    return draw.choice(draw.choice(_families(kinds)) if draw.below(3) else kinds)
