"""The node that stands for a hand-written collective in one rank's own graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from simparallel.dtypes import DType
from simparallel.graph import Rule, Value, letters
from simparallel.host.types import Array, Shape
from simparallel.operators.base import Operator


class _Remote(Operator):
    """(what was sent, what came back) to the latter. The ranks met while this was being traced.

    `backward` takes the upstream gradient, or None, and meets them again. A graph that has
    this node holds one step's data, so it is traced anew for every step.
    """

    backward: Callable[[Value | None], Value | None]

    follows = exact = remote = insistent = True

    def rule(self, sent: Value, received: Value) -> Rule:
        left, right = letters(sent.ndim), letters(received.ndim, 1)
        return Rule(f"{left},{right}->{right}", whole=left + right)

    def dtypes(self, sent: Value, received: Value) -> DType:
        return received.dtype

    def reference(self, sent: Array, received: Array) -> Array:
        return received

    def view(self, sent: Array, received: Array, shape: Shape) -> Array:
        return received

    def gradient(self, sent: Value, received: Value, out: Value, dout: Value | None) -> Any:
        return self.backward(dout), None
