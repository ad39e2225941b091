"""BatchNorm normalises each rank's rows alone, and users mean that. The twin does the same."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from simparallel.host.types import Array

_FEATURES = 8


def fingerprints(x: Tensor) -> Array:
    """A few numbers for each row, by which the twin can tell whose it is."""
    rows = x.detach().flatten(1).float()
    return torch.nn.functional.adaptive_avg_pool1d(rows[:, None], _FEATURES)[:, 0].numpy()


def groups(x: Tensor, ranks: Sequence[Array]) -> list[Tensor]:
    """Each distinct rank's rows: runs or strides, as fits better. No groups if all are one."""
    distinct = list({prints.tobytes(): prints for prints in ranks}.values())
    if sum(map(len, distinct)) != len(x):
        distinct = list(ranks)
    sizes = [len(prints) for prints in distinct]
    if len(sizes) < 2 or sum(sizes) != len(x):
        return []
    own, numbers = fingerprints(x), torch.arange(len(x))
    choices = [list(numbers.split(sizes)), [numbers[i :: len(sizes)] for i in range(len(sizes))]]
    fitting = [rows for rows in choices if list(map(len, rows)) == sizes]
    theirs = np.concatenate(distinct)
    return min(fitting, key=lambda rows: float(abs(own[torch.cat(rows).numpy()] - theirs).sum()))


def apart(x: Tensor, rows: list[Tensor], normalise: Callable[..., Tensor]) -> Tensor:
    """The first rank's statistics are kept, as DDP keeps them."""
    parts = [normalise(x[group], index == 0) for index, group in enumerate(rows)]
    return torch.cat(parts)[torch.cat(rows).argsort()]
