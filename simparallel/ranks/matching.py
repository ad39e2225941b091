"""Matches posts with each other, and explains those that can never match.

It sees no data and runs nothing, so every process that is fed the same posts decides the same.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from simparallel.errors import CollectiveError
from simparallel.layout.names import show_ranks
from simparallel.ranks import agreement
from simparallel.ranks.mail import Mail
from simparallel.ranks.posts import ANY, Ended, Group, Post

# A group's posts in its order, or a send and its recv.
Match = tuple[Post, ...]
_MOST_LINES = 16
_LONGEST_CYCLE = 8


class _Calls:
    """A group's unfinished collectives. Each member's nth call meets the others' nth."""

    def __init__(self) -> None:
        self.issued = Counter[int]()
        self.meetings: dict[int, list[Post]] = {}


class Matcher:
    """`waiting` has the call at which each rank stands; `returned`, the ranks that ended."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self.ranks = ranks
        self.waiting: dict[int, Post] = {}
        self.returned: set[int] = set()
        self._calls: dict[Group, _Calls] = {}
        self._mail = Mail()

    def feed(self, news: Iterable[Post | Ended]) -> list[Match]:
        """`match`, for a round after which every rank waits in a call or has ended.

        No matches are left only when all ranks have returned; any other standstill raises.
        """
        matches = self.match(news)
        if not matches and (self.waiting or self._mail.unmet()):
            raise self.standstill()
        return matches

    def match(self, news: Iterable[Post | Ended]) -> list[Match]:
        """The matches that the news completes. Calls that meet and disagree raise."""
        joined: list[tuple[Post, int]] = []
        messages: list[Match] = []
        for item in news:
            if isinstance(item, Ended):
                self.returned.add(item.rank)
                continue
            if item.request.wait:
                self.waiting[item.rank] = item
            if item.group:
                joined.append((item, self._join(item, item.group)))
            else:
                messages += self._mail.add(item)
        matches = [match for post, number in joined if (match := self._confirm(post, number))]
        for send, recv in messages:
            if problem := agreement.of_message(send, recv):
                raise self._disagreement(send, recv, problem, (send, recv))
        matches += messages
        for match in matches:
            for post in match:
                if self.waiting.get(post.rank) is post:
                    del self.waiting[post.rank]
        return matches

    def _join(self, post: Post, group: Group) -> int:
        """Add a post to its meeting, whose first post has data if any has. Gives its number."""
        if group not in self._calls:
            self._calls[group] = _Calls()
        calls = self._calls[group]
        number = calls.issued[post.rank]
        calls.issued[post.rank] += 1
        members = calls.meetings.setdefault(number, [])
        members.append(post)
        if members[0].shape is None and post.shape is not None:
            members[0], members[-1] = post, members[0]
        return number

    def _confirm(self, post: Post, number: int) -> Match | None:
        """Hold a post to its meeting. The last to join one that is full gives the match."""
        group = post.group
        assert group
        meetings = self._calls[group].meetings
        if number not in meetings:
            return None
        members = meetings[number]
        full = len(members) == len(group.ranks)
        for member in members if full else [post]:
            if problem := agreement.of_members(members[0], member):
                raise self._disagreement(members[0], member, problem, members)
        if not full:
            return None
        match = tuple(sorted(members, key=lambda member: group.index[member.rank]))
        if post.splits and (found := agreement.of_splits(match)):
            raise self._disagreement(*found, match)
        del meetings[number]
        return match

    def standstill(self, others: Mapping[int, str] | None = None) -> CollectiveError:
        """Why no rank can go on. `others` says what the ranks do that wait in no call."""
        return self.error(self._why_still(), others)

    def _why_still(self) -> str:
        if not self.waiting:
            return "A message was never received." if self._mail.unmet() else "No rank can go on."
        explained = set()
        for _, post in sorted(self.waiting.items()):
            if post.group in explained:
                continue
            if post.group:
                explained.add(post.group)
            awaited = self._awaited(post)
            absent = [rank for rank in awaited if rank in self.returned]
            if absent and (post.request.peer != ANY or post.group or absent == awaited):
                deed = {"send": "receiving", "recv": "sending"}.get(post.request.kind, "calling")
                return (
                    f"The {post.request.kind} of rank {post.rank} can never finish: "
                    f"{show_ranks(sorted(absent))} returned without {deed} it."
                )
        return self._describe_cycle()

    def _describe_cycle(self) -> str:
        path: dict[int, int] = {}
        rank = min(self.waiting)
        while rank not in path:
            path[rank] = len(path)
            awaited = [x for x in self._awaited(self.waiting[rank]) if x in self.waiting]
            if not awaited:
                return "No rank can go on."
            rank = awaited[0]
        cycle = list(path)[path[rank] :]
        steps = [str(member) for member in cycle[:_LONGEST_CYCLE]]
        if len(cycle) > _LONGEST_CYCLE:
            steps.append("...")
        text = f"Ranks wait for each other in a cycle: {' -> '.join(steps)} -> {rank}."
        posts = [self.waiting[member] for member in cycle]
        if all(post.group for post in posts):
            return f"{text} They name different groups, or list one in different orders."
        if all(post.request.ordered for post in posts):
            return (
                f"{text} On NCCL a send waits for its recv, and two ranks' messages run in order "
                "unless they share a batch_isend_irecv."
            )
        if all(post.request.kind == "send" for post in posts):
            remedy = "an isend" if posts[0].form == "buffer" else "given wait=False"
            return f"{text} A send waits for its recv, unless it is {remedy}."
        return text

    def _awaited(self, post: Post) -> list[int]:
        """The ranks whose calls a post lacks."""
        if post.group:
            meetings = self._calls[post.group].meetings.values()
            members = next(x for x in meetings if any(member is post for member in x))
            present = {member.rank for member in members}
            return [rank for rank in post.group.ranks if rank not in present]
        if post.request.peer == ANY:
            return [rank for rank in self.ranks if rank != post.rank]
        return [post.request.peer]

    def _disagreement(
        self, first: Post, second: Post, problem: str, met: Sequence[Post]
    ) -> CollectiveError:
        behind = sorted(x.rank for x in met if x.group and x.phase == "backward")
        ahead = sorted(x.rank for x in met if x.group and x.phase != "backward")
        if behind and ahead:
            kind = next(x.request.kind for x in met if x.phase == "backward")
            problem += (
                f". {show_ranks(ahead).capitalize()} skipped the {kind} that "
                f"{show_ranks(behind)} reached in the backward pass"
            )
        early = {x.rank: f"called {x}" for x in met if self.waiting.get(x.rank) is not x}
        return self.error(f"Ranks {first.rank} and {second.rank} disagree: {problem}.", early)

    def error(self, headline: str, others: Mapping[int, str] | None = None) -> CollectiveError:
        """The headline, and a line for each set of ranks that do the same thing."""
        states: dict[str, list[int]] = {}
        shown: dict[object, str] = {}
        for rank in sorted(self.ranks):
            if others and rank in others:
                state = others[rank]
            elif post := self.waiting.get(rank):
                call = post._replace(rank=0, serial=0, splits=None, batch=None)
                if call not in shown:
                    shown[call] = f"waiting in {post}"
                state = shown[call]
            else:
                state = "returned" if rank in self.returned else "ready to go on"
            states.setdefault(state, []).append(rank)
        for post in self._mail.unmet():
            if self.waiting.get(post.rank) is not post:
                word = "unreceived" if post.request.kind == "send" else "unanswered"
                states.setdefault(f"{word} {post}", []).append(post.rank)
        lines = [f"{show_ranks(sorted(set(ranks)))}: {state}" for state, ranks in states.items()]
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES:] = [f"and {len(lines) - _MOST_LINES} more"]
        return CollectiveError("\n  ".join([headline, *lines]))
