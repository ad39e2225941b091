"""What a rank says when it calls a collective. A post describes data, and holds none."""

from __future__ import annotations

from typing import Any, NamedTuple

from simparallel.host.sites import show_site
from simparallel.host.types import Shape
from simparallel.layout.names import show_ranks

Site = tuple[str, int] | None
# The peer of a receive that takes a message from any rank.
ANY = -1
MESSAGES = ("send", "recv")


class Group:
    """Ranks in order. Its hash is kept, so that a post costs the same in a group of any size.

    Groups of the same ranks with different names are apart: their calls never meet.
    """

    __slots__ = ("_hash", "index", "name", "ranks")

    def __init__(self, ranks: tuple[int, ...], name: str = "") -> None:
        self.ranks, self.name, self._hash = ranks, name, hash((ranks, name))
        self.index = {rank: index for index, rank in enumerate(ranks)}

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        return isinstance(other, Group) and (self.ranks, self.name) == (other.ranks, other.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Group, (self.ranks, self.name)

    def __str__(self) -> str:
        return show_ranks(self.ranks) + (f" (group {self.name})" if self.name else "")


class Request(NamedTuple):
    """What the members of a group must agree on, beside their data's shape and dtype.

    `peer` is a collective's root, or the other end of a message, as a global rank. With `uneven`,
    sizes along `joined` may differ. A call that does not `wait` lets its rank go on.
    Messages meet only on one `channel`. Those that are `ordered` meet in the order in which the
    two ranks issued them, whatever their tags and directions.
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
    channel: str = ""
    ordered: bool = False


class Post(NamedTuple):
    """One call by one rank. `serial` is the key of its data, which stays with the rank's host.

    `form` is what the caller passed: an "array", a "tensor", a "traced" tensor, or a "buffer",
    which travels as a flat run of elements. `callers` are the lines that led to `site`. `splits`
    counts the elements that an all_to_all of buffers sends to each member, and expects of each.
    Ordered messages of one `batch` may overtake each other.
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
    callers: tuple[Site, ...] = ()
    splits: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    batch: int | None = None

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
            direction = "to" if request.kind in ("send", "reduce", "gather") else "from"
            text += f" {direction} rank {request.peer}"
        elif request.kind == "recv":
            text += " from any rank"
        if self.group:
            text += f" over {self.group}"
        elif request.channel:
            text += f" (group {request.channel})"
        if self.phase == "backward":
            text += " in the backward pass" if self.form == "buffer" else " for the gradient"
        return text + show_sites((self.site, *self.callers))


def show_sites(sites: tuple[Site, ...]) -> str:
    """A line and those that led to it, as " at a.py:3, called at a.py:9"."""
    return ", called".join(map(show_site, sites))


class Ended(NamedTuple):
    """A rank's function has returned, or has raised what `failure` describes."""

    rank: int
    failure: str = ""
