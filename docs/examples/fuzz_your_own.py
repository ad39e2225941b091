"""Fuzzes a custom operator's sharding rule. Run: pytest docs/examples/fuzz_your_own.py"""

from pathlib import Path

import torch
from hypothesis import given, settings
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from simparallel.frameworks.strategies import Case, cases, check

KNOWN = Path(__file__).with_name("known_failures.txt")


@torch.library.custom_op("example::centre", mutates_args=())
def centre(x: torch.Tensor) -> torch.Tensor:
    return x - x.mean(1, keepdim=True)


centre.register_fake(torch.empty_like)


@register_sharding(torch.ops.example.centre.default)
def rule(x: torch.Tensor) -> list:
    # Shard(1) is wrong: a rank cannot take the mean of a row from a part of it.
    return [([placement], [placement]) for placement in (Replicate(), Shard(0), Shard(1))]


@settings(deadline=None, max_examples=20)
@given(cases("dtensor", centre, torch.randn(4, 6)))
def test_centre(case: Case) -> None:
    check(case, known=KNOWN)
