"""Keeps the twin's parameters tied to the ranks', as optimizers come and go."""

from __future__ import annotations

from typing import Any

from simparallel.torch.declarations import Declared
from simparallel.torch.twin import tensors, wording
from simparallel.torch.twin.gathering import Holders
from simparallel.torch.twin.inbox import Inbox, Source
from simparallel.torch.twin.placing import Placing
from simparallel.torch.twin.records import Findings
from simparallel.torch.twin.targets import ALL, Target, covers

_REMEDY = 'Give the layout with declare.layout("name", dim=0), or a twin with --twin.'


class Layouts:
    """`guess` says which layouts are guesses, with the remedy."""

    def __init__(self, inbox: Inbox, declared: Declared, findings: Findings) -> None:
        self._inbox, self._declared, self._findings = inbox, declared, findings
        self.targets: dict[int, Target] = {}
        self.guess = ""
        # The targets that have been compared with the oldest step of each source.
        self._served: dict[Source, set[Target]] = {}
        self._owners: dict[Source, set[Target]] = {}

    def is_behind(self, optimizers: Any) -> bool:
        return any(
            id(x) not in self.targets for one in optimizers for x in tensors.parameters_of(one)
        )

    def place(self, optimizers: dict[Any, Any]) -> bool:
        """Find the ranks' pieces of the tensors that are new. Says whether any was loaded."""
        self._inbox.catch_up()
        trained = {
            id(x): (x, site) for one, site in optimizers.items() for x in tensors.parameters_of(one)
        }
        named = tensors.module_parameters(tensors.roots(x for x, _ in trained.values()))
        variables = tensors.variables()
        order = [key for key in named if key in trained] + [
            key for key in trained if key not in named
        ]
        new = []
        for key in order:
            if key not in self.targets:
                name, variable = named.get(key, ("",))[0], variables.get(key)
                label = wording.label(name, variable)
                self.targets[key] = Target(
                    trained[key][0], name or variable or "", label, trained[key][1]
                )
                new.append(self.targets[key])
        sources = [x for rank in self._inbox.sources for x in rank.values()]
        fresh = [x for x in sources if not x.placed and (x.about.trained or not x.about.frozen)]
        placing = Placing(new, fresh, self._declared)
        others = [
            Target(x, name, name)
            for key, (name, x) in named.items()
            if key not in trained and tensors.has_memory(x) and x.is_floating_point()
        ]
        if placing.loaded:
            self._load_others(others, placing.loaded, [x for x in sources if not x.placed])
        if guessed := [target.label for target in placing.guessed]:
            more = f" and {len(guessed) - 1} more" if len(guessed) > 1 else ""
            self.guess = (
                f"The layout of {guessed[0]}{more} is a guess: shards in rank order. {_REMEDY}"
            )
        for target in new:
            self._look_for_copies(target)
            for piece in target.pieces:
                self._owners.setdefault(piece.source, set()).add(target)
        return bool(placing.loaded)

    def _load_others(
        self, others: list[Target], loaded: dict[Target, Any], sources: list[Source]
    ) -> None:
        """A module's copy of an optimizer's tensor follows it. Frozen tensors are loaded."""
        originals = {tensors.digest(values): target for target, values in loaded.items()}
        frozen = []
        for other in others:
            if original := originals.get(tensors.digest(other.values())):
                other.store(original.values())
            elif not other.tensor.requires_grad:
                frozen.append(other)
        Placing(frozen, [source for source in sources if source.about.frozen], self._declared)

    def _look_for_copies(self, target: Target) -> None:
        places: dict[bytes, set[int]] = {}
        for source, _, where in target.pieces:
            if source.about.trained and source.about.constant is None and where is not ALL:
                start = where.start if isinstance(where, slice) else int(where[0])
                places.setdefault(source.about.value, set()).add(start)
        if any(len(starts) > 1 for starts in places.values()):
            self._findings.hazards.setdefault(
                "copies",
                f"The shards of {target.label} start as copies of each other, because the ranks "
                "drew them from one seed. They may never learn different things.",
            )

    def holders(self, targets: list[Target]) -> list[Holders] | None:
        """The ranks' next step of each target. None if the ranks have taken no more steps."""
        found = []
        for target in targets:
            pieces = [piece for piece in target.pieces if piece.source.about.trained]
            for source in {piece.source: None for piece in pieces}:
                while not source.steps and self._may_come(source) and self._inbox.pull(source.rank):
                    pass
            steps = [(piece, piece.source.steps[0]) for piece in pieces if piece.source.steps]
            found.append(Holders(target, steps))
        for holders in found:
            for piece in holders.target.pieces:
                self._serve(piece.source, holders.target)
        return found if any(holders.steps for holders in found) else None

    def _may_come(self, source: Source) -> bool:
        """A rank that steps its other tensors twice has left this one out."""
        return all(len(x.steps) < 2 for x in self._inbox.sources[source.rank].values())

    def _serve(self, source: Source, target: Target) -> None:
        served = self._served.setdefault(source, set())
        served.add(target)
        if served >= self._owners[source] and source.steps:
            source.steps.popleft()
            served.clear()

    def require_covered(self, holders: Holders, has_gradient: bool) -> None:
        target = holders.target
        if has_gradient and not covers(target, [piece for piece, _ in holders.steps]):
            if self._declared.find("local", target.name):
                return
            placed = covers(target, target.pieces)
            why = (
                "was not stepped on every rank"
                if placed
                else "was not found in the ranks' optimizers"
            )
            self._doubt(f"Some of {target.label} {why}, and is not compared. {_REMEDY}")

    def require_placed(self) -> None:
        for source in (x for rank in self._inbox.sources for x in rank.values()):
            is_missed = source.active and not source.placed and source.initial.size
            if is_missed and source.about.trained and not self._declared.find("local", source.name):
                name = source.name or "A tensor in no module"
                self._doubt(f"{name} on rank {source.rank} was not found in the twin. {_REMEDY}")

    def _doubt(self, text: str) -> None:
        if not self._findings.doubts:
            self._findings.doubts.append(text)
