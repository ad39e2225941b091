"""The twin's parameters, and the pieces of them that the ranks hold."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from simparallel.host.types import Array, Shape
from simparallel.torch.twin import tensors
from simparallel.torch.twin.inbox import Source

# Flat positions in a tensor.
Places = slice | Array
ALL = slice(None)


class Piece(NamedTuple):
    """The elements `held` of a rank's tensor are the elements `places` of the twin's."""

    source: Source
    held: Places
    places: Places


@dataclass(eq=False)
class Target:
    """A tensor of the twin. `label` is its name with the script's variable for it."""

    tensor: Tensor
    name: str
    label: str
    origin: Any = None
    pieces: list[Piece] = field(default_factory=list)

    @property
    def shape(self) -> Shape:
        return tensors.view(self.tensor).shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def values(self) -> Array:
        return tensors.wide(tensors.view(self.tensor))

    def store(self, values: Array) -> None:
        tensors.view(self.tensor)[...] = values.reshape(self.shape)

    def store_gradient(self, values: Array) -> None:
        """A sparse gradient keeps its form, which its optimizer needs."""
        own, dense = self.tensor.grad, torch.empty_like(self.tensor)
        tensors.view(dense)[...] = values.reshape(self.shape)
        if own is not None and own.is_sparse:
            dense = dense.sparse_mask(own.coalesce())
        self.tensor.grad = dense

    def numbers(self) -> Array:
        """Each element's flat position, in its shape."""
        return np.arange(self.size).reshape(self.shape)


# For each of some tensors of the twin, the pieces that are proposed for it.
Proposal = dict[Target, list[Piece]]


def covers(target: Target, pieces: Sequence[Piece]) -> bool:
    """Whether the ranks' optimizers have every element."""
    covered = np.zeros(target.size, bool)
    for piece in pieces:
        if piece.source.about.trained or piece.source.about.frozen:
            covered[piece.places] = True
    return bool(covered.all())


def compacted(places: Array) -> Places:
    """A slice, if the positions are consecutive."""
    flat = places.reshape(-1)
    if not flat.size:
        return slice(0, 0)
    run = slice(int(flat[0]), int(flat[-1]) + 1)
    return run if run.stop - run.start == flat.size and (np.diff(flat) == 1).all() else flat


def stated(source: Source) -> Places:
    """The places of a DTensor's elements, or of a whole tensor's."""
    return ALL if source.indices is None else compacted(source.indices)


def by_unique_name(targets: Sequence[Target]) -> dict[str, Target]:
    counts = Counter(target.name for target in targets)
    return {target.name: target for target in targets if counts[target.name] == 1}
