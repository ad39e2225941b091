"""Measures how far rounding can move a step: it repeats the step with noise in every sum.

An unmodified script cannot be called twice, so the twin forks before each step. The copy sleeps,
and is needed only if the ranks differ from the twin by more than the last few bits.
"""

from __future__ import annotations

import os
import re
import socket
from collections import deque
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from simparallel.ranks.forked import link as links
from simparallel.ranks.forked.channel import Channel
from simparallel.torch import flights

# The operators whose terms a sharded run adds in another order, and the casts that round them.
_SUMS = re.compile(
    "mm$|mv$|dot$|convolution|norm|sum|mean|var|std|softmax|attention|loss|embedding_.*backward|"
    "index_add|scatter_add|rnn|_to_copy"
)
# Noise in units of a dtype's epsilon. In 32 bits it is well above real rounding, so that it tips
# each ReLU that rounding can tip. In 16 bits a sum is rounded once, and more would drown faults.
_AMPLITUDE = {2: 0.5, 4: 16.0, 8: 16.0}
_SAMPLE = 1024


class Job(NamedTuple):
    """Repeat the twin's work up to its update number `update`, counted from the snapshot.

    The noise is in the `phase` "gradient" or "update". Seeds 2n and 2n + 1 give opposite noise.
    """

    answers: list[Any]
    update: int
    phase: str
    seed: int


class Snapshot:
    """`take` returns None in the twin, and once for each job in a probe."""

    def __init__(self) -> None:
        self._channel: Channel | None = None
        self._pid = 0

    def take(self) -> Job | None:
        if self._channel:
            self._channel.socket.close()
            os.waitpid(self._pid, 0)
        link, offsets = flights.link(), _offsets()
        ours, theirs = socket.socketpair()
        self._pid = os.fork()
        (theirs if self._pid else ours).close()
        self._channel = Channel(ours if self._pid else theirs)
        if self._pid:
            return None
        job = self._serve(self._channel)
        _seek(offsets)
        links.current = _Replay(link, job.answers)
        return job

    def _serve(self, channel: Channel) -> Job:
        while True:
            try:
                job: Job = channel.receive()
            except (EOFError, OSError):
                os._exit(0)
            if not (probe := os.fork()):
                return job
            if os.waitpid(probe, 0)[1]:
                channel.send(None)

    def run(self, job: Job) -> Any:
        """What the probe hands to `finish`, or None if it fails."""
        assert self._channel
        offsets = _offsets()  # a fork shares them
        try:
            self._channel.send(job)
            return self._channel.receive()
        finally:
            _seek(offsets)

    def finish(self, result: Any) -> NoReturn:
        assert self._channel
        self._channel.send(result)
        os._exit(0)


def _offsets() -> dict[int, int]:
    offsets = {}
    for name in os.listdir("/dev/fd"):
        with suppress(OSError):  # a pipe or a socket
            offsets[int(name)] = os.lseek(int(name), 0, os.SEEK_CUR)
    return offsets


def _seek(offsets: dict[int, int]) -> None:
    for file, offset in offsets.items():
        os.lseek(file, offset, os.SEEK_SET)


class _Replay(links.Link):
    """A probe has no host. It is given the answers that the twin got."""

    def __init__(self, link: links.Link, answers: list[Any]) -> None:
        super().__init__(link.rank, 1, link.channel)
        self.serials, self._answers = link.serials, deque(answers)

    def ask(self, service: str, question: Any, doing: str) -> Any:
        return self._answers.popleft()

    def pause(self) -> None:
        pass

    def _send(self, state: Any) -> None:
        os._exit(1)


@cache
def _adds(operator: Any) -> bool:
    name = operator.overloadpacket.__name__.rstrip("_")
    return bool(_SUMS.search(name)) and "normal" not in name


class Noise(TorchDispatchMode):
    """It does nothing until it is `on`."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.on, self._sign = False, -1.0 if seed % 2 else 1.0
        self._generator = torch.Generator().manual_seed(seed // 2)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not Tensor and hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # a DTensor's operator comes back here with local tensors
        result = func(*args, **(kwargs or {}))
        if self.on and _adds(func):
            outputs = result if isinstance(result, list | tuple) else [result]
            if func is torch.ops.aten._to_copy.default and result.itemsize >= args[0].itemsize:
                return result
            with torch._C.DisableTorchFunction():
                for output in outputs:
                    self._disturb(output)
        return result

    def _disturb(self, x: Any) -> None:
        """Whole numbers are exact, and may be counts."""
        if type(x) is not Tensor or not x.is_floating_point() or x.is_meta or x.is_sparse:
            return
        if not x.numel() or x.itemsize not in _AMPLITUDE or 0 in x.stride():
            return
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        inexact = wide.isfinite() & (wide != (wide.round() if x.itemsize > 2 else 0))
        sizes = wide.abs()
        sample = sizes.flatten()[:: max(x.numel() // _SAMPLE, 1)]
        typical = sample[sample > 0].median().nan_to_num(0, 0)
        noise = torch.rand(x.shape, generator=self._generator, dtype=wide.dtype) * 2 - 1
        noise *= self._sign * _AMPLITUDE[x.itemsize] * torch.finfo(x.dtype).eps * (sizes + typical)
        x.copy_(torch.where(inexact, wide + noise, wide))
