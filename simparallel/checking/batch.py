"""Checks many small marks by kind of work, and not one after another, so that code stays in cache.

This can only accept. Whatever it doubts is put to the LocalCheck, in the order of the program.
"""

from __future__ import annotations

from collections.abc import Sequence

from simparallel import reference
from simparallel.checking.bands import Errors
from simparallel.checking.compare import identical, within
from simparallel.checking.local import LocalCheck
from simparallel.checking.tolerance import EXACT, magnitudes
from simparallel.host.buffers import Array
from simparallel.planner.program import Finished, Mark, Moved
from simparallel.runtime.executor import Held

# A node's outputs by the reference, and their magnitudes.
_Expected = tuple[Sequence[Array], Sequence[Array]]


class BatchedCheck(LocalCheck):
    """The observer of a run."""

    def see(self, marks: Sequence[Mark], held: Held) -> None:
        expected = self._expect(marks, held) if self._float64 and len(marks) > 1 else None
        if expected is None:
            for mark in marks:
                if isinstance(mark, Moved):
                    self.moved(mark, held)
                else:
                    self.finished(mark, held)
            return
        for mark, due in expected.items():
            if due is None or not self._accepts(mark, *due):
                self.finished(mark, held)

    def _expect(self, marks: Sequence[Mark], held: Held) -> dict[Finished, _Expected | None] | None:
        """Check the moves, and then evaluate the nodes. None if anything goes wrong."""
        kept = self._kept
        found: dict[Finished, _Expected | None] = {}
        try:
            for mark in marks:
                if isinstance(mark, Moved):
                    self.moved(mark, held)
                else:
                    found[mark] = None
            for mark in found:
                for slot in mark.inputs + mark.outputs:
                    if slot not in kept:
                        self._quickly(slot, held[slot])
            for mark in found:
                found[mark] = self._evaluate(mark)
        except Exception:  # which may follow from a fault at an earlier mark
            return None
        return found

    def _evaluate(self, mark: Finished) -> _Expected | None:
        """None unless the inputs are assembled."""
        node, inputs = mark.node, []
        for slot in mark.inputs:
            if slot not in self._kept:
                return None
            inputs.append(self._kept[slot])
        outputs = reference.evaluate(node, inputs)
        return outputs, outputs if node.op.exact else magnitudes(node, inputs, outputs)

    def _accepts(self, mark: Finished, expected: Sequence[Array], sizes: Sequence[Array]) -> bool:
        allowed = self._tolerances(mark)
        errors: Errors = []
        for slot in mark.outputs:
            index, actual = len(errors), self._kept.get(slot)
            if actual is None:
                return False
            if allowed[index] is EXACT:
                if not identical(actual, expected[index]):
                    return False
                errors.append((0.0, 0.0))
            else:
                error, scale, wrong = within(actual, expected[index], sizes[index], allowed[index])
                if wrong:
                    return False
                errors.append((error, scale))
        self._note(mark.node, allowed, errors)
        return True
