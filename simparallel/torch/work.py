"""The handle of an asynchronous call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from simparallel.torch import flights
from simparallel.torch.flights import Flight


class Work(dist.Work):
    """`after` runs once, when the calls have completed. `members` are the group's processes."""

    def __init__(
        self,
        calls: Sequence[Flight],
        result: Sequence[Any] = (),
        members: tuple[int, ...] = (),
        after: Callable[[], None] | None = None,
    ) -> None:
        super().__init__()
        self.calls, self._result, self._members, self._after = calls, result, members, after

    @torch.compiler.disable
    def wait(self, timeout: Any = None) -> bool:
        flights.complete(self.calls)
        after, self._after = self._after, None
        if after:
            after()
        return True

    def is_completed(self) -> bool:
        """A script may poll in place of a wait, so the other ranks have a round."""
        if not all(map(flights.has_arrived, self.calls)):
            flights.link().pause()
        return all(map(flights.has_arrived, self.calls)) and self.wait()

    def get_future(self) -> torch.futures.Future[Any]:
        """Already complete, or DDP would wait for it in C++, where the host cannot see."""
        self.wait()
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(list(self._result))
        return future

    def result(self) -> list[Any]:
        self.wait()
        return list(self._result)

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_success(self) -> bool:
        return True

    def exception(self) -> None:
        return None

    def source_rank(self) -> int:
        return self._members.index(self.calls[0].sender)

    def _source_rank(self) -> int:
        return self.source_rank()
