"""What ranks' processes use of the machine. Where there is no /proc, nothing is seen."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from simparallel.errors import TooLarge
from simparallel.host import memory

# A fork's page tables, and the inherited pages that it copies by counting references.
_FORK = 16_000_000
# The share of the available memory that the ranks may fill.
_SHARE = 0.85
_PAGE = os.sysconf("SC_PAGE_SIZE")


def is_asleep(pid: int) -> bool:
    """Whether a process waits in the system, as for a lock or a queue."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "S"
    except OSError:
        return False


def _private_bytes(pid: int) -> int:
    try:
        with open(f"/proc/{pid}/statm", "rb", buffering=0) as file:
            _, resident, shared, *_ = file.read(200).split()
    except OSError:
        return 0
    return (int(resident) - int(shared)) * _PAGE


class Budget:
    """Refuses a run as soon as the first ranks show that all of them will not fit."""

    def __init__(self, ranks: int) -> None:
        self._ranks, self._limit = ranks, memory.available()
        self._inherited = _private_bytes(os.getpid())
        self._sizes: dict[int, int] = {}
        self._total = ranks * _FORK
        self._require(self._total)

    def measure(self, pid: int) -> int:
        """Count a process anew, and give the bytes by which it has grown."""
        size = max(_private_bytes(pid) - self._inherited, 0)
        growth = size - self._sizes.get(pid, 0)
        self._sizes[pid] = size
        self._total += growth
        self._require(self._total)
        return growth

    def forecast(self, growths: Iterable[int], waiting: int) -> None:
        """Expect each of `waiting` ranks to grow as much as the least of those before it."""
        self._require(self._total + waiting * max(min(growths), 0))

    def _require(self, size: int) -> None:
        if self._limit is not None and size > _SHARE * self._limit:
            raise TooLarge(
                f"{self._ranks} ranks need about {memory.show_bytes(size)} of memory or more, and "
                f"{memory.show_bytes(self._limit)} are available. Use fewer ranks or a smaller "
                "model."
            )
