"""Gives the twin the data that the ranks had."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from simparallel.errors import Inconclusive
from simparallel.host.types import Shape
from simparallel.ranks.posts import show_sites
from simparallel.torch.cuda import placement
from simparallel.torch.twin import batches, normalising, records, taps, tensors
from simparallel.torch.twin.inbox import Inbox, Item
from simparallel.torch.twin.records import Findings, Input

_DECLARE_BATCH = 'Name the function that gives a batch with declare.batch("module:function").'


class Feeder:
    """`guesses` say why the twin's data may not be the ranks', each with its remedy."""

    def __init__(self, inbox: Inbox, findings: Findings) -> None:
        self._inbox, self._findings = inbox, findings
        self.guesses: dict[str, None] = {}
        self.inputs: list[Input] = []
        # The most batches that have been joined into one.
        self.joined = 1
        self._served: dict[Any, deque[list[Item]]] = defaultdict(deque)
        # The shape of the first batch that the twin loaded for itself, by loader.
        self._shapes: dict[Any, Shape] = {}

    def batch(self, key: tuple[Any, ...], load: Callable[[], Any], dim: int) -> Any:
        items = self._inbox.take(key) or self._again(key)
        if not items:
            return load()
        distinct = _distinct(items)
        if not distinct:
            raise StopIteration
        self._served[key].append(items)
        self.joined = max(self.joined, len(distinct))
        different = len({item.digest for item in distinct})
        if different < (shares := distinct[0].detail):
            self._findings.hazards["samples"] = (
                f"A sampler divides the data among {shares} ranks, but they read only "
                f"{different} different batches, so some train on the same samples."
            )
        if key not in self._shapes:
            self._shapes[key] = _own_shape(load) if len(distinct) > 1 else ()
        with taps.closed():
            try:
                return self._join([item.unpack() for item in distinct], dim, self._shapes[key])
            except ValueError as error:
                raise Inconclusive(
                    f"The ranks' batches cannot be joined into one for the twin: {error}. Pad "
                    "them to one shape, or give --twin."
                ) from None

    def _again(self, key: tuple[Any, ...]) -> list[Item]:
        """On one rank a script may accumulate more batches. The ranks' again average the same."""
        if not self._served[key]:
            return []
        self.guesses[
            "The twin takes more batches a step than the ranks, and got theirs again. Make it "
            "accumulate as many as one of them does, with --twin-args."
        ] = None
        return self._served[key].popleft()

    def _join(self, parts: list[Any], dim: int, own: Shape) -> Any:
        """A loader may also cut each sample, as context parallelism does. The twin's does not."""
        first = tensors.first_tensor(parts[0])
        theirs = () if first is None else tuple(first.shape)
        for axis, (whole, part) in enumerate(zip(own, theirs)):
            ways = whole // max(part, 1)
            if axis != dim and ways > 1 and whole == ways * part and len(parts) % ways == 0:
                self._guess(f"The ranks' batches were joined along dimension {axis} as well.")
                parts = [
                    batches.join(parts[i : i + ways], axis) for i in range(0, len(parts), ways)
                ]
        return batches.join(parts, dim)

    def length(self, key: tuple[Any, ...], own: int) -> int:
        items = self._inbox.take(key)
        return int(items[0].detail) if items else own

    def draw(self, key: tuple[Any, ...], own: Tensor) -> Tensor:
        """What the ranks drew at this line. Draws of their own are joined, as batches are."""
        items = self._inbox.take(key) or self._again(key)
        if not items:
            return own
        with taps.closed():
            parts = [item.unpack() for item in _distinct(items)]
            is_data = all(item.detail for item in items) and not key[2].endswith(("_like", "_"))
            drawn = _assembled(parts, own, is_data)
            if drawn is None:
                return own
            if drawn is not parts[0]:
                self._guess(f"The twin got the ranks' draws{show_sites(key[1])}, joined.")
                if all(item.detail for item in items):
                    self._served[key].append(items)
            if drawn.shape == own.shape:
                own.detach().copy_(drawn)
                return own
            if (device := placement.find(own)) is not None:
                placement.mark(drawn, device)
            return drawn.requires_grad_(own.requires_grad)

    def batch_norm(self, x: Tensor, normalise: Callable[..., Tensor]) -> Tensor:
        items = self._inbox.take(("batch_norm",))
        with taps.closed():
            rows = normalising.groups(x, [item.detail for item in items])
        if not rows:
            return normalise(x, True)
        self._findings.hazards["batch_norm"] = (
            f"BatchNorm normalises each rank's {len(rows[0])} rows alone, so training depends on "
            "the number of ranks. The twin did the same. SyncBatchNorm would use the whole batch."
        )
        return normalising.apart(x, rows, normalise)

    def _guess(self, what: str) -> None:
        self.guesses[f"{what} {_DECLARE_BATCH}"] = None

    def review(self) -> None:
        """Before a comparison: note the signs that the ranks had data that the twin had not."""
        if records.DRAWS in self._inbox.habits:
            self.guesses[
                "The model draws random numbers in a way that can be neither repeated for the twin "
                "nor turned off. Turn that off with an option of the script."
            ] = None
        if any(_differ_in_values(record.inputs, self.inputs) for record in self._inbox.latest):
            self._guess("A rank's input has the shape of the twin's, and other values.")
        if records.CHANCE in self._inbox.habits and self._has_foreign_rows():
            self._guess("A rank draws random numbers, and has input rows that the twin lacks.")
        if self._inbox.has_unread_batches():
            self._guess("The ranks took more batches than the twin.")

    def _has_foreign_rows(self) -> bool:
        if records.MESSAGES in self._inbox.habits:  # a later stage's input is no data
            return False
        own: dict[Shape, set[bytes]] = defaultdict(set)
        for x in self.inputs:
            own[x.shape[1:]] |= x.rows
        theirs = [x for record in self._inbox.latest for x in record.inputs]
        return any(x.shape[1:] in own and not x.rows <= own[x.shape[1:]] for x in theirs)

    def end_step(self) -> None:
        self._served.clear()
        self.inputs = []


def _own_shape(load: Callable[[], Any]) -> Shape:
    try:
        first = tensors.first_tensor(load())
    except StopIteration:
        return ()
    return () if first is None else tuple(first.shape)


def _differ_in_values(theirs: list[Input], own: list[Input]) -> bool:
    if [x.shape for x in theirs] != [x.shape for x in own]:
        return False
    return [x.digest for x in theirs] != [x.digest for x in own]


def _distinct(items: list[Item]) -> list[Item]:
    first: dict[Any, Item] = {}
    for item in items:
        if item.digest is not None:
            first.setdefault((item.digest, item.stream), item)
    return list(first.values())


def _assembled(parts: list[Tensor], own: Tensor, is_data: bool) -> Tensor | None:
    """The ranks' draws as one that stands for the twin's `own`, if they make one."""
    first = parts[0]
    if any(part.ndim != own.ndim or part.dtype != own.dtype for part in parts):
        return None
    if all(part.shape == own.shape for part in parts):
        return torch.cat(parts) if is_data and len(parts) > 1 and own.ndim else first
    dims = [dim for dim in range(own.ndim) if any(x.shape[dim] != own.shape[dim] for x in parts)]
    total = sum(part.shape[dims[0]] for part in parts)
    if len(dims) > 1 or not total or own.shape[dims[0]] % total:
        return None
    return torch.cat(parts * (own.shape[dims[0]] // total), dims[0])
