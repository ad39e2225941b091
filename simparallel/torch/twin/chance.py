"""Notices when a rank draws random numbers that the twin is not given."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simparallel.torch.cuda import generators, placement
from simparallel.torch.twin import tensors
from simparallel.torch.twin.records import Digest

# Where a Mersenne Twister stands from its seeding until its first draw.
_UNUSED = 624


class Watch:
    """Follows torch's generator from one `mark` to the next."""

    def __init__(self) -> None:
        self._marked: Digest | None = None

    def mark(self) -> None:
        self._marked = state()

    def has_moved(self) -> bool:
        return self._marked is not None and self._marked != state()


def state() -> Digest:
    with torch._C.DisableTorchFunction():
        return tensors.digest(tensors.view(generators.get_state()))


def stream_of(drawn: Tensor, generator: Any) -> Digest:
    """The state of the generator that has just made a tensor."""
    if generator is None and placement.find(drawn) is not None:
        return state()
    with torch._C.DisableTorchFunction():
        return tensors.digest(tensors.view((generator or torch.default_generator).get_state()))


def others_have_drawn() -> bool:
    """Whether the global generator of NumPy or of Python has been used since it was seeded."""
    numpys: Any = np.random.get_state()
    return numpys[2] != _UNUSED or random.getstate()[1][-1] != _UNUSED
