"""The machines that the cost model prices a plan on."""

from __future__ import annotations

import dataclasses
import math
import numbers
import re
from dataclasses import dataclass
from typing import Any

_UNITS = {"": 1, "k": 1000, "m": 1000**2, "g": 1000**3, "t": 1000**4}
_UNITS |= {"ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30, "ti": 1 << 40}


@dataclass(frozen=True)
class Cluster:
    """Accelerators and their links, in operations, bytes and seconds.

    Consecutive ranks share a node. Bandwidths are what one rank can receive. The defaults are
    round numbers, not measurements.
    """

    ranks_per_node: int = 8
    flops: float = 1e14
    memory_bandwidth: float = 1e12
    intra_node_bandwidth: float = 2e11
    inter_node_bandwidth: float = 2.5e10
    intra_node_latency: float = 1e-6
    inter_node_latency: float = 5e-6

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            require_amount(field.name, value, zero=field.name.endswith("latency"))
            if field.name == "ranks_per_node" and value != int(value):
                raise ValueError(f"ranks_per_node must be a whole number, not {value!r}.")
            vars(self)[field.name] = int(value) if field.name == "ranks_per_node" else float(value)


def require_amount(name: str, value: Any, zero: bool = False) -> None:
    """Refuse anything but a finite number above 0, or from 0 with `zero`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    number = float(value)
    if not math.isfinite(number) or number < 0 or (number == 0 and not zero):
        least = "at least 0" if zero else "above 0"
        raise ValueError(f"{name} must be finite and {least}, not {value!r}.")


def as_bytes(name: str, value: Any) -> int:
    """A number of bytes, given as a number or as a text such as "16GB" or "1.5 GiB"."""
    if isinstance(value, str):
        found = re.fullmatch(r"\s*(\d+\.?\d*(?:e\+?\d+)?)\s*([kmgt]i?)?b?\s*", value.lower())
        if not found:
            raise ValueError(f"{name} must be a size such as 16GB or 512MiB, not {value!r}.")
        value = float(found[1]) * _UNITS[found[2] or ""]
    require_amount(name, value)
    return int(value)
