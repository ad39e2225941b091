"""Classes that files often import beside those that they use. Making one is Unsupported."""

from __future__ import annotations

from typing import Any

from simparallel.errors import missing_name

_NAMES = """
    BesselI0 BesselI1 BesselJ0 BesselJ1 FlopsUtilizationCollector NPUAllocFloatStatus Polar
    TensorDump
"""
__all__ = _NAMES.split()


class _Absent:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise missing_name("mindspore", type(self).__name__)


def __getattr__(name: str) -> type:
    if name not in __all__:
        raise AttributeError(name)
    return type(name, (_Absent,), {})
