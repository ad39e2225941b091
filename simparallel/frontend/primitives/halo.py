"""NeighborExchangeV2: a hand-written halo exchange of NCHW images with up to eight neighbours."""

from __future__ import annotations

from typing import Any

from simparallel.errors import CollectiveError
from simparallel.frontend.communication import GlobalComm, require_name
from simparallel.frontend.primitives import named
from simparallel.frontend.primitives.collectives import _Collective
from simparallel.host.types import Shape
from simparallel.tracing.comm import Comm
from simparallel.tracing.tensor import Tensor

__all__ = ["NeighborExchangeV2"]

# The neighbours clockwise from the top, as steps in height and width.
_DIRECTIONS = ((-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1))
_NOBODY = -1


class NeighborExchangeV2(_Collective):
    """Sends strips of its input's edges, and returns the input with the received strips around it.

    The ranks are listed clockwise from the top, with -1 for none. The lengths are the strips'
    thickness at the top, bottom, left and right. As in MindSpore, all are checked at the call.
    """

    def __init__(
        self,
        send_rank_ids: list[int],
        send_lens: list[int],
        recv_rank_ids: list[int],
        recv_lens: list[int],
        data_format: str,
        group: str = GlobalComm.WORLD_COMM_GROUP,
    ) -> None:
        self.send_rank_ids, self.send_lens = send_rank_ids, send_lens
        self.recv_rank_ids, self.recv_lens = recv_rank_ids, recv_lens
        self.data_format, self.group = data_format, group

    def __call__(self, *inputs: Any) -> Any:  # type: ignore[override]
        if len(inputs) != 1:
            raise ValueError(f"{self.name} takes one tensor, not {len(inputs)}.")
        return super().__call__(*inputs)

    def _validate(self, shape: Shape) -> None:
        require_name(self.group)
        for side in ("send", "recv"):
            _require_ints(f"{side}_lens", getattr(self, f"{side}_lens"), 4, 0)
            _require_ints(f"{side}_rank_ids", ranks := getattr(self, f"{side}_rank_ids"), 8, -1)
            if any(ranks.count(rank) > 1 for rank in ranks if rank != _NOBODY):
                raise ValueError(f"{side}_rank_ids lists a rank twice: {ranks}.")
        present = [rank != _NOBODY for rank in self.recv_rank_ids]
        if any(present[i] != (present[i - 1] and present[(i + 1) % 8]) for i in range(1, 8, 2)):
            raise ValueError(
                "recv_rank_ids needs a rank at exactly the corners between two sides that have "
                f"one, not {self.recv_rank_ids}."
            )
        if self.data_format != "NCHW" or len(shape) != 4:
            raise ValueError(f"{self.name} needs NCHW, not {self.data_format!r} of shape {shape}.")
        if max(self.send_lens[:2]) > shape[2] or max(self.send_lens[2:]) > shape[3]:
            raise ValueError(f"send_lens {self.send_lens} exceed the height or width of {shape}.")

    def _received(self, shape: Shape) -> list[dict[int, int]]:
        """For height and width, the size of the result's bands: before (-1), own (0), after (1)."""
        sides = [self.recv_rank_ids[direction] != _NOBODY for direction in (0, 4, 6, 2)]
        top, bottom, left, right = [length * used for length, used in zip(self.recv_lens, sides)]
        return [{-1: top, 0: shape[2], 1: bottom}, {-1: left, 0: shape[3], 1: right}]

    def _shape(self, shape: Shape) -> Shape:
        self._validate(shape)
        return (*shape[:2], *[sum(bands.values()) for bands in self._received(shape)])

    def _run(self, comm: Comm, x: Tensor, group: Any) -> Any:
        rows, columns = [
            {-1: (0, before), 0: (0, size), 1: (size - after, size)}
            for size, before, after in zip(x.shape[2:], self.send_lens[::2], self.send_lens[1::2])
        ]
        for (i, j), peer in zip(_DIRECTIONS, self.send_rank_ids):
            if peer != _NOBODY and len(range(*rows[i])) and len(range(*columns[j])):
                comm.send(x[:, :, slice(*rows[i]), slice(*columns[j])], peer, group, wait=False)
        heights, widths = self._received(x.shape)
        tiles = {(0, 0): x}
        for (i, j), peer in zip(_DIRECTIONS, self.recv_rank_ids):
            if heights[i] and widths[j]:
                tiles[i, j] = tile = comm.recv(peer, group)
                if tile.shape != (expected := (*x.shape[:2], heights[i], widths[j])):
                    raise CollectiveError(
                        f"{self.name} expects {expected} from rank {peer}, which sent {tile.shape}."
                    )
        bands = [[tiles[i, j] for j in widths if widths[j]] for i in heights if heights[i]]
        return named("Concat")(2)([named("Concat")(3)(band) for band in bands])


def _require_ints(name: str, items: Any, count: int, least: int) -> None:
    if not (isinstance(items, list) and all(type(item) is int for item in items)):
        raise TypeError(f"{name} must be a list of ints, not {items!r}.")
    if len(items) != count or min(items) < least:
        raise ValueError(f"{name} must be {count} ints of at least {least}, not {items}.")
