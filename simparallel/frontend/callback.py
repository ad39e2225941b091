"""Callbacks, which `Model` calls around its run, its epochs and its steps."""

from __future__ import annotations

import math
import time
from types import SimpleNamespace
from typing import Any

import numpy as np

from simparallel.arguments import at_least
from simparallel.errors import missing_name

__all__ = ["Callback", "LossMonitor", "RunContext", "TimeMonitor"]


class RunContext:
    """What a callback is shown of a run, and its way to stop it."""

    def __init__(self, original_args: SimpleNamespace) -> None:
        self._arguments, self._stop = original_args, False

    def original_args(self) -> SimpleNamespace:
        """The run's state: `cur_epoch_num`, `cur_step_num`, `batch_num`, `net_outputs` and more."""
        return self._arguments

    def request_stop(self) -> None:
        """End the run after this step."""
        self._stop = True

    def get_stop_requested(self) -> bool:
        """Whether a callback has asked to stop."""
        return self._stop


class Callback:
    """The base of callbacks. Parameters are up to date in every method, and may be changed.

    A method such as `on_train_step_end` or `on_eval_begin` stands in for `step_end` or `begin`.
    """

    # Whether this very class changes nothing, so that a trace can be kept. It is not inherited.
    _observes = False

    def __enter__(self) -> Callback:
        return self

    def __exit__(self, *_: object) -> None:
        """Called last, even after an error."""

    def begin(self, run_context: RunContext) -> None:
        """Called before the run."""

    def epoch_begin(self, run_context: RunContext) -> None:
        """Called before each epoch."""

    def step_begin(self, run_context: RunContext) -> None:
        """Called before each step."""

    def step_end(self, run_context: RunContext) -> None:
        """Called after each step."""

    def epoch_end(self, run_context: RunContext) -> None:
        """Called after each epoch."""

    def end(self, run_context: RunContext) -> None:
        """Called after the run."""


class LossMonitor(Callback):
    """Prints the mean loss every so many steps, or never for 0. NaN or infinity is a ValueError."""

    _observes = True

    def __init__(self, per_print_times: int = 1) -> None:
        at_least("per_print_times", per_print_times, 0)
        self._every = per_print_times

    def step_end(self, run_context: RunContext) -> None:
        state = run_context.original_args()
        outputs = state.net_outputs
        loss = float(
            np.mean(np.asarray(outputs[0] if isinstance(outputs, tuple | list) else outputs))
        )
        where = (
            f"epoch: {state.cur_epoch_num} step: {(state.cur_step_num - 1) % state.batch_num + 1}"
        )
        if not math.isfinite(loss):
            raise ValueError(f"The loss is {loss} at {where}.")
        if self._every and state.cur_step_num % self._every == 0:
            print(f"{where}, loss is {loss}")


class TimeMonitor(Callback):
    """Prints how long the simulation of each epoch takes."""

    _observes = True

    def __init__(self, data_size: int | None = None) -> None:
        self._start = 0.0

    def epoch_begin(self, run_context: RunContext) -> None:
        self._start = time.perf_counter()

    def epoch_end(self, run_context: RunContext) -> None:
        taken = (time.perf_counter() - self._start) * 1000
        each = taken / run_context.original_args().batch_num
        print(f"epoch time: {taken:.3f} ms, per step time: {each:.3f} ms")


def __getattr__(name: str) -> Any:
    raise missing_name("callback", name)
