"""MPI's collectives, for lists of arrays of any shape and dtype."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from simparallel.host.buffers import frozen
from simparallel.host.types import Array

Form = tuple[tuple[int, ...], np.dtype[Any]]


def all_to_all(comm: Any, outgoing: Sequence[Sequence[Array]]) -> list[list[Array]]:
    """Send each process its list of arrays, and return the lists received."""
    forms = comm.alltoall([_forms(arrays) for arrays in outgoing])
    sizes, received = _room(forms)
    sent = [sum(array.nbytes for array in arrays) for arrays in outgoing]
    packed = _pack([array for arrays in outgoing for array in arrays])
    comm.Alltoallv([packed, sent], [received, sizes])
    return _unpack(received, forms)


def all_gather(comm: Any, arrays: Sequence[Array]) -> list[list[Array]]:
    """Every process's list of arrays."""
    forms = comm.allgather(_forms(arrays))
    sizes, received = _room(forms)
    comm.Allgatherv(_pack(arrays), [received, sizes])
    return _unpack(received, forms)


def broadcast(comm: Any, array: Array | None, root: int) -> Array:
    """The array of the process `root`."""
    forms = comm.bcast(None if array is None else _forms([array]), root)
    data = _room([forms])[1] if array is None else _pack([array])
    comm.Bcast(data, root)
    return _unpack(data, [forms])[0][0]


def sum_everywhere(comm: Any, term: Array) -> Array:
    """The sum of every process's term."""
    total = np.empty_like(term)
    comm.Allreduce(term.reshape(-1), total.reshape(-1))
    return frozen(total)


def sum_and_scatter(comm: Any, terms: list[list[Array]]) -> list[Array]:
    """Given a list of terms for each process, the sums of those for this one."""
    counts, mine = [sum(term.size for term in listed) for listed in terms], terms[comm.rank]
    flat = np.concatenate([term.reshape(-1) for listed in terms for term in listed])
    total = np.empty(counts[comm.rank], flat.dtype)
    comm.Reduce_scatter(flat, total, counts)
    return _unpack(total.view(np.uint8), [_forms(mine)])[0]


def _forms(arrays: Sequence[Array]) -> list[Form]:
    return [(array.shape, array.dtype) for array in arrays]


def _bytes(form: Form) -> int:
    return int(np.prod(form[0], dtype=np.int64)) * form[1].itemsize


def _room(forms: list[list[Form]]) -> tuple[list[int], Array]:
    sizes = [sum(map(_bytes, listed)) for listed in forms]
    return sizes, np.empty(sum(sizes), np.uint8)


def _pack(arrays: Sequence[Array]) -> Array:
    data, start = np.empty(sum(array.nbytes for array in arrays), np.uint8), 0
    for array in arrays:
        data[start : start + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
        start += array.nbytes
    return data


def _unpack(data: Array, forms: list[list[Form]]) -> list[list[Array]]:
    lists, start = [], 0
    for listed in forms:
        arrays = []
        for shape, dtype in listed:
            stop = start + _bytes((shape, dtype))
            arrays.append(frozen(data[start:stop].view(dtype).reshape(shape)))
            start = stop
        lists.append(arrays)
    return lists
