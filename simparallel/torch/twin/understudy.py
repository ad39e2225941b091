"""A second chance for a twin that fails while it prepares files.

Compiled code, such as Arrow's, cannot see the files in the twin's sandbox. Once the ranks have
made the real ones, a fresh twin finds those and needs none of its own.
"""

from __future__ import annotations

import os
from typing import NoReturn

from simparallel.ranks.forked import link as links
from simparallel.torch import flights


class Understudy:
    """A sleeping fork of this process. There, the constructor returns only if it is `called`."""

    def __init__(self) -> None:
        link, (sleep, self._wake) = flights.link(), os.pipe()
        socket = link.channel.socket.dup()  # a fork closes the link's own
        self._pid = os.fork()
        self.called = not self._pid
        if self._pid:
            socket.close()
            os.close(sleep)
            return
        os.close(self._wake)
        if not os.read(sleep, 1):
            os._exit(0)
        link.channel.socket, links.current = socket, link

    def call(self) -> NoReturn:
        """It speaks to the host from now on. This process stays, as the one that the host ends."""
        os.write(self._wake, b".")
        os.waitpid(self._pid, 0)
        os._exit(1)
