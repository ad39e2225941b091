"""A tensor's memory as NumPy sees it. Writes to it pass no dispatcher, and autograd sees none."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simparallel.host.types import Array, Shape
from simparallel.ranks.forked import elements

_WORDS = {1: "|u1", 2: "<u2", 4: "<u4", 8: "<u8", 16: "<c16"}


@cache
def element_type(dtype: torch.dtype) -> Any:
    return elements.named(str(dtype).removeprefix("torch."), dtype.itemsize)


@cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return elements.resolved(element_type(dtype))


class _Memory:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, size = tensor, tensor.element_size()
        self.__array_interface__ = {
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * size for stride in tensor.stride()),
            "typestr": _WORDS[size],
            "data": (tensor.data_ptr(), False),
            "version": 3,
        }


def words(tensor: Tensor) -> Array:
    """A view of a tensor's elements as plain words of their size."""
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), _WORDS[tensor.element_size()])
    return np.asarray(_Memory(tensor))


def is_packed(tensor: Tensor) -> bool:
    """Whether a collective can take it as one run of memory."""
    if tensor.is_contiguous():
        return True
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return tensor.ndim in formats and tensor.is_contiguous(memory_format=formats[tensor.ndim])


def wire_order(tensor: Tensor) -> Array:
    """`words`, with the dimensions in the order in which a collective sends them."""
    view = words(tensor)
    return np.moveaxis(view, 1, -1) if is_packed(tensor) and not tensor.is_contiguous() else view


def wire_shape(tensor: Tensor) -> Shape:
    return tuple(tensor.shape) if tensor.is_contiguous() else wire_order(tensor).shape


def flatten(views: Sequence[Array], *, copy: bool) -> Array:
    """The bytes of several views, one after another."""
    if len(views) == 1 and not copy:
        return views[0].ravel().view(np.uint8)
    return np.concatenate([view.ravel() for view in views]).view(np.uint8)


def fill(views: Sequence[Array], data: Array) -> None:
    """The reverse of `flatten`."""
    start = 0
    for view in views:
        view[...] = data[start : start + view.nbytes].view(view.dtype).reshape(view.shape)
        start += view.nbytes
