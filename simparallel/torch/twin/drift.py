"""The check that needs no twin: tensors that start equal on several ranks must stay equal."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any, NamedTuple

from simparallel.errors import Mismatch
from simparallel.layout.names import show_ranks
from simparallel.torch.declarations import Declared
from simparallel.torch.twin import records
from simparallel.torch.twin.records import Digest, Introduction, Record

# A rank is at most this many steps ahead of another.
_WINDOW = 8


class Copies(NamedTuple):
    """The tensors of one name that start equal on these ranks."""

    name: str
    ranks: tuple[int, ...]


class _Family:
    def __init__(self, first: Introduction) -> None:
        self.first = first
        self.ranks: list[int] = []
        self.values: dict[int, dict[int, Digest]] = defaultdict(dict)
        # The first step after which they differed.
        self.parted: int | None = None

    @property
    def copies(self) -> Copies:
        return Copies(self.first.name, tuple(sorted(self.ranks)))


class Drift:
    """`sure` are known to be replicas. Others that part may be shards that began alike."""

    def __init__(self, ranks: int, declared: Declared) -> None:
        self._ranks, self._declared = ranks, declared
        self.sure: set[Copies] | None = None
        self._families: dict[Any, _Family] = {}
        self._family_of: dict[tuple[int, int], _Family] = {}
        self._steps = Counter[tuple[int, int]]()
        self._habits: set[str] = set()
        self._heard: set[int] = set()

    def add(self, rank: int, record: Record) -> None:
        self._heard.add(rank)
        self._habits |= record.habits
        if records.IDLES in self._habits:  # the ranks no longer count their steps alike
            return
        seen = Counter[Any]()
        for new in record.introductions:
            if new.trained and not self._declared.find("local", new.name):
                identity = new.name, new.shape, new.value, new.mesh, new.indices
                seen[identity] += 1
                own = self._families.setdefault((identity, seen[identity]), _Family(new))
                own.ranks.append(rank)
                self._family_of[rank, new.key] = own
        for held in record.trained:
            self._steps[rank, held.key] += 1
            family, step = self._family_of.get((rank, held.key)), self._steps[rank, held.key]
            # A stage may keep the layers of other stages, and leave them alone.
            idle = held.gradient is None and records.MESSAGES in self._habits
            if family is None or family.parted is not None or held.after is None or idle:
                continue
            family.values[step][rank] = held.after
            family.values.pop(step - _WINDOW, None)
            if len(set(family.values[step].values())) > 1:
                family.parted = step

    def steady(self) -> set[Copies]:
        return {x.copies for x in self._families.values() if x.parted is None and len(x.ranks) > 1}

    def parted(self) -> list[str]:
        return [x.first.name for x in self._families.values() if x.parted is not None]

    def mismatch(self, cause: str) -> Mismatch | None:
        if len(self._heard) < self._ranks:
            return None
        drifted = [x for x in self._families.values() if x.parted and self._are_replicas(x)]
        if not drifted:
            return None
        family = min(reversed(drifted), key=lambda x: x.parted or 0)
        name, ranks = family.copies
        return Mismatch(
            f"the copies of {name or 'a tensor'} on {show_ranks(ranks)} started equal, and differ "
            f"after step {family.parted}: {cause}",
            operator=name,
            phase="update",
            step=family.parted or 0,
            ranks=ranks,
            cause="replicas drift",
        )

    def _are_replicas(self, family: _Family) -> bool:
        if self.sure is not None:
            return family.copies in self.sure
        if family.first.mesh or (records.MODEL_PARALLEL not in self._habits and self._all_alike()):
            return True
        if family.first.constant == 0:  # as the shards of a bias are
            return False
        if family.first.constant is not None and records.MESSAGES in self._habits:
            return False
        return not self._all_alike()

    def _all_alike(self) -> bool:
        """Whether every rank starts from the same values, as when all use one seed."""
        varied = [x for x in self._families.values() if x.first.constant is None]
        return all(len(family.ranks) == self._ranks for family in varied)
