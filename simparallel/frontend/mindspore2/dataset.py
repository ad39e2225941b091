"""`mindspore.dataset`: a source of rows, and the steps that are applied to them in order."""

from __future__ import annotations

import functools
import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from simparallel.arguments import at_least
from simparallel.errors import missing_name
from simparallel.frontend.mindspore2 import dataset_config
from simparallel.host.types import Array
from simparallel.tracing.tensor import Tensor

__all__ = ["Dataset"]

Row = tuple[Array, ...]


def shuffler(*, shared: bool = False) -> np.random.Generator:
    """Unless it is seeded or `shared`, each rank shuffles in its own way."""
    seed = dataset_config.get_seed()
    if seed == dataset_config.UNSEEDED and not shared:
        seed = random.getrandbits(32)
    return np.random.default_rng(seed)


def as_row(item: Any) -> Row:
    return tuple([np.asarray(x) for x in (item if isinstance(item, tuple) else (item,))])


def names_in(columns: Any) -> list[str]:
    return [columns] if isinstance(columns, str) else list(columns)


class Dataset:
    """`rows()` makes one pass, and `size()` counts it. Each method gives a new dataset."""

    def __init__(
        self,
        columns: Sequence[str],
        rows: Callable[[], Iterable[Row]],
        size: Callable[[], int],
        batch_size: int = 1,
    ) -> None:
        self._columns, self._rows, self._batch_size = list(columns), rows, batch_size
        self._size = functools.cache(size)

    def _then(self, step: Callable[[Iterator[Row]], Iterable[Row]], **changes: Any) -> Dataset:
        changes.setdefault("columns", self._columns)
        changes.setdefault("size", self._size)
        changes.setdefault("batch_size", self._batch_size)
        return Dataset(rows=lambda: step(iter(self._rows())), **changes)

    def _places(self, columns: Any) -> list[int]:
        for name in names_in(columns):
            if name not in self._columns:
                raise ValueError(f"There is no column {name!r}. There are: {self._columns}.")
        return [self._columns.index(name) for name in names_in(columns)]

    def map(
        self,
        operations: Any,
        input_columns: Any = None,
        output_columns: Any = None,
        num_parallel_workers: int | None = None,
        python_multiprocessing: bool = False,
    ) -> Dataset:
        """Apply functions in turn to some columns, by default the first."""
        functions = operations if isinstance(operations, list | tuple) else [operations]
        places = self._places(input_columns or self._columns[0])
        made = names_in(output_columns or [self._columns[place] for place in places])

        def merged(old: Sequence[Any], new: Sequence[Any]) -> tuple[Any, ...]:
            if len(new) != len(places):
                return (*new, *[x for place, x in enumerate(old) if place not in places])
            return tuple([new[places.index(i)] if i in places else x for i, x in enumerate(old)])

        def mapped(row: Row) -> Row:
            values = tuple([np.array(row[place]) for place in places])
            for function in functions:
                values = as_row(function(*values))
            if len(values) != len(made):
                raise ValueError(f"The operations give {len(values)} columns for {made}.")
            return merged(row, values)

        return self._then(lambda rows: map(mapped, rows), columns=merged(self._columns, made))

    def batch(
        self, batch_size: int, drop_remainder: bool = False, num_parallel_workers: int | None = None
    ) -> Dataset:
        """Stack so many rows at a time."""
        at_least("batch_size", batch_size, 1)

        def batches(rows: Iterator[Row]) -> Iterator[Row]:
            while group := list(itertools.islice(rows, batch_size)):
                if len(group) == batch_size or not drop_remainder:
                    yield tuple(map(np.stack, zip(*group)))

        rounded = math.floor if drop_remainder else math.ceil
        return self._then(
            batches, size=lambda: rounded(self._size() / batch_size), batch_size=batch_size
        )

    def shuffle(self, buffer_size: int) -> Dataset:
        """Give each row from a random place in a buffer of the next ones."""
        at_least("buffer_size", buffer_size, 2)
        generator = functools.cache(shuffler)

        def shuffled(rows: Iterator[Row]) -> Iterator[Row]:
            waiting = list(itertools.islice(rows, buffer_size))
            while waiting:
                place = int(generator().integers(len(waiting)))
                waiting[place], waiting[-1] = waiting[-1], waiting[place]
                yield waiting.pop()
                waiting += itertools.islice(rows, 1)

        return self._then(shuffled)

    def project(self, columns: Any) -> Dataset:
        """Only these columns, in this order."""
        places = self._places(columns)
        return self._then(
            lambda rows: (tuple([row[place] for place in places]) for row in rows),
            columns=names_in(columns),
        )

    def repeat(self, count: int) -> Dataset:
        """So many passes as one."""
        at_least("count", count, 1)
        return Dataset(
            self._columns,
            lambda: (row for _ in range(count) for row in self._rows()),
            lambda: self._size() * count,
            self._batch_size,
        )

    def take(self, count: int = -1) -> Dataset:
        """The first rows, or all for -1."""
        if count == -1:
            return self
        at_least("count", count, 1)
        return self._then(
            lambda rows: itertools.islice(rows, count), size=lambda: min(self._size(), count)
        )

    def skip(self, count: int) -> Dataset:
        """All but the first rows."""
        return self._then(
            lambda rows: itertools.islice(rows, count, None),
            size=lambda: max(self._size() - count, 0),
        )

    def get_dataset_size(self) -> int:
        """The rows, or batches, of one pass."""
        return self._size()

    __len__ = get_dataset_size

    def get_batch_size(self) -> int:
        """The rows of a batch."""
        return self._batch_size

    def get_col_names(self) -> list[str]:
        """The columns' names."""
        return list(self._columns)

    def reset(self) -> None:
        """Accepted without effect: each pass starts afresh."""

    def create_tuple_iterator(
        self,
        columns: Any = None,
        num_epochs: int = -1,
        output_numpy: bool = False,
        do_copy: bool = True,
    ) -> _Passes:
        """Each row as a list of tensors."""
        source = self.project(columns) if columns else self
        convert: Any = np.array if output_numpy else Tensor
        return _Passes(lambda: ([*map(convert, row)] for row in source._rows()))

    def create_dict_iterator(
        self, num_epochs: int = -1, output_numpy: bool = False, do_copy: bool = True
    ) -> _Passes:
        """Each row as tensors by column."""
        rows = self.create_tuple_iterator(output_numpy=output_numpy)
        return _Passes(lambda: (dict(zip(self._columns, row)) for row in rows))

    def __iter__(self) -> Iterator[Any]:
        return iter(self.create_tuple_iterator())

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("_") else missing_name("Dataset", name)


class _Passes:
    """An iterator that starts another pass once it has ended."""

    def __init__(self, start: Callable[[], Iterator[Any]]) -> None:
        self._start, self._pass = start, start()

    def __iter__(self) -> _Passes:
        return self

    def __next__(self) -> Any:
        try:
            return next(self._pass)
        except StopIteration:
            self._pass = self._start()
            raise
