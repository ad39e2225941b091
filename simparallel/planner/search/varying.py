"""Values that depend on the choice of strategies, and replaying ordinary code on them."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, MutableMapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simparallel.errors import StrategyError
from simparallel.graph import Graph, Node
from simparallel.planner.partition import Partition
from simparallel.planner.placement import Placement
from simparallel.planner.settings import Settings

# The choices that something depends on, in ascending order. Arrays have one axis for each.
Scope = tuple[int, ...]
MAX_CELLS = 1 << 22


class OutOfReach(Exception):
    """The time is up, or a table would have more than MAX_CELLS."""


class Clock:
    def __init__(self, seconds: float | None = None) -> None:
        self._end = math.inf if seconds is None else time.monotonic() + seconds

    @property
    def left(self) -> float:
        return self._end - time.monotonic()

    def check(self) -> None:
        if time.monotonic() > self._end:
            raise OutOfReach


def spread(scope: Scope, array: NDArray[Any], onto: Scope) -> NDArray[Any]:
    """A view of an array that broadcasts over a wider scope."""
    sizes = dict(zip(scope, array.shape))
    return array.reshape([sizes.get(choice, 1) for choice in onto])


def joint(parts: Iterable[tuple[Scope, NDArray[Any]]]) -> tuple[Scope, tuple[int, ...]]:
    """The scope and the shape that hold all these arrays."""
    sizes = {choice: size for scope, array in parts for choice, size in zip(scope, array.shape)}
    scope = tuple(sorted(sizes))
    return scope, tuple([sizes[choice] for choice in scope])


def trimmed(scope: Scope, array: NDArray[Any]) -> tuple[Scope, NDArray[Any]]:
    """The same array without the choices that make no difference to it."""
    for axis in reversed(range(len(scope))):
        first = array[(slice(None),) * axis + (slice(1),)]
        if (array == first).all():
            scope, array = scope[:axis] + scope[axis + 1 :], first.squeeze(axis)
    return scope, array


class Varying:
    """For each combination of the choices in `scope`, `index` picks one of the `values`."""

    __slots__ = ("index", "scope", "values")

    def __init__(self, scope: Scope, index: NDArray[np.intp], values: Sequence[Any]) -> None:
        self.scope, self.index, self.values = scope, index, values

    @staticmethod
    def of(item: Any) -> Varying:
        return item if type(item) is Varying else Varying((), np.zeros((), np.intp), [item])

    def merged(self) -> Varying:
        """The same, with equal values made one and needless choices dropped."""
        if not self.scope:
            return self
        numbers: dict[Hashable, int] = {}
        renumbered = [numbers.setdefault(_identity(value), len(numbers)) for value in self.values]
        if len(numbers) == len(self.values):
            return self
        values = list(dict(zip(renumbered, self.values)).values())
        return Varying(*trimmed(self.scope, np.array(renumbered)[self.index]), values)

    def map(self, function: Callable[[Any], Any]) -> Varying:
        return Varying(self.scope, self.index, [function(value) for value in self.values])


def _identity(value: Any) -> Hashable:
    if type(value) is Placement:
        return value.ranks, frozenset(value.axes.items())
    key: Hashable = value
    return key


def combine(function: Callable[..., Any], parts: Sequence[Varying], clock: Clock) -> Varying:
    """Call a function once for each combination of its arguments that can occur."""
    varied = [part for part in parts if part.scope]
    rows: Iterable[Sequence[int]]
    if len(varied) < 2:
        (first,) = varied or [Varying.of(None)]
        scope, index = first.scope, first.index
        rows = [[n if part.scope else 0 for part in parts] for n in range(len(first.values))]
    else:
        scope, shape = joint([(part.scope, part.index) for part in varied])
        if math.prod(shape) > MAX_CELLS:
            raise OutOfReach
        columns = [np.broadcast_to(spread(p.scope, p.index, scope), shape).ravel() for p in parts]
        code, count = np.zeros(math.prod(shape), np.intp), 1
        for part, column in zip(parts, columns):
            if count * len(part.values) >= 1 << 62:
                code, count = np.unique(code, return_inverse=True)[1], len(code)
            code, count = code * len(part.values) + column, count * len(part.values)
        _, examples, index = np.unique(code, return_index=True, return_inverse=True)
        index, rows = index.reshape(shape), zip(*[column[examples].tolist() for column in columns])
    values = []
    for row in rows:
        clock.check()
        values.append(function(*[part.values[n] for part, n in zip(parts, row)]))
    return Varying(scope, index, values)


class _Unbound(Exception):
    """A step has read an entry that varies, and must start again for each of its values."""


_ABSENT = object()


class _Table(MutableMapping[Any, Any]):
    """Stands in for one of Partition's dicts. `entries` holds plain values and Varyings."""

    def __init__(self, replay: Replay, entries: dict[Any, Any]) -> None:
        self.replay, self.entries = replay, entries

    def get(self, key: Any, default: Any = None) -> Any:
        replay = self.replay
        found = replay.written.get((id(self), key)) or (self, key, self.entries.get(key, _ABSENT))
        value = replay.bind(found[2]) if type(found[2]) is Varying else found[2]
        return default if value is _ABSENT else value

    def __getitem__(self, key: Any) -> Any:
        if (value := self.get(key, _ABSENT)) is _ABSENT:
            raise KeyError(key)
        return value

    def __contains__(self, key: Any) -> bool:
        entry = self.entries.get(key)
        if type(entry) is Varying and key not in self.replay.doubtful:
            return True
        return self.get(key, _ABSENT) is not _ABSENT

    def __setitem__(self, key: Any, value: Any) -> None:
        self.replay.written[id(self), key] = self, key, value

    def __delitem__(self, key: Any) -> None:
        self[key] = _ABSENT

    def __iter__(self) -> Iterator[Any]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


class Replay(Partition):
    """A Partition under all choices of strategies at once.

    Each step runs once for every combination of the entries that it turns out to read. So the
    search sees exactly what the partitioner would do, and knows nothing of how it decides.
    `refusals` holds, for each step that can refuse, its error or None.
    """

    def __init__(
        self, graph: Graph, settings: Settings, chosen: dict[Node, Any], clock: Clock
    ) -> None:
        vars(self).update(clock=clock, refusals=[], doubtful=set(), frame=_Frame())
        super().__init__(graph, settings, chosen)

    clock: Clock
    refusals: list[Varying]
    # Keys that some choices leave out of their table.
    doubtful: set[Any]
    frame: _Frame

    @property
    def written(self) -> dict[tuple[int, Any], tuple[_Table, Any, Any]]:
        return self.frame.written

    def bind(self, entry: Varying) -> Any:
        try:
            return self.frame.bound[entry]
        except KeyError:
            raise _Unbound(entry) from None

    def _step(self, step: Callable[..., None]) -> Callable[..., Any]:
        return partial(self.evaluate, step)

    def evaluate(self, function: Callable[..., Any], *arguments: Any) -> Varying:
        """Run a step, or one of Partition's queries, under all choices."""
        for name, value in vars(self).items():
            if type(value) is dict:
                vars(self)[name] = _Table(self, dict(value))
        reads: list[Varying] = []
        frame = self.frame

        def attempt(*values: Any) -> tuple[Any, StrategyError | None, dict[Any, Any]]:
            frame.bound, frame.written = dict(zip(reads, values)), {}
            try:
                return function(*arguments), None, frame.written
            except StrategyError as error:
                return None, error, {}

        while True:
            try:
                outcomes = combine(attempt, reads, self.clock)
                self._commit(outcomes, reads)
                return outcomes.map(lambda outcome: outcome[0]).merged()
            except _Unbound as unbound:
                reads.append(unbound.args[0])
            finally:
                frame.bound, frame.written = {}, {}

    def _commit(self, outcomes: Varying, reads: list[Varying]) -> None:
        errors = [error for _, error, _ in outcomes.values if error]
        if len(errors) == len(outcomes.values):
            raise errors[0]
        # What a refused combination writes is of no account, so it copies an accepted one.
        accepted = next(written for _, error, written in outcomes.values if not error)
        writes = [accepted if error else written for _, error, written in outcomes.values]
        changes = []
        for slot, (table, key, _) in {
            s: x for written in writes for s, x in written.items()
        }.items():
            old = table.entries.get(key, _ABSENT)
            if type(old) is Varying and not all(slot in written for written in writes):
                if old not in reads:
                    raise _Unbound(old)
                cells = np.unique(outcomes.index, return_index=True)[1]
                full = np.broadcast_to(
                    spread(old.scope, old.index, outcomes.scope), outcomes.index.shape
                )
                kept = [old.values[n] for n in full.ravel()[cells]]
            else:
                kept = [old] * len(writes)
            values = [x[slot][2] if slot in x else before for x, before in zip(writes, kept)]
            changes.append((table, key, Varying(outcomes.scope, outcomes.index, values).merged()))
        for table, key, entry in changes:
            table.entries[key] = entry if entry.scope else entry.values[0]
            if any(value is _ABSENT for value in entry.values):
                self.doubtful.add(key)
        if errors:
            self.refusals.append(outcomes.map(lambda outcome: outcome[1]))


class _Frame:
    """One run of a step: the values given to the entries that it reads, and what it has written."""

    def __init__(self) -> None:
        self.bound: dict[Varying, Any] = {}
        self.written: dict[tuple[int, Any], tuple[_Table, Any, Any]] = {}
