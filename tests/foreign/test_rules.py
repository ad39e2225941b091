import numpy as np
import pytest

import simparallel as sp

MESH = sp.Mesh(x=2)
R, S0, S1 = MESH.layout(None, None), MESH.layout("x", None), MESH.layout(None, "x")
P, M = (MESH.layout(None, None, partial="x", reduction=op) for op in ("sum", "max"))


def rules(function, *inputs, **options):
    found = sp.find_rules(function, *inputs, mesh=MESH, **options)
    return {(*rule.inputs, *rule.outputs) for rule in found}


def test_a_matrix_product_has_five_rules():
    assert rules(np.matmul, (4, 6), (6, 2)) == {
        (S0, R, S0),
        (R, S1, S1),
        (S1, S0, P),
        (P, R, P),
        (R, P, P),
    }


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: np.maximum(x, 0), {(S0, S0), (S1, S1), (M, M)}),
        (np.abs, {(S0, S0), (S1, S1)}),
        (np.transpose, {(S0, S1), (S1, S0), (P, P), (M, M)}),
        (lambda x: x.cumsum(1), {(S0, S0), (P, P)}),
        (lambda x: x.max(1, keepdims=True), {(S0, S0), (S1, M), (M, M)}),
        (lambda x: x.argmax(1, keepdims=True), {(S0, S0)}),
        (lambda x: (x > 0).any(keepdims=True), {(S0, M), (S1, M), (M, M)}),
        (lambda x: (x, x.sum(0, keepdims=True)), {(S0, S0, P), (S1, S1, S1), (P, P, P)}),
    ],
    ids=["relu", "abs", "transpose", "cumsum", "max", "argmax", "any", "two outputs"],
)
def test_rules_of_one_input_are_the_textbook_ones(function, expected):
    assert rules(function, (4, 4)) == expected


def test_a_mean_of_means_is_a_rule_only_for_even_shards():
    mean = (
        MESH.layout("x", split="ceil"),
        MESH.layout(partial="x", reduction="mean", split="ceil"),
    )
    assert mean in rules(np.mean, (4,), reductions=["mean"], split="ceil")
    assert mean not in rules(np.mean, (3,), reductions=["mean"], split="ceil")


def test_inputs_can_be_drawn_from_their_domain():
    found = rules(lambda table, ids: table[ids], (4, 2), lambda rng: rng.integers(4, size=6))
    assert (R, MESH.layout("x"), S0) in found
    assert not any(table == S0 for table, _, _ in found)


def test_on_two_axes_each_axis_follows_a_rule_of_its_own():
    mesh = sp.Mesh(a=2, b=2)
    found = sp.find_rules(lambda x: x.sum(1), (4, 4), mesh=mesh, reductions=["sum"])
    assert ((mesh.layout("b", "a"),), (mesh.layout("b", partial="a"),)) in found
    # 4 roles for each of 2 axes, less all copies, and 2 more orders within one dimension.
    assert len(found) == 4 * 4 - 1 + 2


def test_a_table_is_told_its_wrong_and_its_missing_rules():
    table = [((S0, S0), S0), ((P, P), P), ((P, R), P), ((S0, S1), S0), ((R, R), R)]
    found = sp.compare_rules(np.add, (4, 4), (4, 4), table=table, mesh=MESH, reductions=["sum"])
    assert not found
    assert len(found.right) == 3
    assert found.missing == (((S1, S1), (S1,)),)
    assert "Output 0 differs" in found.wrong[(P, R), (P,)]
    assert "raises ValueError" in found.wrong[(S0, S1), (S0,)]
    assert str(found).endswith("missing: (None, 'x'), (None, 'x') -> (None, 'x')")


def test_a_table_may_name_even_shards_by_any_convention():
    rows = MESH.layout("x", split="nested")
    assert sp.compare_rules(np.abs, (4,), table=[(rows, rows)], mesh=MESH)


def test_a_function_that_shows_nothing_has_no_verdict():
    with pytest.raises(sp.Inconclusive):
        rules(np.zeros_like, (4, 4))


def test_a_search_that_would_not_end_is_refused():
    with pytest.raises(sp.TooLarge, match="combinations"):
        sp.find_rules(np.where, *[(8, 8, 8)] * 3, mesh=sp.Mesh(a=2, b=2, c=2))


def test_a_rule_need_not_hold_where_the_function_is_undefined():
    assert rules(np.divide, (2, 2), (2, 2)) == {(S0, S0, S0), (S1, S1, S1), (P, R, P)}


def test_a_far_clamp_passes_no_pending_sum():
    assert rules(lambda x: x.clip(-65504, 65504), (2, 2), reductions="sum") == {(S0, S0), (S1, S1)}


def test_a_list_is_not_guessed_to_be_a_shape_or_values():
    with pytest.raises(TypeError, match="shape as a tuple"):
        rules(np.tanh, [4, 6])
