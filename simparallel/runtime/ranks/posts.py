"""What a rank says when it calls a collective. A post describes data, and holds none."""

from __future__ import annotations

from typing import Any, NamedTuple

from simparallel.graph.ir import show_site
from simparallel.layout import Shape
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


class Call(NamedTuple):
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
    call: Call
    group: Group | None
    shape: Shape | None
    dtype: Any
    form: str
    site: Site
    phase: str

    def __str__(self) -> str:
        call = self.call
        data = "" if self.shape is None else f"{self.dtype}{list(self.shape)}"
        dims = [("split_dim", call.divided), ("concat_dim", call.joined)]
        words = [data, call.op and f"op={call.op!r}"]
        words += [
            f"{name if call.kind == 'all_to_all' else 'dim'}={d}" for name, d in dims if d >= 0
        ]
        words += [f"sizes={call.sizes}"] * (len(set(call.sizes)) > 1)
        words += ["uneven=True"] * call.uneven + [f"tag={call.tag!r}"] * (call.tag != 0)
        text = f"{call.kind}({', '.join(filter(None, words))})"
        if call.peer >= 0:
            text += f" {'to' if call.kind == 'send' else 'from'} rank {call.peer}"
        if self.group:
            text += f" over {show_ranks(self.group.ranks)}"
        return (
            text + (" for the gradient" if self.phase == "backward" else "") + show_site(self.site)
        )


class Ended(NamedTuple):
    """A rank's function has returned, or has raised what `failure` describes."""

    rank: int
    failure: str = ""
