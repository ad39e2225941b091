"""Holds off Python's cycle collector while a graph and its plan are built, or a step is checked."""

from __future__ import annotations

import gc


class paused:
    """Nearly every object made here stays alive, so scanning them again and again frees nothing.

    On 5,000 operators those scans cost more than the planning. If threads overlap, the pause ends
    with the one that began it.
    """

    def __enter__(self) -> None:
        self._began = gc.isenabled()
        gc.disable()

    def __exit__(self, *_: object) -> None:
        if self._began:
            gc.enable()
