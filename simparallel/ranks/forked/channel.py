"""Sends objects between a rank and its host. Arrays travel without being copied into a pickle."""

from __future__ import annotations

import pickle
import socket
import struct
from typing import Any

import numpy as np

_HEADER = struct.Struct("Q")


class Channel:
    """One end of a pair of sockets. It has no address, so nothing else can reach it."""

    def __init__(self, end: socket.socket) -> None:
        end.settimeout(None)
        self.socket = end

    def send(self, item: Any) -> None:
        buffers: list[pickle.PickleBuffer] = []
        body = pickle.dumps(item, 5, buffer_callback=buffers.append)
        views = [buffer.raw() for buffer in buffers]
        head = pickle.dumps((body, [view.nbytes for view in views]))
        self.socket.sendall(_HEADER.pack(len(head)) + head)
        for view in views:
            if view.nbytes:
                self.socket.sendall(view)

    def receive(self) -> Any:
        """The next object. Raises EOFError once the other end is closed."""
        (length,) = _HEADER.unpack(self._read(_HEADER.size))
        body, sizes = pickle.loads(self._read(length))
        return pickle.loads(body, buffers=[self._read(size) for size in sizes])

    def _read(self, size: int) -> memoryview:
        whole = rest = np.empty(size, np.uint8).data
        while rest.nbytes:
            count = self.socket.recv_into(rest, 0, socket.MSG_WAITALL)
            if not count:
                raise EOFError
            rest = rest[count:]
        return whole
