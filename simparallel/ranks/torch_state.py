"""Torch keeps its modes per thread, and the ranks of a `Scheduler` share one thread."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from simparallel.errors import Unsupported


def _modes(torch: Any) -> dict[str, Any]:
    """The modes that cannot be set aside while another rank runs. Each is false when it is off."""
    return {
        "in a backward pass": torch._C._current_graph_task_id() + 1,
        "under autocast": torch.is_autocast_enabled("cpu"),
        "in inference mode": torch.is_inference_mode_enabled(),
        "under a function mode, such as a default device": torch._C._len_torch_function_stack(),
        "under a dispatch mode": torch._C._len_torch_dispatch_stack(),
        "under a transform of torch.func": torch._C._functorch.maybe_current_level() or 0,
    }


class TorchState:
    """The caller's state, to which a rank returns for as long as the others run."""

    def __init__(self) -> None:
        torch = sys.modules.get("torch")
        self._modes = _modes(torch) if torch else {}
        self._grad_enabled = torch.is_grad_enabled() if torch else True

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        torch = sys.modules["torch"]
        for where, state in _modes(torch).items():
            if state != self._modes.get(where, 0):
                raise Unsupported(
                    f"A collective of sp.spmd cannot be called {where}, because its ranks share "
                    "torch's state. simparallel.torch.run gives each rank a process."
                )
        own = torch.is_grad_enabled()
        self.restore()
        try:
            yield
        finally:
            torch.set_grad_enabled(own)

    def restore(self) -> None:
        if torch := sys.modules.get("torch"):
            torch.set_grad_enabled(self._grad_enabled)
