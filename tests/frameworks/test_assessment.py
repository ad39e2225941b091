"""What counts as a failure. NumPy stands for the framework, and each test gives the sharded run."""

import types
from dataclasses import replace

import numpy as np
import pytest

import simparallel as sp
from simparallel.frameworks import shrinking, values
from simparallel.frameworks.assessment import assess
from simparallel.frameworks.case import Case, Operand, Placing, Step
from simparallel.frameworks.framework import Framework, Sharded, squeezed

X = np.array([-1.5, 2.25, 0.75, -3.5])


def unsharded(case):
    names = {"np": np, **{name: x.array for name, x in case.operands.items()}}
    for statement, _ in case.statements():
        exec(statement, names)
    return [np.asarray(names["y"])]


@pytest.fixture(autouse=True)
def numpy_as_the_framework(monkeypatch):
    monkeypatch.setattr(Framework, "runner", lambda _: types.SimpleNamespace(unsharded=unsharded))


def chain(x, *calls):
    steps = tuple(Step("call", f"y = {call}") for call in calls)
    return Case("dtensor", sp.Mesh(dp=2), Operand(x, Placing.whole(x.ndim)), steps)


def outcome(case, first, second=None):
    return assess(
        case, Sharded([[np.asarray(first), np.asarray(first if second is None else second)]])
    )


def test_a_wrong_value_shape_or_dtype_on_any_rank_fails():
    case = chain(X, "$t0 + 1")
    assert outcome(case, X + 1).verdict == "checked"
    assert "2 times the unsharded value" in outcome(case, 2 * (X + 1)).message
    for wrong in (X + 1.001, (X + 1)[:3], np.float32(X + 1)):
        assert outcome(case, X + 1, wrong).verdict == "failed"


@pytest.mark.parametrize(
    ("case", "other"),
    [
        (chain(np.array([1.0, 5, 5]), "$t0.argmax()"), 2),
        (chain(X, "np.maximum($t0, 0)", "$t0.argmin()"), 3),
        (chain(np.array([0.1, 0.2, 0.7]), "$t0.sum()", "np.floor($t0)"), 0.0),
        (chain(np.array([[1, 2], [2, 4 + 1e-14]]), "np.linalg.inv($t0)[0, 0]"), 1.0),
        (chain(X, "np.log($t0)", "np.nansum($t0)"), 1.0),
    ],
    ids=["a tie", "a tie that a step makes", "a jump", "a singular matrix", "NaN on the way"],
)
def test_a_case_with_no_one_right_result_is_no_failure(case, other):
    assert outcome(case, other).verdict == "inconclusive"


def test_an_index_that_is_wrong_without_a_tie_fails():
    assert outcome(chain(X, "np.maximum($t0, 0)", "$t0.argmax()"), 2).verdict == "failed"


def test_labels_that_a_loss_compares_exactly_are_no_tie():
    labels = Operand(np.array([1.0, -1, -1, 1]), Placing.whole(1))
    case = replace(chain(X), steps=(Step("loss", "y = np.where($t1 == 1, $t0, 0)", (labels,)),))
    assert outcome(case, X).verdict == "failed"


def test_the_rounding_of_what_cancels_is_no_failure_and_no_proof():
    assert outcome(chain(X, "$t0 - $t0.mean()", "$t0.sum()"), 4e-16).verdict == "inconclusive"


def test_a_step_in_float32_sets_the_tolerance_of_later_ones():
    case = chain(X, "$t0.astype('f4')", "$t0.astype('f8') / 3")
    assert outcome(case, X / 3 * (1 + 3e-6)).verdict == "checked"


def test_shrinking_leaves_what_a_fault_needs():
    rows = Placing(((sp.Strided("dp", 1), sp.Strided("tp", 1)), ()))
    x = np.random.default_rng(0).standard_normal((7, 6))
    case = replace(chain(x, "np.exp($t0)", "$t0.mean(0)", "-$t0"), mesh=sp.Mesh(dp=2, tp=3))
    case = replace(case, first=Operand(x, rows))

    def mean_of_uneven_shards(case):
        sizes = {x[0] for x in case.first.placing.on(case.mesh).shapes(case.first.array.shape)}
        return len(sizes - {0}) > 1 and "mean" in case.arguments()

    passes = (*shrinking.ESSENTIAL, *shrinking.THOROUGH)
    small = shrinking.shrunk(case, passes, mean_of_uneven_shards, lambda x: unsharded(x)[0], 99)
    assert [step.source for step in small.steps] == ["y = $t0.mean(0)"]
    assert (small.mesh.size, small.first.array.shape) == (2, (3, 1))
    assert sorted(small.first.array.flat) == [1, 2, 3]


@pytest.mark.parametrize(("needed", "left"), [("sum(1)", "$t0.sum(1)"), ("sum(0)", "")])
def test_an_earlier_call_stays_only_if_the_fault_needs_it(needed, left):
    step = Step("sum", "y = $t0.sum(0)", earlier="$t0.sum(1)")
    case = replace(chain(X.reshape(2, 2)), steps=(step,))
    small = shrinking.shrunk(
        case, shrinking.ESSENTIAL, lambda x: needed in x.arguments(), lambda x: unsharded(x)[0], 9
    )
    assert small.steps[0].earlier == left


def test_shrinking_keeps_sizes_equal_for_an_operator_that_does_not_check_them():
    step = Step("add", "y = $t0.sum(0)[0] + $t1", (Operand(X, Placing.whole(1)),), trusting=True)
    case = replace(chain(np.stack([X, X, X])), steps=(step,))

    def has_four_weights(case):
        x, weights = (operand.array for operand in case.operands.values())
        assert x.shape[1] == len(weights)
        return len(weights) == 4

    small = shrinking.shrunk(
        case, shrinking.THOROUGH, has_four_weights, lambda x: unsharded(x)[0], 99
    )
    assert small.first.array.shape == (1, 4)


def test_shrinking_keeps_indices_distinct_and_in_range():
    index = Operand(np.array([1, 4]), Placing.whole(1))
    case = replace(
        chain(np.arange(6.0) + 1), steps=(Step("take", "y = $t0.take($t1, mode='clip')", (index,)),)
    )

    def has_two_indices(case):
        x, index = (operand.array for operand in case.operands.values())
        assert index.max() < len(x) and len(set(index)) == len(index)
        return len(index) == 2

    small = shrinking.shrunk(
        case, shrinking.THOROUGH, has_two_indices, lambda x: unsharded(x)[0], 99
    )
    assert len(small.first.array) == 2


@pytest.mark.parametrize(
    ("reduction", "total"), [("sum", np.sum), ("mean", np.mean), ("max", np.max)]
)
def test_pending_terms_are_exact_and_as_short_as_the_values(reduction, total):
    terms = np.array(values.terms(X, sp.Mesh(dp=3).layout(None, partial="dp", reduction=reduction)))
    assert np.array_equal(total(terms, 0), X) and not np.array_equal(terms[0], terms[1])
    assert np.array_equal(4 * terms, np.rint(4 * terms))


def test_a_long_script_is_squeezed_under_twenty_lines():
    script = squeezed("def f():", [f"    x{n} = {n}" for n in range(30)], "    return x0 + x29")
    names = {}
    exec(script, names)
    assert len(script.splitlines()) == 19 and names["f"]() == 29
