"""Turns one group's calls on tensors into posts, under the rules of NCCL or of Gloo."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simparallel.host.types import Array
from simparallel.ranks.forked.frames import user_sites
from simparallel.ranks.forked.messages import Delivery
from simparallel.ranks.posts import MESSAGES, Group, Post, Request
from simparallel.torch import flights, memory
from simparallel.torch.cuda import placement
from simparallel.torch.flights import Flight

_BITWISE = ("band", "bor", "bxor")
# The frame of the latest `batch_isend_irecv`, and the serial of its first message.
_batch: tuple[FrameType | None, int] = (None, 0)


class Communicator:
    """`group` lists the members' processes. `backend` is the name that the script gave."""

    def __init__(self, group: Group, backend: str) -> None:
        self.group, self._backend = group, backend
        self.me = group.index[flights.link().rank]
        # While calls are being coalesced, those made so far.
        self.coalesced: list[Flight] | None = None

    @property
    def is_nccl(self) -> bool:
        """A group with a backend for each device uses NCCL once the script uses CUDA."""
        if self._backend == "undefined" or ":" in self._backend:
            return placement.used and ("nccl" in self._backend or ":" not in self._backend)
        return self._backend == "nccl"

    def call(
        self,
        request: Request,
        inputs: Sequence[Tensor] = (),
        outputs: Sequence[Tensor] = (),
        *,
        asynchronous: bool,
        model: Tensor | None = None,
        copied: Sequence[Tensor] = (),
        splits: tuple[tuple[int, ...], tuple[int, ...]] | None = None,
        factor: float | None = None,
    ) -> Flight:
        """Post a call that sends `inputs` and fills `outputs`, each one after another.

        All members must give a `model` of one shape. Only `copied` tensors may be strided.
        """
        if self.is_nccl and request.op in _BITWISE:
            raise ValueError(f"NCCL has no ReduceOp.{request.op.upper()}.")
        tensors = [*inputs, *outputs]
        post = self._post(request, tensors, model, splits)
        for tensor in tensors:
            if not memory.is_packed(tensor) and not any(tensor is x for x in copied):
                _fail_strided(post, tensor)
        sources, targets = ([memory.wire_order(x) for x in side] for side in (inputs, outputs))
        if request.kind == "all_gather" and len(targets) == 1 and sources[0].size:
            targets = np.split(targets[0].reshape(-1), len(self.group.ranks))
        stream = None
        if self.is_nccl:
            stream = self.group, request.peer if request.kind in MESSAGES else None
        flights.make_way(sources, targets, stream, request.kind)
        data = memory.flatten(sources, copy=asynchronous) if sources else None
        if factor is not None and data is not None:
            data = _scaled(data, tensors[0].dtype, factor)
        flight = Flight(post, sources, targets, stream)
        if request.op == "avg":
            flight.adjust = partial(_divided, dtype=tensors[0].dtype, count=len(self.group.ranks))
        if len(self.group.ranks) == 1 and post.group:
            flight.delivery = Delivery(data)
        else:
            flights.link().post(post, data)
        flights.start(flight, asynchronous=asynchronous)
        if self.coalesced is not None:
            self.coalesced.append(flight)
        return flight

    def _post(
        self, request: Request, tensors: Sequence[Tensor], model: Tensor | None, splits: Any
    ) -> Post:
        if len(dtypes := {tensor.dtype for tensor in tensors}) > 1:
            listed = " and ".join(sorted(map(str, dtypes)))
            raise ValueError(f"Invalid usage of tensors with different dtypes: {listed}.")
        link, sites = flights.link(), user_sites()
        serial, message = next(link.serials), request.kind in MESSAGES
        if message:
            request = request._replace(channel=self.group.name, ordered=self.is_nccl)
        return Post(
            rank=link.rank,
            serial=serial,
            request=request._replace(wait=False),
            group=None if message else self.group,
            shape=None if model is None else memory.wire_shape(model),
            dtype=memory.element_type(tensors[0].dtype) if tensors else None,
            form="buffer",
            site=sites[0],
            phase="forward" if torch._C._current_graph_task_id() == -1 else "backward",
            callers=sites[1:],
            splits=splits,
            batch=self._batch_of(serial) if request.ordered else None,
        )

    def _batch_of(self, serial: int) -> int | None:
        """The serial of the first message of this one's batch, if it is in one."""
        global _batch
        if self.coalesced is not None:
            return self.coalesced[0].post.serial if self.coalesced else serial
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code.co_name != "batch_isend_irecv":
            frame = frame.f_back
        if frame is not _batch[0]:
            _batch = frame, serial
        return _batch[1] if frame else None


def _fail_strided(post: Post, tensor: Tensor) -> None:
    flights.link().fail(
        f"passed a non-contiguous tensor, of shape {tuple(tensor.shape)} and strides "
        f"{tensor.stride()}, to {post}. A backend takes a buffer for one run of memory: NCCL "
        "refuses a strided one or scrambles it, and Gloo can corrupt it. Pass "
        "tensor.contiguous(), and copy a result back."
    )


def _scaled(data: Array, dtype: torch.dtype, factor: float) -> Array:
    return _computed(data, dtype, lambda x: x * factor)


def _divided(data: Array, dtype: torch.dtype, count: int) -> Array:
    rounding = None if dtype.is_floating_point else "trunc"
    return _computed(data, dtype, lambda x: x.div(count, rounding_mode=rounding))


def _computed(data: Array, dtype: torch.dtype, function: Callable[[Tensor], Tensor]) -> Array:
    if not data.size:
        return data
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        result: Array = function(torch.from_numpy(data).view(dtype)).view(torch.uint8).numpy()
    return result
