"""Settings of a device, which change no result."""

from __future__ import annotations

from typing import Any

from simparallel.frontend import context
from simparallel.frontend.options import require_known

__all__ = ["set_deterministic", "set_device", "set_memory", "synchronize"]


def set_device(device_target: str, device_id: int | None = None) -> None:
    """Name the kind of device, which selects rules."""
    context.set_context(device_target=device_target, device_id=device_id or 0)


def set_deterministic(deterministic: bool) -> None:
    """Accepted without effect: every run repeats."""


def set_memory(**options: Any) -> None:
    """Accepted without effect."""
    known = "huge_page_reserve_size increase_size init_size max_size optimize_level"
    require_known("set_memory", options, known.split())


def synchronize() -> None:
    """Accepted without effect: nothing runs in the background."""
