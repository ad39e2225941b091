"""The twin's side of the check: it follows the ranks step by step."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from simparallel.errors import Inconclusive, Mismatch
from simparallel.host.types import Array
from simparallel.layout.names import show_ranks
from simparallel.ranks.forked import child
from simparallel.torch import flights, stepping
from simparallel.torch.declarations import Declared
from simparallel.torch.twin import batches, gathering, outputs, records, taps, tensors
from simparallel.torch.twin.comparing import Comparison, Part
from simparallel.torch.twin.feeding import Feeder
from simparallel.torch.twin.gathering import Holders
from simparallel.torch.twin.inbox import Inbox
from simparallel.torch.twin.judge import Judge
from simparallel.torch.twin.layouts import Layouts
from simparallel.torch.twin.probing import Job, Noise, Snapshot
from simparallel.torch.twin.targets import Target


class Twin(taps.Side):
    """In a probe it does the same and judges nothing, up to the update that the `_job` names."""

    def __init__(self, ranks: int, declared: Declared, *, same_program: bool) -> None:
        self.declared, self._ranks = declared, ranks
        self._findings = records.Findings(declared=declared.matched)
        self._inbox = Inbox(ranks, same_program=same_program)
        self._feeder = Feeder(self._inbox, self._findings)
        self._layouts = Layouts(self._inbox, declared, self._findings)
        self._judge = Judge(self._probe, declared)
        self._judge.locate = self._locate
        self._snapshot, self._stale, self._has_modules = Snapshot(), True, False
        self._job: Job | None = None
        self._noise: Noise | None = None
        # The updates since the snapshot, and those of each tensor in all.
        self._updates, self._steps = 0, Counter[Target]()
        self._holders: list[Holders] = []
        self._before: dict[Target, Array] = {}
        # Where a gradient that was reduced here is too small to be sure of its sign.
        self._unsure: dict[Target, Array] = {}
        self._stepped: dict[Target, Array] = {}
        self._clips: list[tuple[float, float]] = []
        self._outputs = outputs.Outputs()
        self._guesses: list[str] = []

    @contextmanager
    def _judging(self) -> Iterator[None]:
        """A verdict goes to the host, past any handler in the script."""
        try:
            with taps.closed():
                yield
        except Inconclusive as doubt:
            self._give_up(str(doubt))
        except (Mismatch, ValueError) as error:
            self._tell(error)

    def _tell(self, error: Exception | None = None) -> None:
        if self._job is None:
            flights.link().ask(records.SERVICE, records.Tell(self._findings, error), "")
        elif error:
            os._exit(1)

    def _give_up(self, doubt: str) -> NoReturn:
        self._findings.doubts.append(doubt)
        self._tell()
        child.halt(flights.link())

    def await_ranks(self) -> None:
        self._inbox.catch_up()

    @property
    def has_heard(self) -> bool:
        """Whether it has taken a record, which no other twin could have."""
        return any(self._inbox.sources) or self._job is not None

    def take_snapshot(self) -> None:
        if self._job is not None:
            return
        self._inbox.answers, self._updates, self._stale = [], 0, False
        self._job = self._snapshot.take()
        if self._job is not None:
            self._noise = Noise(self._job.seed)
            self._noise.on = self._job.phase == "gradient"
            self._noise.__enter__()

    def _probe(self, phase: str, seed: int) -> dict[Target, Array] | None:
        arrays = self._snapshot.run(Job(self._inbox.answers, self._updates, phase, seed))
        return arrays and {x.target: array for x, array in zip(self._holders, arrays)}

    def _is_probing(self, phase: str) -> bool:
        return self._job is not None and (self._job.update, self._job.phase) == (
            self._updates,
            phase,
        )

    def batch(
        self, key: tuple[Any, ...], load: Callable[[], Any], dim: int, share: taps.Share
    ) -> Any:
        try:
            return self._feeder.batch(key, load, dim)
        except Inconclusive as doubt:
            self._give_up(str(doubt))

    def length(self, key: tuple[Any, ...], own: int) -> int:
        return self._feeder.length(key, own)

    def draw(self, key: tuple[Any, ...], own: Tensor, generator: Any) -> Tensor:
        return self._feeder.draw(key, own)

    def batch_norm(self, x: Tensor, normalise: Callable[..., Tensor]) -> Tensor:
        return self._feeder.batch_norm(x, normalise)

    def overflowed(self, own: bool) -> bool:
        """Whether a loss scale overflows depends on the batch's size, so the ranks decide."""
        items = self._inbox.take(("overflow",))
        if len({item.detail for item in items}) > 1:
            skipping = tuple(item.rank for item in items if item.detail)
            step = self._findings.steps + 1
            text = f"only {show_ranks(skipping)} skipped step {step} for an overflow."
            self._tell(Mismatch(text, phase="update", step=step, ranks=skipping))
        return bool(items[0].detail) if items else own

    def clipped(self, norm: float, limit: float) -> None:
        self._clips.append((norm, limit))

    def before_forward(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        if self._layouts.is_behind(stepping.optimizers):
            with self._judging():
                self._layouts.place(dict(stepping.optimizers))
        if not torch.is_grad_enabled() or not stepping.optimizers:
            return
        if self._stale or not self._has_modules:
            self._has_modules = True
            self.take_snapshot()
        x = tensors.first_tensor([args, kwargs])
        with taps.closed():
            if x is not None and x.grad_fn is None and tensors.has_memory(x):
                self._feeder.inputs.append(batches.describe(x))

    def after_module(self, module: torch.nn.Module, output: Any) -> None:
        if not self._steps and stepping.optimizers and torch.is_grad_enabled():
            with taps.closed():
                self._outputs.add(module, output)

    def _locate(self) -> list[str]:
        if self._judge.step > 1 or records.MESSAGES in self._inbox.habits:
            return []
        own = self._outputs.by_name(tensors.roots(x.target.tensor for x in self._holders))
        theirs: list[Any] = [record.outputs for record in self._inbox.latest]
        name = outputs.first_to_differ(own, theirs, max(self._judge.slack, 1e-4))
        return [f"The first module whose output differs is {name}."] if name else []

    def before_update(self, optimizer: Any) -> None:
        with self._judging():
            everyone = {optimizer: None, **stepping.optimizers}
            if self._layouts.is_behind([optimizer]) and self._layouts.place(everyone):
                self._guesses.append(_LOADED_LATE)
            wanted = {id(tensor) for tensor in tensors.parameters_of(optimizer)}
            targets = [x for key, x in self._layouts.targets.items() if key in wanted and x.size]
            self._inbox.catch_up()
            self._require_no_idling()
            self._holders = self._layouts.holders(targets) or self._end_early(targets)
            if self._is_probing("gradient"):
                self._snapshot.finish([self._expected(x.target) for x in self._holders])
            self._steps.update(targets)
            self._judge.step = max(self._steps[target] for target in targets)
            self._before = {target: target.values().copy() for target in targets}
            self._take_gradients()
            self._take_options(optimizer)
            if self._is_probing("update") and self._noise:
                self._noise.on = True

    def _require_no_idling(self) -> None:
        if records.IDLES in self._inbox.habits:
            raise Inconclusive(
                f"Some ranks have no batch for step {self._findings.steps + 1}, and Join stands in "
                "for them, which one rank cannot imitate. Stop before that with --steps "
                f"{self._findings.steps}, or give every rank as many batches."
            )

    def _end_early(self, targets: list[Target]) -> NoReturn:
        if not any(target.pieces for target in targets) and any(self._inbox.sources):
            raise Inconclusive(
                "No tensor of the twin's optimizer was found on the ranks. Give the layouts with "
                "declare.layout, or a twin with --twin."
            )
        raise Inconclusive(
            "The twin takes more optimizer steps than the ranks. Stop both in time with --steps."
        )

    def _expected(self, target: Target) -> Array:
        gradient = tensors.gradient(target.tensor)
        if gradient is None:
            return np.zeros_like(target.values())
        own = tensors.wide(tensors.view(gradient))
        return own * self._scale()

    def _scale(self) -> float:
        declaration = self.declared.find("scale")
        return float(declaration.value(self._ranks)) if declaration else 1.0

    def _compared(self) -> list[Holders]:
        return [x for x in self._holders if not self.declared.find("local", x.target.name)]

    def _take_gradients(self) -> None:
        """Judge the ranks' gradients, and put them in place of the twin's."""
        comparisons, self._unsure = {}, {}
        for holders in self._compared():
            target = holders.target
            self._layouts.require_covered(holders, target.tensor.grad is not None)
            if holders.has_gradient or target.tensor.grad is not None:
                comparisons[holders], reduced = holders.gradient(self._expected(target))
                if reduced:
                    sizes = np.abs(comparisons[holders].actual)
                    self._unsure[target] = sizes < 1e3 * comparisons[holders].error.max()
        if self._job is None:
            self._judge_gradients(list(comparisons.values()))
        for holders, comparison in comparisons.items():
            if holders.steps and not holders.has_gradient:
                holders.target.tensor.grad = None
            else:
                holders.target.store_gradient(comparison.actual)

    def _judge_gradients(self, comparisons: list[Comparison]) -> None:
        judge = self._judge
        self._feeder.review()
        unplaced = self._findings.doubts
        judge.guesses = [
            *self._guesses,
            *self._feeder.guesses,
            *unplaced,
            *([] if judge.confirmed else filter(None, [self._layouts.guess])),
        ]
        judge.counts = {self._feeder.joined: "the number of ranks that share a batch"}
        judge.counts = {**judge.counts, self._ranks: "the number of ranks"}
        for holders in self._compared():
            judge.values(Comparison(holders.target, self._before[holders.target], holders.before()))
        for comparison in self._compare_others(Target.values):
            judge.values(comparison)
        judge.gradients(comparisons, layout_is_known=not self._layouts.guess)
        ranks = [self._inbox.take(("clip",), wait=False) for _ in self._clips]
        judge.clipping(self._clips, ranks, self._scale())
        self._findings.has_gradient = judge.confirmed
        self._findings.worst_error = max(self._findings.worst_error, judge.error)

    def _compare_others(self, expected: Callable[[Target], Array]) -> Iterator[Comparison]:
        """The values of the ranks' modules, where their optimizers hold copies."""
        steps = {source: step for rank in self._inbox.others for source, step in rank}
        for target in self._layouts.targets.values():
            if self.declared.find("local", target.name) or not tensors.has_memory(target.tensor):
                continue
            held = [(x, steps[x.source]) for x in target.pieces if x.source in steps]
            if parts := [Part(piece, step.before, step.held.before) for piece, step in held]:
                yield Comparison(target, expected(target), parts)

    def _take_options(self, optimizer: Any) -> None:
        by_tensor = {id(holders.target.tensor): holders for holders in self._holders}
        for group in optimizer.param_groups:
            members = [by_tensor[id(x)] for x in group["params"] if id(x) in by_tensor]
            theirs = gathering.options(members, self._judge.step)
            gathering.require_same_decay(members, group, self._judge.step)
            group.update({name: value for name, value in theirs.items() if name in group})

    def after_update(self, optimizer: Any) -> None:
        with self._judging():
            if self._is_probing("update"):
                self._snapshot.finish([holders.target.values() for holders in self._holders])
            comparisons = [
                Comparison(x.target, x.target.values().copy(), x.after()) for x in self._compared()
            ]
            for comparison in comparisons:
                if comparison.target in self._unsure:
                    comparison.error[self._unsure[comparison.target]] = 0
            if self._job is None:
                self._judge.updates(comparisons, self._before)
            for comparison in comparisons:
                comparison.target.store(comparison.actual)
                self._stepped[comparison.target] = comparison.actual
            self._end_step()
        if not self._has_modules:
            self.take_snapshot()

    def _end_step(self) -> None:
        self._inbox.end_step()
        self._feeder.end_step()
        self._layouts.require_placed()
        self._updates, self._stale, self._clips = self._updates + 1, True, []
        self._findings.steps = max(self._steps.values())
        compared = [x for x in self._stepped if x.pieces and not x.name.startswith("the ")]
        self._findings.parameters = len(compared)
        self._findings.elements = sum(len(self._stepped[target]) for target in compared)
        self._tell()

    def finish(self) -> None:
        """At their end the ranks hold what the last step gave, or what the twin has made of it."""
        with self._judging():
            for rank in range(self._ranks):
                while not self._inbox.is_ahead(rank) and self._inbox.pull(rank):
                    self._require_no_idling()
                if self._inbox.is_ahead(rank):
                    raise Inconclusive(
                        f"On one rank the script ends before step {self._findings.steps + 1}. Stop "
                        "in time with --steps, or give the twin its own arguments with --twin-args."
                    )
            if not all(record.last for record in self._inbox.latest):
                return self._tell()

            def nearest(target: Target) -> Array:
                return self._stepped.get(target, target.values())

            for comparison in self._compare_others(nearest):
                target = comparison.target
                final = target.values()
                if len(final) == len(comparison.expected):
                    off = [
                        x
                        for x in comparison.parts
                        if not self._is_near(target, comparison.expected, x)
                    ]
                    if off:
                        self._judge.values(Comparison(target, final, off), _AT_THE_END)
            self._tell()

    def _is_near(self, target: Target, expected: Array, part: Part) -> bool:
        if (part.values() == expected[part.piece.places]).all():
            return True
        comparison = Comparison(target, expected, [part])
        return comparison.within(self._judge.bound_of_values(comparison))


_LOADED_LATE = (
    "The twin used its own initial values before it could be given the ranks'. Seed them alike."
)
_AT_THE_END = "That is at the script's end. The last update was right, so it changed after that."
