"""Shows what ranks print, in an order that does not depend on which of them ran faster."""

from __future__ import annotations

import codecs
import os
import sys

_CHUNK = 1 << 16


class Output:
    """The read ends of one rank's standard output and error, and the text not yet shown."""

    def __init__(self, pipes: tuple[int, int]) -> None:
        self.pipes = pipes
        self._decoders = {x: codecs.getincrementaldecoder("utf-8")("replace") for x in pipes}
        self._held: list[tuple[int, str]] = []
        for pipe in pipes:
            os.set_blocking(pipe, False)

    def read(self, pipe: int) -> bool:
        """Take all that a pipe holds. False means that it is closed."""
        while True:
            try:
                data = os.read(pipe, _CHUNK)
            except BlockingIOError:
                return True
            if not data:
                return False
            self._held.append((pipe, self._decoders[pipe].decode(data)))

    def show(self) -> None:
        held, self._held = self._held, []
        for pipe, text in held:
            stream = sys.stdout if pipe == self.pipes[0] else sys.stderr
            stream.write(text)
            stream.flush()

    def discard(self) -> None:
        self._held.clear()
