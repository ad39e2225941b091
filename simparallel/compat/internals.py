"""The private helpers of `mindspore.parallel` that scripts and tests call."""

from __future__ import annotations


def _reset_op_id() -> None:
    """Operators are numbered afresh in every trace, so there is no counter to reset."""
