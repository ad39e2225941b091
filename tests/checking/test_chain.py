"""A program that computes each operator rightly, but from the wrong tensors, must not pass."""

import numpy as np
import pytest

import simparallel as sp
from simparallel import ops
from simparallel.planner.program import Compute, Finished
from simparallel.runtime import stepper
from tests.networks import normal

# Beside this, any other element of a result is within the end-to-end bound.
MASK = np.zeros((8, 8))
MASK[0, 0] = -1e30


def masked(a, b):
    return ops.Sub()(a, b) + sp.Tensor(MASK), ops.Add()(a, b) + sp.Tensor(MASK)


def of_sub(program, kind):
    return next(x for x in program.instructions if type(x) is kind and x.node.kind == "Sub")


def swap_operands(program):
    of_sub(program, Compute).reads.reverse()
    of_sub(program, Finished).inputs.reverse()


def swap_unseen(program):
    swap_operands(program)
    program.instructions.remove(of_sub(program, Finished))


def swap_results(program):
    program.results[:2] = program.results[1::-1]


def alias_inputs(program):
    a, b = list(program.leaves)[:2]
    lost, program.leaves[b] = program.leaves[b], program.leaves[a]
    for step in program.instructions:
        slots = step.inputs if type(step) is Finished else step.reads
        slots[:] = [program.leaves[a] if slot is lost else slot for slot in slots]


def drop_a_result(program):
    program.results.pop()


def drop_the_last_mark(program):
    program.instructions.remove([x for x in program.instructions if type(x) is Finished][-1])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (swap_operands, "The result of Sub .* takes another tensor as input 0"),
        (swap_unseen, "The result of Sub .* is not shown to the checker in its turn"),
        (drop_the_last_mark, "The result of .* is not shown to the checker in its turn"),
        (alias_inputs, "two of its inputs, states or constants are one tensor"),
        (drop_a_result, "another number of results"),
        (swap_results, "The output 0 .* is another tensor"),
    ],
)
def test_a_miswired_program_is_caught_beside_a_huge_mask(monkeypatch, fault, message):
    inputs, lower = (normal(8, 8), normal(8, 8, seed=1)), stepper.lower

    def faulty(*args, **options):
        program = lower(*args, **options)
        fault(program)
        return program

    assert sp.check(masked, *inputs, devices=8)
    monkeypatch.setattr(stepper, "lower", faulty)
    with pytest.raises(sp.Mismatch, match=message):
        sp.check(masked, *inputs, devices=8)
