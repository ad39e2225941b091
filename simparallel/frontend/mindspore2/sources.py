"""The datasets that rows come from: a Python object, arrays, or MNIST's files."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from simparallel.arguments import one_of
from simparallel.errors import Unsupported
from simparallel.frontend.mindspore2.dataset import Dataset, Row, as_row, names_in, shuffler
from simparallel.host.types import Array

__all__ = ["GeneratorDataset", "MnistDataset", "NumpySlicesDataset"]

_PREFIXES = {"train": ["train"], "test": ["t10k"], "all": ["t10k", "train"]}
_UNSIGNED_BYTES = b"\0\0\x08"


class GeneratorDataset(Dataset):
    """The rows of a sequence, an iterable, or a function that gives one.

    Only a sequence is shuffled, as it is by default, or shared out. Each of `num_shards` takes
    every so-manyth row, and the first rows again where that leaves it short.
    """

    def __init__(
        self,
        source: Any,
        column_names: Any = None,
        *,
        num_samples: int | None = None,
        num_parallel_workers: int | None = 1,
        shuffle: bool | None = None,
        sampler: None = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
        python_multiprocessing: bool = True,
        max_rowsize: Any = None,
    ) -> None:
        if sampler is not None:
            raise Unsupported("A sampler is not supported. Use shuffle, num_shards and shard_id.")
        if not column_names:
            raise ValueError("A GeneratorDataset needs column_names.")
        if (num_shards is None) != (shard_id is None) or (shard_id or 0) not in range(
            num_shards or 1
        ):
            raise ValueError(f"shard_id={shard_id} must be one of num_shards={num_shards}, from 0.")
        self._source, self._indexed = source, hasattr(source, "__getitem__")
        if num_shards is not None and not self._indexed:
            raise ValueError("num_shards needs a source that has __getitem__ and __len__.")
        self._limit, self._shuffled = num_samples or None, shuffle is None or shuffle
        self._shards, self._shard = num_shards or 1, shard_id or 0
        self._generator = functools.cache(lambda: shuffler(shared=num_shards is not None))
        super().__init__(names_in(column_names), self._read, self._count)

    def _read(self) -> Iterator[Row]:
        source = self._source
        if self._indexed:
            items = (source[int(index)] for index in self._order())
        else:
            items = source() if callable(source) else source
        for item in itertools.islice(items, self._limit):
            row = as_row(tuple(item) if isinstance(item, list) and len(self._columns) > 1 else item)
            if len(row) != len(self._columns):
                raise ValueError(f"The source gives {len(row)} columns for {self._columns}.")
            yield row

    def _order(self) -> Array:
        count = len(self._source)
        order = self._generator().permutation(count) if self._shuffled else np.arange(count)
        padded = math.ceil(count / self._shards) * self._shards
        return np.resize(order, padded)[self._shard :: self._shards]

    def _count(self) -> int:
        if isinstance(self._source, Generator):  # which has one pass, so its rows must be kept
            self._source, ahead = itertools.tee(self._source)
            return sum(1 for _ in itertools.islice(ahead, self._limit))
        if not hasattr(self._source, "__len__"):
            return sum(1 for _ in self._read())
        count = math.ceil(len(self._source) / self._shards)
        return min(count, self._limit or count)


class NumpySlicesDataset(GeneratorDataset):
    """The rows of an array, or of a tuple or dict of them."""

    def __init__(self, data: Any, column_names: Any = None, **options: Any) -> None:
        if isinstance(data, dict):
            column_names, data = column_names or list(data), tuple(data.values())
        arrays = [np.asarray(x) for x in (data if isinstance(data, tuple) else (data,))]
        names = column_names or [f"column_{index}" for index in range(len(arrays))]
        super().__init__(list(zip(*arrays, strict=True)), names, **options)


class MnistDataset(GeneratorDataset):
    """The columns "image", of bytes (28, 28, 1), and "label", from MNIST's files in a folder."""

    def __init__(self, dataset_dir: str, usage: str | None = None, **options: Any) -> None:
        one_of("usage", usage or "all", tuple(_PREFIXES))
        if not isinstance(dataset_dir, str) or not Path(dataset_dir).is_dir():
            raise ValueError(f"dataset_dir must be a folder, not {dataset_dir!r}.")
        rows: list[tuple[Array, Array]] = []
        for prefix in _PREFIXES[usage or "all"]:
            if (images := Path(dataset_dir, f"{prefix}-images-idx3-ubyte")).exists():
                labels = _read_idx(images.with_name(f"{prefix}-labels-idx1-ubyte"))
                rows += zip(_read_idx(images)[..., None], labels.astype(np.uint32), strict=True)
        if not rows:
            raise ValueError(f"{dataset_dir} has no file such as train-images-idx3-ubyte.")
        super().__init__(rows, ["image", "label"], **options)


def _read_idx(path: Path) -> Array:
    data = path.read_bytes()
    try:
        if not data.startswith(_UNSIGNED_BYTES):
            raise ValueError("it does not start as one")
        shape = np.frombuffer(data, ">u4", data[3], 4)
        return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape)
    except (ValueError, IndexError) as error:
        raise ValueError(f"{path} is no IDX file of bytes: {error}.") from None
