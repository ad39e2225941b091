"""MindSpore's `communication`. It answers for the rank, or where there is none from the context."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from simparallel.driver import watchers
from simparallel.frontend import context, launched
from simparallel.tracing.comm import Comm, named_groups, running

__all__ = [
    "HCCL_WORLD_COMM_GROUP",
    "NCCL_WORLD_COMM_GROUP",
    "GlobalComm",
    "create_group",
    "destroy_group",
    "get_group_rank_from_world_rank",
    "get_group_size",
    "get_rank",
    "get_world_rank_from_group_rank",
    "init",
    "release",
]

HCCL_WORLD_COMM_GROUP, NCCL_WORLD_COMM_GROUP = "hccl_world_group", "nccl_world_group"
_WORLDS = (HCCL_WORLD_COMM_GROUP, NCCL_WORLD_COMM_GROUP)
# The groups that were created outside any rank. Every rank sees them.
_named: dict[str, tuple[int, ...]] = {}


class GlobalComm:
    """The name of the group of all ranks, and whether `init` has been called."""

    WORLD_COMM_GROUP = HCCL_WORLD_COMM_GROUP
    INITED = False


def init(backend_name: str | None = None) -> None:
    """Accepted as in MindSpore. The simulated bus needs no start."""
    if backend_name not in (None, "hccl", "nccl", "mccl"):
        raise ValueError(f"backend_name must be 'hccl', 'nccl' or 'mccl', not {backend_name!r}.")
    GlobalComm.INITED = True


def release() -> None:
    """Forget the groups that were created here."""
    _own().clear()
    GlobalComm.INITED = False


def get_rank(group: str = HCCL_WORLD_COMM_GROUP) -> int:
    """This rank's place in a group: all ranks, one from `create_group`, or an axis of the mesh."""
    if comm := _comm():
        return get_group_rank_from_world_rank(comm.rank, group)
    rank = context.get_auto_parallel_context("global_rank")
    for watcher in watchers:
        watcher.asked_rank()
    if not watchers and get_group_size() > 1:
        warnings.warn(
            f"This process is rank {rank} alone, and every rank will be given its data. "
            "`simparallel run` gives each rank a process.",
            stacklevel=2,
        )
    return get_group_rank_from_world_rank(rank, group)


def get_group_size(group: str = HCCL_WORLD_COMM_GROUP) -> int:
    """The number of ranks in a group."""
    return len(_members(group))


def get_group_rank_from_world_rank(world_rank_id: int, group: str) -> int:
    """A rank's place in a group."""
    members = _members(group)
    if world_rank_id not in members:
        raise ValueError(f"Rank {world_rank_id} is not in the group {group!r}.")
    return members.index(world_rank_id)


def get_world_rank_from_group_rank(group: str, group_rank_id: int) -> int:
    """The rank at a place in a group."""
    members = _members(group)
    if group_rank_id not in range(len(members)):
        raise ValueError(f"The group {group!r} has no place {group_rank_id}.")
    return members[group_rank_id]


def create_group(group: str, rank_ids: list[int]) -> None:
    """Name a list of ranks."""
    require_name(group)
    if not isinstance(rank_ids, list) or not all(type(rank) is int for rank in rank_ids):
        raise TypeError(f"rank_ids must be a list of ints, not {rank_ids!r}.")
    if not rank_ids or len(set(rank_ids)) != len(rank_ids):
        raise ValueError(f"rank_ids must list at least one rank, and each once, not {rank_ids}.")
    if group in _WORLDS or _own().setdefault(group, tuple(rank_ids)) != tuple(rank_ids):
        raise ValueError(f"There is already a group named {group!r}.")


def destroy_group(group: str) -> None:
    """Forget a group that was created here."""
    if _own().pop(group, None) is None:
        raise ValueError(f"No group named {group!r} has been created.")


def require_name(group: Any) -> str:
    if not isinstance(group, str):
        raise TypeError(f"A group is named by a string, not {group!r}.")
    return group


def for_comm(group: str) -> Any:
    """A group's name as `Comm` takes it."""
    if require_name(group) in _WORLDS:
        return None
    comm, ranks = _comm(), _own().get(group) or _named.get(group)
    if ranks is None and not (comm and group in comm.mesh.shape):
        raise ValueError(f"There is no group {group!r}: it was not created, and is no mesh axis.")
    return ranks or group


def _comm() -> Comm | None:
    return running.get() or (launched.rank.comm if launched.rank else None)


def _own() -> dict[str, tuple[int, ...]]:
    comm = _comm()
    return named_groups(comm) if comm else _named


def _members(group: str) -> Sequence[int]:
    comm, found = _comm(), for_comm(group)
    if isinstance(found, tuple):
        return found
    return comm.ranks(found) if comm else range(context.get_auto_parallel_context("device_num"))
