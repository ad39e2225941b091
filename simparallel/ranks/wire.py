"""One rank's collectives on plain arrays: their arguments are checked here, and then posted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from simparallel.arguments import whole_number
from simparallel.dtypes import is_float
from simparallel.host.buffers import frozen
from simparallel.host.types import Array
from simparallel.layout.mesh import PENDING
from simparallel.layout.names import show_ranks
from simparallel.ranks.matching import Match
from simparallel.ranks.posts import Group, Post, Request, Site
from simparallel.ranks.scheduler import Scheduler


class Wire(NamedTuple):
    """Who calls, and from where. `dtype` is the data's own where a check has widened it."""

    scheduler: Scheduler
    rank: int
    site: Site
    phase: str = "forward"
    form: str = "array"
    dtype: Any = None

    def post(self, request: Request, group: Group | None, data: Array | None) -> tuple[Any, Match]:
        """As on a cluster, what is sent is a copy, and each rank owns what it receives."""
        shape = dtype = None
        if data is not None:
            data = frozen(np.array(data, order="C"))
            shape, dtype = data.shape, data.dtype if self.dtype is None else self.dtype
        serial = next(self.scheduler.serials)
        post = Post(
            self.rank, serial, request, group, shape, dtype, self.form, self.site, self.phase
        )
        result, match = self.scheduler.post(post, data)
        return None if result is None else result.copy(), match

    def reduce(
        self, x: Array, group: Group, op: str, dim: int = -1, sizes: tuple[int, ...] = ()
    ) -> Array:
        """An all_reduce, or with `sizes` a reduce_scatter."""
        if op not in PENDING:
            raise ValueError(f"op must be one of {PENDING}, not {op!r}.")
        if x.dtype.kind == "b" and op not in ("max", "min"):
            raise TypeError(f"Booleans have a max and a min, but no {op}; cast them first.")
        kind = "reduce_scatter" if sizes else "all_reduce"
        request, count = Request(kind, op, divided=dim, sizes=sizes), len(group.ranks)
        if op != "mean":
            return np.asarray(self.post(request, group, x)[0])
        # A mean must not overflow where only the sum would.
        if not is_float(x.dtype):
            return np.asarray(self._replace(dtype=x.dtype).post(request, group, x * 1.0)[0] / count)
        if x.dtype == np.float16:
            return np.asarray(self.post(request, group, np.asarray(x / count, x.dtype))[0])
        return np.asarray(self.post(request, group, x)[0] / count, x.dtype)

    def join(
        self,
        x: Array,
        group: Group,
        joined: int,
        *,
        uneven: bool,
        divided: int = -1,
        sizes: tuple[int, ...] = (),
    ) -> tuple[Array, Match]:
        """An all_gather, or with `sizes` an all_to_all."""
        kind = "all_to_all" if sizes else "all_gather"
        request = Request(kind, joined=joined, divided=divided, sizes=sizes, uneven=bool(uneven))
        return self.post(request, group, x)


def dimension(dim: Any, shape: tuple[int, ...], name: str = "dim") -> int:
    if not -len(shape) <= whole_number(dim, name) < len(shape):
        hint = "" if shape else " A scalar has no dimension; pass [x]."
        raise IndexError(f"{name}={dim} is out of range for an array of shape {shape}.{hint}")
    return int(dim) % len(shape)


def shares(
    shape: tuple[int, ...], dim: int, count: int, sizes: Sequence[int] | None
) -> tuple[int, ...]:
    """How much of a dimension each of `count` ranks gets."""
    if sizes is None:
        if shape[dim] % count:
            raise ValueError(
                f"{count} ranks do not divide dimension {dim} of an array of shape {shape}. "
                "For uneven shards list their sizes=."
            )
        return (shape[dim] // count,) * count
    listed = tuple([whole_number(size, "A size") for size in sizes])
    if len(listed) != count or min(listed) < 0 or sum(listed) != shape[dim]:
        raise ValueError(
            f"sizes must be {count} sizes that add up to dimension {dim} of {shape}, not {listed}."
        )
    return listed


def resolve(scheduler: Scheduler, rank: int, group: Any) -> Group:
    """The group that a rank means by None, an axis, a tuple of axes or a list of ranks."""
    if group is None:
        return scheduler.everyone
    if isinstance(group, str):
        return scheduler.group_along((group,), rank)
    if not isinstance(group, tuple | list | range | np.ndarray):
        raise TypeError(f"A group is an axis, a tuple of axes or a list of ranks, not {group!r}.")
    # An empty tuple names no axis, and so this rank alone; an empty list names no rank.
    if all(isinstance(name, str) for name in group) and (len(group) or isinstance(group, tuple)):
        return scheduler.group_along(tuple(map(str, group)), rank)
    found = scheduler.group(tuple([whole_number(member, "A group's rank") for member in group]))
    if len(found.index) != len(found.ranks):
        raise ValueError(f"The group {list(found.ranks)} lists a rank twice.")
    if strangers := sorted(found.index.keys() - scheduler.everyone.index.keys()):
        raise ValueError(f"{scheduler.mesh} lacks the group's {show_ranks(strangers)}.")
    if rank not in found.index:
        raise ValueError(f"Rank {rank} is not in the group that it names, {list(found.ranks)}.")
    return found
