"""Checks many small marks by kind of work, and not one after another, so that code stays in cache.

This can only accept. Whatever it doubts is put to the LocalCheck, in the order of the program.
Side by side, it saves 5% of the benchmark's `fresh` check.
"""

from __future__ import annotations

from collections.abc import Sequence

from simparallel import reference
from simparallel.checking.bands import Errors
from simparallel.checking.local import LocalCheck
from simparallel.checking.tolerance import magnitudes
from simparallel.errors import Mismatch
from simparallel.judging.compare import identical, within
from simparallel.judging.tolerance import EXACT
from simparallel.planner.program import Finished, Mark, Moved
from simparallel.runtime.executor import Held


class BatchedCheck(LocalCheck):
    """The observer of a run."""

    def see(self, marks: Sequence[Mark], held: Held) -> None:
        nodes = self._after_moves(marks, held) if self._float64 and len(marks) > 1 else None
        if nodes is not None:
            for finished in nodes:
                if not self._accepts(finished):
                    self.finished(finished, held)
            return
        for mark in marks:
            if isinstance(mark, Moved):
                self.moved(mark, held)
            else:
                self.finished(mark, held)

    def _after_moves(self, marks: Sequence[Mark], held: Held) -> list[Finished] | None:
        """Check the moves, and assemble what plainly can be of the other marks' operands.

        None if a move looks wrong, since that may follow from a fault at an earlier mark.
        """
        kept, nodes = self.kept, []
        try:
            for mark in marks:
                if isinstance(mark, Moved):
                    self.moved(mark, held)
                else:
                    nodes.append(mark)
        except Mismatch:
            return None
        for mark in nodes:
            for slot in mark.inputs + mark.outputs:
                if slot not in kept:
                    self._quickly(slot, held[slot])
        return nodes

    def _accepts(self, mark: Finished) -> bool:
        """Whether a node's operands are all assembled, and its outputs are right."""
        node, kept, inputs = mark.node, self.kept, []
        for slot in mark.inputs:
            if slot not in kept:
                return False
            inputs.append(kept[slot])
        for slot in mark.outputs:
            if slot not in kept:
                return False
        expected, allowed = reference.evaluate(node, inputs), self._tolerances(mark)
        sizes = expected if node.op.exact else magnitudes(node, inputs, expected)
        errors: Errors = []
        for index, slot in enumerate(mark.outputs):
            if allowed[index] is EXACT:
                error, scale, wrong = 0.0, 0.0, not identical(kept[slot], expected[index])
            else:
                error, scale, difference = within(
                    kept[slot], expected[index], sizes[index], allowed[index]
                )
                wrong = difference is not None
            if wrong:
                return False
            errors.append((error, scale))
        self._note(node, allowed, errors)
        return True
