"""`mindspore.dataset.config`."""

from __future__ import annotations

__all__ = ["get_seed", "set_num_parallel_workers", "set_prefetch_size", "set_seed"]

# MindSpore's mark of a seed that was never set.
UNSEEDED = 5489
_seed = UNSEEDED


def set_seed(seed: int) -> None:
    """Seed the shuffling of the datasets that are read from now on."""
    global _seed
    _seed = seed


def get_seed() -> int:
    """The seed of the shuffling."""
    return _seed


def set_num_parallel_workers(num: int) -> None:
    """Accepted without effect: rows are made in order, in this process."""


def set_prefetch_size(size: int) -> None:
    """Accepted without effect: rows are made when they are needed."""
