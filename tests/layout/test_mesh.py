import numpy as np
import pytest

from simparallel.layout.mesh import Mesh, Strided
from simparallel.sharded.array import shard

MESH = Mesh(dp=2, tp=4)


def held(array, layout):
    return [part.tolist() for part in shard(array, layout).shards]


@pytest.mark.parametrize(
    ("split", "sizes"),
    [
        ("nested", [2, 2, 1, 0, 2, 2, 1, 0]),
        ("ceil", [2, 2, 2, 2, 2, 0, 0, 0]),
        ("balanced", [2, 2, 1, 1, 1, 1, 1, 1]),
    ],
)
def test_each_convention_cuts_ten_elements_its_own_way(split, sizes):
    parts = held(np.arange(10), MESH.layout(("dp", "tp"), split=split))
    assert [len(part) for part in parts] == sizes
    assert [x for part in parts for x in part] == list(range(10))


def test_axes_on_one_dimension_go_from_major_to_minor():
    assert held(np.arange(8), MESH.layout(("tp", "dp"))) == [[i] for i in (0, 2, 4, 6, 1, 3, 5, 7)]


def test_ranks_along_an_unused_axis_hold_copies():
    assert held(np.arange(4), MESH.layout("dp")) == [[0, 1]] * 4 + [[2, 3]] * 4


def test_a_permuted_mesh_lists_shards_by_rank_and_not_by_position():
    mesh = Mesh(a=2, b=2, ranks=[[7, 2], [5, 0]])
    assert held(np.arange(4), mesh.layout(("a", "b"))) == [[3], [1], [2], [0]]
    assert mesh.groups("a") == ((7, 5), (2, 0))
    assert (mesh.index(5, "a"), mesh.index(5, ("b", "a"))) == (1, 1)


def test_a_strided_shard_holds_its_piece_of_every_part():
    layout = Mesh(tp=2).layout(Strided("tp", 3))
    assert held(np.arange(12), layout) == [[0, 1, 4, 5, 8, 9], [2, 3, 6, 7, 10, 11]]
    assert shard(np.arange(12), layout).full().tolist() == list(range(12))
    with pytest.raises(ValueError, match="strided"):
        layout.box((12,), 0)


def test_explicit_sizes_may_be_empty():
    layout = Mesh(x=3).layout("x", sizes={0: (3, 0, 1)})
    assert held(np.arange(4), layout) == [[0, 1, 2], [], [3]]


def test_an_axis_of_one_rank_changes_no_layout():
    mesh = Mesh(a=1, b=2)
    assert mesh.layout(("a", "b")) == mesh.layout("b", partial="a", reduction="max")


def test_a_layout_prints_as_the_arguments_that_make_it():
    layout = MESH.layout("dp", None, partial="tp", reduction="max", sizes={0: (1, 2)})
    assert str(layout) == "('dp', None, partial='tp', reduction='max', sizes={0: (1, 2)})"
    assert repr(Mesh(x=2, ranks=[1, 0])) == "Mesh(x=2, ranks=[1, 0])"


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: MESH.layout("pp"), ValueError, r"Mesh\(dp=2, tp=4\) has no axis 'pp'"),
        (lambda: MESH.layout("tp", "tp"), ValueError, "'tp' is used twice"),
        (lambda: MESH.layout("tp", partial="tp"), ValueError, "'tp' is used twice"),
        (lambda: MESH.layout(0), TypeError, "named by a string, not 0"),
        (lambda: MESH.layout("dp", split="floor"), ValueError, "split must be one of"),
        (lambda: MESH.layout("dp", reduction="max"), ValueError, "partial="),
        (lambda: MESH.layout("dp", sizes={0: (1, 2, 3)}), ValueError, "split 2 ways"),
        (lambda: MESH.layout("dp", sizes={1: (1, 2)}), ValueError, "names dimension 1"),
        (lambda: MESH.layout("dp", sizes={0: (-1, 2)}), ValueError, "at least 0"),
        (lambda: Mesh(), ValueError, "at least one axis"),
        (lambda: Mesh((2, 4)), TypeError, "as keywords"),
        (lambda: Mesh(dp=0), ValueError, "'dp' must be at least 1"),
        (lambda: Mesh(dp=2.0), TypeError, "'dp' must be an int"),
        (lambda: Mesh(dp=2, ranks=[1, 1]), ValueError, "Rank 1 is listed twice"),
        (lambda: Mesh(dp=2, ranks=[0, 1, 2]), ValueError, "must list 2 ranks"),
        (lambda: shard(np.ones(10), MESH.layout("tp")), ValueError, "4 does not divide 10"),
        (lambda: shard(np.ones((4, 4)), MESH.layout("tp")), ValueError, "one entry per dimension"),
        (lambda: shard([1, 2], MESH.layout("dp", sizes={0: (1, 2)})), ValueError, "add up to 3"),
        (lambda: shard([[1, 2], [3]], MESH.layout("dp", None)), ValueError, r"ragged.*\[1\] has"),
        (lambda: shard([1, 2], ("dp",)), TypeError, "must be a Layout"),
    ],
)
def test_bad_input_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make()
