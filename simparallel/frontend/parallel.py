"""The parameters of auto_parallel's search."""

from __future__ import annotations

from typing import Any

from simparallel.errors import Unsupported, missing_name
from simparallel.frontend.context import _algorithm
from simparallel.planner import Settings

__all__ = ["get_algo_parameters", "reset_algo_parameters", "set_algo_parameters"]

_PARAMETERS = ("fully_use_devices",)


def _require_known(key: str) -> None:
    if key not in _PARAMETERS:
        raise Unsupported(f"The algorithm parameter {key!r} is not supported.")


def set_algo_parameters(**options: Any) -> None:
    """With `fully_use_devices=False`, auto_parallel accepts strategies that repeat calculation."""
    for key in options:
        _require_known(key)
    Settings(**options)
    _algorithm.update(options)


def get_algo_parameters(attr_key: str) -> Any:
    """One algorithm parameter."""
    _require_known(attr_key)
    return getattr(Settings(**_algorithm), attr_key)


def reset_algo_parameters() -> None:
    """Restore the algorithm parameters."""
    _algorithm.clear()


def __getattr__(name: str) -> Any:
    raise missing_name("parallel", name)
