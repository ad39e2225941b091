"""What the decoders share: the checks of their sizes and inputs, and their pipeline stages."""

from __future__ import annotations

from simparallel.frontend import nn
from simparallel.tracing.tensor import Tensor


def require_divisor(**pair: int) -> None:
    """The first of two named sizes must divide the second."""
    (name, divisor), (other, size) = pair.items()
    if size % divisor:
        raise ValueError(f"{name}={divisor} must divide {other}={size}.")


def require_batches(context: int, tokens: Tensor, targets: Tensor | None) -> None:
    for given in (tokens, tokens if targets is None else targets):
        if given.shape != (*tokens.shape[:1], context):
            raise ValueError(f"Tokens and targets must be (batch, {context}), not {given.shape}.")


def assign_stages(
    embedding: nn.Cell, blocks: nn.SequentialCell, head: nn.Cell, stages: int
) -> None:
    """Share the blocks out evenly. The embedding joins the first stage, and the head the last."""
    if stages > len(blocks):
        raise ValueError(f"{len(blocks)} layers cannot fill {stages} pipeline stages.")
    embedding.pipeline_stage, head.pipeline_stage = 0, stages - 1
    for index, block in enumerate(blocks):
        block.pipeline_stage = index * stages // len(blocks)
