"""The ranks' records, as the twin takes them in."""

from __future__ import annotations

import pickle
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from simparallel.host.types import Array
from simparallel.torch import flights
from simparallel.torch.twin import records, tensors
from simparallel.torch.twin.records import Digest, Held, Introduction, Record


@dataclass(eq=False)
class Source:
    """A rank's tensor. `steps` are those of its updates that the twin has not compared yet."""

    rank: int
    about: Introduction
    initial: Array
    indices: Array | None
    steps: deque[Step] = field(default_factory=deque)
    # Whether it has had a gradient or has changed. A stage may keep layers that it never uses.
    active: bool = False
    placed: bool = False

    @property
    def name(self) -> str:
        return self.about.name


class Step(NamedTuple):
    """A `Held`, with its flat arrays."""

    held: Held
    before: Array
    gradient: Array | None
    after: Array | None
    reduced: Array | None


class Item(NamedTuple):
    """A `Given`, with its pickle."""

    rank: int
    digest: Digest | None
    packed: Array | None
    detail: Any
    stream: Any

    def unpack(self) -> Any:
        assert self.packed is not None
        return pickle.loads(self.packed.data)


class Inbox:
    """With `same_program`, the twin runs the ranks' own code, so their lines are its lines."""

    def __init__(self, ranks: int, *, same_program: bool) -> None:
        self.ranks, self._same_program = ranks, same_program
        self.sources: list[dict[int, Source]] = [{} for _ in range(ranks)]
        # Each rank's latest record, and the values of its modules' tensors that await comparison.
        self.latest = [Record() for _ in range(ranks)]
        self.others: list[list[tuple[Source, Step]]] = [[] for _ in range(ranks)]
        self.habits: set[str] = set()
        # The host's answers since the last snapshot, from which a probe repeats the step.
        self.answers: list[Any] = []
        self._items: list[dict[Any, deque[Item]]] = [defaultdict(deque) for _ in range(ranks)]
        self._arrays: list[dict[Digest, Array]] = [{} for _ in range(ranks)]

    def pull(self, rank: int) -> bool:
        """Take a rank's next record, if it has one."""
        if self.latest[rank].last:
            return False
        arrays = {digest: x for kept in self._arrays for digest, x in kept.items()}
        answer = flights.link().ask(records.SERVICE, records.Pull(rank, set(arrays)), "")
        self.answers.append(answer)
        if answer is None:
            return False
        record, new = answer
        arrays |= new
        self._arrays[rank] = {digest: arrays[digest] for digest in record.digests()}
        self._file(rank, record, arrays)
        return True

    def _file(self, rank: int, record: Record, arrays: dict[Digest, Array]) -> None:
        self.latest[rank], sources = record, self.sources[rank]
        self.habits |= record.habits

        def array(digest: Digest | None, dtype: Any) -> Any:
            return None if digest is None else arrays[digest].view(dtype)

        def step(held: Held) -> Step:
            dtype = sources[held.key].about.dtype
            return Step(
                held,
                before=array(held.before, dtype),
                gradient=array(held.gradient, held.gradient_dtype),
                after=array(held.after, dtype),
                reduced=array(held.reduced, held.gradient_dtype),
            )

        for new in record.introductions:
            indices = array(new.indices, "int64")
            initial = tensors.wide(arrays[new.value].view(new.dtype))
            sources[new.key] = Source(rank, new, initial, indices)
        for held in record.trained:
            sources[held.key].steps.append(step(held))
        if record.others or record.last:
            self.others[rank] = [(sources[held.key], step(held)) for held in record.others]
        for given in record.given:
            packed = None if given.digest is None else arrays[given.digest]
            item = Item(rank, given.digest, packed, given.detail, given.stream)
            self._items[rank][self._key(given.key)].append(item)

    def _key(self, key: tuple[Any, ...]) -> tuple[Any, ...]:
        """A loader is known by its lines, or in another program by its number."""
        if key[0] in ("batch", "length"):
            return key[0], key[1 if self._same_program else 2]
        return key

    def is_ahead(self, rank: int) -> bool:
        """Whether a rank has recorded a step that the twin has yet to take."""
        return any(source.steps for source in self.sources[rank].values())

    def catch_up(self) -> None:
        """Have each rank's record of the step that the twin is in."""
        for rank in range(self.ranks):
            if not self.is_ahead(rank):
                self.pull(rank)

    def take(self, key: tuple[Any, ...], *, wait: bool = True) -> list[Item]:
        """The next item under a key of each rank that has one in this step."""
        if wait:
            self.catch_up()
        queues = [items.get(self._key(key)) for items in self._items]
        return [queue.popleft() for queue in queues if queue]

    def has_unread_batches(self) -> bool:
        queues = [x for items in self._items for key, x in items.items() if "batch" in key[0]]
        return any(item.digest for queue in queues for item in queue)

    def end_step(self) -> None:
        """Drop what the twin has no use for."""
        for rank, items in enumerate(self._items):
            for source in self.sources[rank].values():
                if not source.placed:
                    source.active |= any(step.gradient is not None for step in source.steps)
                    source.steps.clear()
            if not self.is_ahead(rank):
                items.clear()
            if not self.latest[rank].last:
                self.others[rank] = []
