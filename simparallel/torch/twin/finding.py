"""Finds a rank's tensor among the twin's by its initial values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from simparallel.host.types import Array
from simparallel.torch.twin import tensors
from simparallel.torch.twin.inbox import Source
from simparallel.torch.twin.targets import ALL, Places, Target, compacted

# Where a tensor's elements are: for each tensor of the twin, which of them, and at which places.
Found = dict[Target, tuple[Places, Places]]
# A value that occurs more often than this says nothing of where a run begins.
_COMMON = 4096
# A tensor whose runs are shorter on average has only met its values by chance.
_SHORTEST = 1.5


class Finder:
    def __init__(self, targets: Sequence[Target]) -> None:
        self._targets = [target for target in targets if target.size]
        self._values = {target: target.values() for target in self._targets}
        self._by_digest: dict[bytes, list[Target]] = defaultdict(list)
        for target, values in self._values.items():
            self._by_digest[tensors.digest(values)].append(target)
        self._known: dict[object, Found] = {}

    def find(self, source: Source) -> Found:
        """Every element's place, or nothing. Zeros that pad the end of a flat tensor have none."""
        about = source.about
        key = about.value, about.name, about.shape, about.origin
        if key not in self._known:
            self._known[key] = self._find(source)
        return self._known[key]

    def _find(self, source: Source) -> Found:
        def likeness(target: Target) -> tuple[bool, bool]:
            return target.name != source.name, target.origin != source.about.origin

        if whole := self._by_digest.get(tensors.digest(source.initial)):
            return {min(whole, key=likeness): (ALL, ALL)}
        values = source.initial.reshape(source.about.shape)
        for target in sorted((x for x in self._targets if x.name == source.name), key=likeness):
            if (places := self._block(values, target)) is not None:
                return {target: (ALL, places)}
        numbers = self._runs(source.initial)
        if numbers is None and values.ndim == 2:
            numbers = self._runs(values.T.reshape(-1))
            numbers = None if numbers is None else numbers.reshape(values.T.shape).T.reshape(-1)
        return {} if numbers is None else self._split(numbers)

    def _block(self, values: Array, target: Target) -> Places | None:
        """A box of the tensor of the same name, as most shards are."""
        whole = self._values[target].reshape(target.shape)
        if whole.ndim != values.ndim:
            return None
        for corner in np.argwhere(whole == values.flat[0])[:_COMMON]:
            box = tuple(slice(start, start + size) for start, size in zip(corner, values.shape))
            last = whole[box].shape == values.shape and whole[box].flat[-1] == values.flat[-1]
            if last and np.array_equal(whole[box], values):
                return compacted(target.numbers()[box])
        return None

    @cached_property
    def _all(self) -> Array:
        return np.concatenate([np.empty(0, np.float32), *self._values.values()])

    @cached_property
    def _sorted(self) -> tuple[Array, Array]:
        order = np.argsort(self._all)
        return order, self._all[order]

    def _runs(self, values: Array) -> Array | None:
        """Positions in all of the twin's values: run by run, the longest that fits."""
        everything, ordered = self._all, self._sorted[1]
        if not np.array_equal(values, values := values.astype(everything.dtype)):
            return None
        first, stop = ordered.searchsorted(values[:64]), ordered.searchsorted(values[:64], "right")
        if np.count_nonzero(first == stop) > np.count_nonzero(values[:64] == 0):
            return None
        numbers, start, runs, follows = np.full(len(values), -1), 0, 0, 0
        nonzero = np.flatnonzero(values)
        while start < len(values):
            is_padding = not nonzero.size or start > nonzero[-1]
            if is_padding and runs:
                break
            anchor, candidates = self._anchor(values, start)
            best, length = _longest(
                everything, values[start:], candidates - (anchor - start), follows
            )
            if not length and values[start] == 0:  # padding between parameters
                start += 1
                continue
            runs += 1
            if not length or (runs > 64 and start < _SHORTEST * runs and not self._are_rare()):
                return None
            numbers[start : start + length] = np.arange(best, best + length)
            start, follows = start + length, best + length
        return numbers

    def _are_rare(self) -> bool:
        """Whether a single value tells its place, as it does in float64."""
        return bool(self._all.itemsize == 8 or len(self._all) < 1 << 16)

    def _anchor(self, values: Array, start: int) -> tuple[int, Array]:
        """An element at or after `start` whose value is rare, and where that value occurs."""
        order, ordered = self._sorted
        low, high = (
            ordered.searchsorted(values[start]),
            ordered.searchsorted(values[start], "right"),
        )
        if high - low > _COMMON and (other := np.flatnonzero(values[start:] != values[start])).size:
            ahead = start + int(other[0])
            span = ordered.searchsorted(values[ahead]), ordered.searchsorted(values[ahead], "right")
            origins = order[slice(*span)] - (ahead - start)
            if (self._all[origins[origins >= 0]] == values[start]).any():
                return ahead, order[slice(*span)]
        return start, order[low:high]

    def _split(self, numbers: Array) -> Found:
        bounds = np.cumsum([0, *[target.size for target in self._targets]])
        owners = bounds.searchsorted(numbers, "right") - 1
        found: Found = {}
        for owner in np.unique(owners[owners >= 0]):
            held = np.flatnonzero(owners == owner)
            found[self._targets[owner]] = compacted(held), compacted(numbers[held] - bounds[owner])
        return found


def _longest(everything: Array, values: Array, starts: Array, follows: int) -> tuple[int, int]:
    """The start from which most of `values` follow, and how many. Ties go to the next in order."""
    starts = np.sort(starts[starts >= 0])
    starts = starts[everything[starts] == values[0]]
    if not starts.size:
        return 0, 0
    length = 1
    while starts.size > 1 and length < len(values):
        inside = starts[starts + length < len(everything)]
        going = inside[everything[inside + length] == values[length]]
        if not going.size:
            break
        starts, length = going, length + 1
    best = int(starts[min(starts.searchsorted(follows), starts.size - 1)])
    chunk = 256
    while True:
        ahead = everything[best + length : best + length + chunk]
        wanted = values[length : length + len(ahead)]
        differs = np.flatnonzero(ahead[: len(wanted)] != wanted)
        if differs.size or not len(wanted):
            return best, length + (int(differs[0]) if differs.size else 0)
        length, chunk = length + len(wanted), chunk * 4
