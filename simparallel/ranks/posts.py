"""What a rank says when it calls a collective. A post describes data, and holds none."""

from __future__ import annotations

from typing import Any, NamedTuple

from simparallel.host.sites import show_site
from simparallel.host.types import Shape
from simparallel.layout.names import show_ranks

Site = tuple[str, int] | None


class Group:
    """Ranks in order. Its hash is kept, so that a post costs the same in a group of any size."""

    __slots__ = ("_hash", "index", "ranks")

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self.ranks, self._hash = ranks, hash(ranks)
        self.index = {rank: index for index, rank in enumerate(ranks)}

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Group) and self.ranks == other.ranks)

    def __reduce__(self) -> tuple[Any, ...]:
        return Group, (self.ranks,)


class Request(NamedTuple):
    """What the members of a group must agree on, beside their data's shape and dtype.

    `peer` is a broadcast's root, or the other end of a message, as a global rank. With `uneven`,
    sizes along `joined` may differ. A send that does not `wait` lets its rank go on.
    """

    kind: str
    op: str = ""
    joined: int = -1
    divided: int = -1
    sizes: tuple[int, ...] = ()
    uneven: bool = False
    peer: int = -1
    tag: Any = 0
    wait: bool = True


class Post(NamedTuple):
    """One call by one rank. `serial` is the key of its data, which stays with the rank's host.

    `form` is what the caller passed: an "array", a "tensor", or a "traced" tensor.
    """

    rank: int
    serial: int
    request: Request
    group: Group | None
    shape: Shape | None
    dtype: Any
    form: str
    site: Site
    phase: str

    def __str__(self) -> str:
        request = self.request
        data = "" if self.shape is None else f"{self.dtype}{list(self.shape)}"
        dims = [("split_dim", request.divided), ("concat_dim", request.joined)]
        words = [data] if data else []
        if request.op:
            words.append(f"op={request.op!r}")
        for name, dim in dims:
            if dim >= 0:
                words.append(f"{name if request.kind == 'all_to_all' else 'dim'}={dim}")
        if len(set(request.sizes)) > 1:
            words.append(f"sizes={request.sizes}")
        if request.uneven:
            words.append("uneven=True")
        if request.tag != 0:
            words.append(f"tag={request.tag!r}")
        text = f"{request.kind}({', '.join(words)})"
        if request.peer >= 0:
            text += f" {'to' if request.kind == 'send' else 'from'} rank {request.peer}"
        if self.group:
            text += f" over {show_ranks(self.group.ranks)}"
        return (
            text + (" for the gradient" if self.phase == "backward" else "") + show_site(self.site)
        )


class Ended(NamedTuple):
    """A rank's function has returned, or has raised what `failure` describes."""

    rank: int
    failure: str = ""
