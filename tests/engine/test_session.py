"""Explicit graphs share variables by name, and a call that fails changes none."""

import pickle

import numpy as np
import pytest

import simparallel as sp
from simparallel import nn, ops
from simparallel.engine import Assign, Constant, Data, Graph, Session, Variable
from simparallel.kernels import rows

RNG = np.random.default_rng(0)
W, X = (RNG.normal(size=(8, 8)).astype(np.float32) for _ in range(2))


def product(strategy=((2, 1), (1, 2))):
    with Graph() as graph:
        graph.set_outputs(ops.MatMul().shard(strategy)(Data("x", (8, 8)), Variable("w", (8, 8))))
    return graph


@pytest.fixture
def session():
    session = Session(4)
    with Graph() as init:
        Assign(Variable("w", (8, 8)), Constant(W))
    session.add_graph("init", init)
    session.add_graph("product", product())
    return session


def test_inputs_go_by_name_or_by_position(session):
    assert session.run_graph("init").output == ()
    for inputs in ({"x": X}, [X], (sp.Tensor(X),)):
        run = session.run_graph("product", inputs)
        np.testing.assert_allclose(run.output.full(), X @ W, atol=1e-5)


def test_a_variable_changes_its_layout_through_the_bus_and_only_once(session):
    session.add_graph("other", product(((1, 4), (4, 1))))
    session.run_graph("init")
    session.run_graph("product", [X])
    first, second = (session.run_graph("other", [X]) for _ in range(2))
    assert [event.kind for event in first.trace if event.operator == "w"] == ["all_gather"]
    assert second.trace == second.plan.collectives
    np.testing.assert_array_equal(session.variables["w"].shard(3), W[6:])
    np.testing.assert_allclose(second.output.full(), X @ W, atol=1e-5)


def test_reads_and_writes_keep_their_order():
    count = Variable("count", (), np.int32)
    with Graph() as graph:
        Assign(count, 3)
        before = count * 1
        Assign(count, count + count)
        graph.set_outputs(before, count)
    session = Session()
    session.add_graph(0, graph)
    assert [x.full() for x in session.run_graph(0).output] == [3, 6]


def test_sessions_that_share_a_graph_do_not_share_variables(session):
    session.run_graph("init")
    other = Session(4)
    other.add_graph("product", product())
    with pytest.raises(ValueError, match="reads unassigned variables: 'w'"):
        other.run_graph("product", [X])
    assert other.variables == {}


def test_an_assignment_from_the_old_value_is_a_read(session):
    with Graph() as graph:
        w = Variable("w", (8, 8))
        Assign(w, w * 2)
    session.add_graph("double", graph)
    with pytest.raises(ValueError, match="'double' reads unassigned variables: 'w'"):
        session.run_graph("double")
    for name in ("init", "double", "double"):
        session.run_graph(name)
    np.testing.assert_array_equal(session.variables["w"].full(), 4 * W)


@pytest.mark.parametrize(
    ("graph", "inputs", "error", "message"),
    [
        ("nothing", [X], ValueError, "no graph 'nothing'. It has: 'init', 'product', 'step'"),
        ("step", [], ValueError, r"takes the inputs \['x', 'label'\], but was given 0"),
        ("step", {"x": X, "y": X}, ValueError, r"not \['x', 'y'\]"),
        ([X], [], TypeError, "id comes first, and is hashable.* This list is not"),
        ("step", [[[1.0], [1.0, 2.0]], X], ValueError, r"'x' as .* ragged list: item \[0\] has"),
        ("step", [[["a"]], X], TypeError, "'x' as .* holds floats, integers or booleans"),
        ("step", X, TypeError, "in a list or a dict"),
        ("step", [X[:4], X], ValueError, r"'x' as float32\[8, 8\], not float32\[4, 8\]"),
        ("step", [X.astype(float), X], ValueError, r"not float64\[8, 8\]"),
        ("step", [X, None], TypeError, "'label' as int32.*not as a NoneType"),
        ("step", [X, np.full(8, 9, np.int32)], ValueError, "label 9 is outside"),
    ],
)
def test_a_failed_run_leaves_the_variables_intact(session, graph, inputs, error, message):
    with Graph() as step:
        w = Variable("w", (8, 8))
        Assign(w, w + Data("x", (8, 8)))
        step.set_outputs(
            ops.SparseSoftmaxCrossEntropyWithLogits()(w * 1, Data("label", 8, sp.int32))
        )
    session.add_graph("step", step)
    session.run_graph("init")
    before = session.variables["w"].full()
    with pytest.raises(error, match=message):
        session.run_graph(graph, inputs)
    assert list(session.variables) == ["w"]
    np.testing.assert_array_equal(session.variables["w"].full(), before)
    run = session.run_graph("step", [X, np.zeros(8, np.int32)])
    np.testing.assert_array_equal(run.params["w"].full(), W + X)


def test_a_refused_graph_leaves_no_trace(session):
    with pytest.raises(ValueError, match="already has a graph 'init'"):
        session.add_graph("init", product())
    with pytest.raises(TypeError, match="id comes first, and is hashable"):
        session.add_graph(("next", []), product())
    with Graph() as clash:
        clash.set_outputs(Variable("w", (4, 4)))
    with pytest.raises(ValueError, match=r"'w' as float32\[4, 4\], but .* float32\[8, 8\]"):
        session.add_graph("next", clash)
    with pytest.raises(sp.StrategyError, match="3 does not divide 8"):
        session.add_graph("next", product(((3, 1), (1, 1))))
    assert session.add_graph("next", product()).strategies == {"MatMul": ((2, 1), (1, 2))}


def test_only_a_finished_graph_can_be_added():
    graph = Graph()
    with pytest.raises(ValueError, match="already has an input named 'x'"), graph:
        Data("x", (2,))
        with pytest.raises(ValueError, match="has not ended"):
            Session().add_graph(0, graph)
        Data("x", (2,))
    with pytest.raises(ValueError, match="raised an error"):
        Session().add_graph(0, graph)
    with pytest.raises(ValueError, match="one `with` block"), graph:
        pass


def test_building_blocks_say_where_they_belong():
    w = Variable("w", (2,))
    with pytest.raises(ValueError, match="Data must be used inside"):
        Data("x", (2,))
    with pytest.raises(ValueError, match="Assign must be used inside"):
        Assign(w, np.ones(2))
    with pytest.raises(ValueError, match="are in a Session"):
        w.asnumpy()
    with Graph():
        x = Data("x", (1,))
        with pytest.raises(TypeError, match="writes to a Variable"):
            Assign(x, x)
        with pytest.raises(sp.Unsupported, match="cannot branch"):
            bool(x)
    with Graph(), pytest.raises(ValueError, match="another trace"):
        ops.ReLU()(x)


def test_check_graph_replaces_constant_values_when_asked(session):
    session.run_graph("init")
    assert session.check_graph("product", [np.ones_like(X)], randomize=None).randomized == ("x",)


def test_a_cell_and_its_optimizer_start_from_their_own_values():
    dense = nn.Dense(8, 8, weight_init=sp.Tensor(W), has_bias=False)
    with Graph() as graph:
        step = nn.TrainOneStepCell(dense, nn.Momentum(dense.trainable_params(), 0.5, 0.0))
        graph.set_outputs(step(Data("x", (8, 8))))
    session = Session(4)
    session.add_graph(0, graph)
    for _ in range(2):
        session.run_graph(0, [X])
    np.testing.assert_allclose(session.variables["weight"].full(), W - X.sum(0), atol=1e-5)


def test_check_graph_finds_a_faulty_reduction(session, monkeypatch):
    session.add_graph("summed", product(((1, 4), (4, 1))))
    session.run_graph("init")
    assert session.check_graph("summed", [X])
    add = rows.add
    monkeypatch.setattr(rows, "add", lambda parts, *arrays: add(parts[1:], *arrays))
    with pytest.raises(sp.Mismatch, match="MatMul"):
        session.check_graph("summed", [X])


def test_check_graph_replaces_a_constant_variable_unless_told_not_to():
    variance = Variable("variance", (8, 8))
    with Graph() as init:
        Assign(variance, Constant(np.ones((8, 8), np.float32)))
    with Graph() as scale:
        scale.set_outputs(Data("x", (8, 8)) / ops.Sqrt()(variance))
    session = Session(4)
    session.add_graph("init", init)
    session.add_graph("scale", scale)
    session.run_graph("init")
    assert session.check_graph("scale", [X]).randomized == ("variance",)
    assert session.check_graph("scale", [X], randomize=False).randomized == ()


def test_two_cells_never_share_a_weight_by_accident():
    def applying(cell):
        with Graph() as graph:
            graph.set_outputs(cell(Data("x", (8, 8))))
        return graph

    session, first = Session(4), nn.Dense(8, 8)
    session.add_graph(0, applying(first))
    session.add_graph(1, applying(first))
    with pytest.raises(ValueError, match="different parameters named 'weight'"):
        session.add_graph(2, applying(nn.Dense(8, 8)))


def test_a_second_set_outputs_does_not_drop_the_first():
    with pytest.raises(ValueError, match="already has its outputs"), Graph() as graph:
        graph.set_outputs(Data("x", (8,)))
        graph.set_outputs(Data("y", (8,)))


def test_assign_does_not_truncate_floats():
    with pytest.raises(TypeError, match="truncate float32 values to fit 'count'"), Graph():
        Assign(Variable("count", (8, 8), np.int32), Constant(W))


@pytest.mark.parametrize("copy", [Constant, lambda p: Constant(p.asnumpy())])
@pytest.mark.parametrize("order", [["both"], ["copies", "writes"], ["writes", "copies"]])
def test_a_copy_of_a_parameter_cannot_go_stale(copy, order):
    p = sp.Parameter(W, "p")
    graphs = {name: Graph() for name in ("both", "copies", "writes")}
    for name, graph in graphs.items():
        with graph:
            if name != "copies":
                Assign(p, p + 1)
            if name != "writes":
                graph.set_outputs(copy(p) * 2)
    session, (*earlier, last) = Session(4), order
    for name in earlier:
        session.add_graph(name, graphs[name])
    with pytest.raises(sp.Unsupported, match="would write 'p', which was read as Python data"):
        session.add_graph(last, graphs[last])
    with Graph() as reads:
        reads.set_outputs(p * 2)
    session.add_graph(last, reads)
    np.testing.assert_array_equal(session.run_graph(last).output.full(), 2 * W)


def test_a_worker_process_can_return_a_run_and_a_report():
    with Graph() as graph:
        x = Data("x", (8, 8))
        graph.set_outputs((x @ x).sum(0).sum())
    session, ones = Session(devices=4), {"x": np.ones((8, 8), np.float32)}
    session.add_graph("sum", graph)
    assert pickle.loads(pickle.dumps(session.run_graph("sum", ones))).output.full() == 8**3
    report = session.check_graph("sum", ones)
    assert str(pickle.loads(pickle.dumps(report))) == str(report)
