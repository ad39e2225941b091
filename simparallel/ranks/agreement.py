"""Says in what two calls that meet differ. An empty string means that they agree."""

from __future__ import annotations

import math
from collections.abc import Sequence

from simparallel.ranks.posts import Post


def of_members(first: Post, second: Post) -> str:
    """The difference between two members' calls of one collective."""
    mine, theirs = first.request, second.request
    if mine.kind != theirs.kind:
        return f"one calls {mine.kind} and the other {theirs.kind}"
    if problem := _of_data(first, second, mine.kind):
        return problem
    if mine == theirs:
        return ""
    text = f"their arguments to {mine.kind} differ"
    if mine.op != theirs.op:
        return f"{text}: the operations are {mine.op} and {theirs.op}"
    if mine.peer != theirs.peer:
        return f"{text}: the roots are {mine.peer} and {theirs.peer}"
    return text


def of_message(send: Post, recv: Post) -> str:
    """The difference between a send and the receive that it meets."""
    if send.request.tag != recv.request.tag:
        return (
            f"the send with tag {send.request.tag} meets the recv with tag {recv.request.tag}, "
            "because NCCL ignores tags and pairs messages in their order"
        )
    return _of_data(send, recv, "send and recv")


def of_splits(match: Sequence[Post]) -> tuple[Post, Post, str] | None:
    """A member of an all_to_all that sends what another does not expect, that one, and how."""
    for source, sender in enumerate(match):
        for target, receiver in enumerate(match):
            assert sender.splits and receiver.splits
            sent, expected = sender.splits[0][target], receiver.splits[1][source]
            if sent != expected:
                problem = (
                    f"their splits in all_to_all differ: rank {sender.rank} sends {sent} elements "
                    f"to rank {receiver.rank}, which expects {expected}"
                )
                return sender, receiver, problem
    return None


def _of_data(first: Post, second: Post, call: str) -> str:
    if first.dtype is not None and second.dtype is not None and first.dtype != second.dtype:
        return f"their dtypes in {call} are {first.dtype} and {second.dtype}"
    if first.shape is None or second.shape is None or first.shape == second.shape:
        return ""
    text = f"their shapes in {call} are {first.shape} and {second.shape}"
    if first.form == "buffer":
        return "" if _same_elements(first.shape, second.shape) else text
    joinable = len(first.shape) == len(second.shape) and all(
        a == b or dim == first.request.joined
        for dim, (a, b) in enumerate(zip(first.shape, second.shape))
    )
    if not joinable:
        return text
    return "" if first.request.uneven else f"{text} (uneven=True allows that)"


def _same_elements(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Whether two buffers differ only by dimensions of size 1, or by one of them being flat."""
    if math.prod(first) != math.prod(second):
        return False
    one, other = ([size for size in shape if size != 1] for shape in (first, second))
    return one == other or min(len(one), len(other)) <= 1 or 0 in one
