"""Cells, containers and Python's control flow."""

import numpy as np
import pytest

import simparallel as sp
from simparallel import Parameter, Tensor, context, nn, ops

X = np.random.default_rng(0).standard_normal((8, 8))


def names(cell):
    return [parameter.name for parameter in cell.get_parameters()]


def dense():
    return nn.Dense(8, 8, has_bias=False)


class Scale(nn.Cell):
    def __init__(self, value=2.0):
        super().__init__()
        self.w = Parameter(np.array([value]))

    def construct(self, x):
        return x * self.w


def test_a_cell_list_renames_its_parameters_as_it_is_edited():
    holder = nn.Cell()
    holder.blocks = blocks = nn.CellList([dense(), dense()])
    first, second = blocks
    blocks.insert(1, dense())
    assert second.weight.name == "blocks.2.weight"
    del blocks[0]
    blocks[0] = first
    blocks += [dense()]
    assert list(blocks)[:2] == [first, second]
    assert names(holder) == ["blocks.0.weight", "blocks.1.weight", "blocks.2.weight"]
    with pytest.raises(TypeError, match="holds Cells, not int"):
        blocks.append(3)


def test_a_slice_of_a_sequence_runs_those_cells_and_keeps_their_names():
    net = nn.SequentialCell({"a": Scale(2.0), "b": Scale(3.0), "c": Scale(5.0)})
    assert net[1:](Tensor(np.ones(1))).asnumpy() == [15]
    assert names(net) == ["a.w", "b.w", "c.w"]
    assert net.b is net[1]


def test_parameters_in_a_plain_list_are_found_and_named():
    holder = nn.Cell()
    holder.inner = nn.Cell()
    holder.inner.gains = [Parameter(np.ones(2)), Parameter(np.ones(2))]
    holder.update_parameters_name()
    assert names(holder) == ["inner.gains.0", "inner.gains.1"]


def test_assigning_a_tensor_to_a_parameters_attribute_writes_to_it():
    class Doubling(Scale):
        def construct(self, x):
            self.w = self.w * 2
            return x * self.w

    net = Doubling()
    held = net.w
    assert net(Tensor(np.ones(1))).asnumpy() == [4]
    assert net.w is held and held.asnumpy() == [4]
    net.w = Tensor(np.array([7.0]))
    assert net.w is held and held.asnumpy() == [7]


def test_loops_and_branches_on_tensors_follow_the_data():
    def halve(x):
        while (x * x).sum() > 1:
            x = x * 0.5
        return x if x.sum() > 0 else -x

    simulation = sp.Simulation(halve, X, devices=4)
    for x in (X, -X, 100 * X):
        np.testing.assert_allclose(simulation.step(x).output.full(), halve(x), rtol=1e-14)


def test_a_cell_with_bprop_runs_but_is_never_differentiated_by_another_rule():
    class Custom(Scale):
        def bprop(self, x, out, dout):
            return (dout,)

    assert Custom()(Tensor(np.ones(1))).asnumpy() == [2]
    with pytest.raises(sp.Unsupported, match="has parameters, so its bprop"):
        sp.plan(Custom(), X)


def test_sharding_a_cell_lays_out_its_inputs_and_outputs():
    net = Scale().shard(((1, 4),), ((2, 2),))
    run = sp.simulate(net, X, devices=4, rules="any")
    assert list(run.plan.strategies.values()) == [((1, 4),), ((4, 1), (1,)), ((2, 2),)]
    np.testing.assert_array_equal(run.output.shard(1), 2 * X[:4, 4:])
    with pytest.raises(ValueError, match="in_strategy has 2 entries for 1 tensors"):
        sp.plan(Scale().shard((None, None)), X)


def test_set_data_parallel_overrules_the_search_but_not_a_given_strategy():
    with pytest.raises(ValueError, match="auto_parallel"):
        dense().set_data_parallel()
    context.set_auto_parallel_context(parallel_mode="auto_parallel", device_num=8)
    net = nn.SequentialCell(nn.Dense(2048, 2048, has_bias=False), nn.ReLU())
    net[1].relu.shard(((1, 8),))
    x, batch = Tensor(shape=(8, 2048)), ((8, 1), (1, 1))
    assert sp.plan(net, x, mode="auto_parallel").strategies["0.matmul"] != batch
    found = sp.plan(net.set_data_parallel(), x, mode="auto_parallel").strategies
    assert found == {"0.matmul": batch, "1.relu": ((1, 8),)}


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        (((2, 1), (4, 1)), ([2, 4], [0, -1], [4, 8])),
        (((2, 2), (2, 2)), ([2, 2, 2], [0, 1], [8, 4])),
        (((1, 1), (2, 1)), ([2, 4], [1, -1], [8, 8])),
        (((8, 1), (1, 1)), ([8], [-1, -1], [16, 8])),
    ],
)
def test_parameter_layout_dict_numbers_the_axes_from_the_right(strategy, expected):
    context.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=8)
    net = nn.Dense(8, 16, has_bias=False).set_auto_parallel()
    net.matmul.shard(strategy)
    assert net.parameter_layout_dict == {}
    net.compile(Tensor(shape=(32, 8)))
    assert net.parameter_layout_dict == {
        "x": ([8], [0, -1], [4, 8], 0, True, ""),
        "weight": (*expected, 0, True, ""),
    }


@pytest.mark.parametrize(
    ("options", "shape"),
    [({}, (32, 8)), ({"full_batch": True}, (8, 8)), ({"dataset_strategy": ((1, 2),)}, (8, 16))],
)
def test_a_called_cell_takes_one_ranks_share_of_the_dataset(options, shape):
    context.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=4, **options)
    output = Scale().set_auto_parallel()(Tensor(X)).asnumpy()
    np.testing.assert_array_equal(output, 2 * np.tile(X, (shape[0] // 8, shape[1] // 8)))


def test_a_parameter_that_is_only_reshaped_is_split_on_its_first_dimension():
    def net(rows):
        weight = Parameter(np.ones((rows, 64 // rows)), "w")
        return lambda x: ops.Mul().shard(((1, 4), (1, 4)))(x, weight.reshape(8, 8))

    assert sp.simulate(net(16), X, devices=4).grads["w"].layout.splits == (4, 1)
    with pytest.raises(sp.StrategyError) as refusal:
        sp.plan(net(2), X, devices=4)
    assert (refusal.value.operator, refusal.value.rule) == ("Reshape", "reshape-parameter")
    assert sp.check(net(2), X, devices=4, rules="any").worst_error < 1e-12


def test_an_initializer_may_fill_an_array_as_mindspores_do():
    class Ramp(sp.initializers.Initializer):
        def _initialize(self, arr):
            arr[:] = np.arange(arr.size)

    assert sp.initializer(Ramp(), (3,)).asnumpy().tolist() == [0, 1, 2]
    array = np.zeros(3)
    sp.initializers.Constant(4)(array)
    assert array.tolist() == [4, 4, 4]


def test_tensors_in_a_tuple_are_not_taken_for_the_whole_batch():
    class Total(nn.Cell):
        def construct(self, x):
            return (x[0] if isinstance(x, tuple) else x).sum()

    context.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=2)
    net = Total().set_auto_parallel()
    assert float(net(Tensor(X))) == pytest.approx(2 * X.sum())
    with pytest.raises(sp.Unsupported, match="Input 0 is a tuple of tensors"):
        net((Tensor(X),))
    context.set_auto_parallel_context(full_batch=True)
    assert float(net((Tensor(X),))) == pytest.approx(X.sum())


def test_assigning_to_a_containers_name_replaces_the_cell_that_runs():
    net = nn.SequentialCell({"a": Scale(2.0), "b": Scale(3.0)}).append(Scale(5.0))
    net.a = Scale(7.0)
    setattr(net, "2", Scale(11.0))
    np.testing.assert_allclose(net(Tensor(X)).asnumpy(), X * 7 * 3 * 11)
    assert net.cells() == list(net)


def test_a_position_that_equals_a_name_hides_no_parameter():
    net = nn.SequentialCell({"1": dense(), "2": dense()}).append(dense())
    assert names(net) == ["1.weight", "2.weight", "2_.weight"]


def test_a_container_keeps_its_stage_in_a_slice_and_warns_of_one_without_effect():
    first, last = dense(), nn.SequentialCell(dense(), nn.ReLU())
    first.pipeline_stage, last.pipeline_stage = 0, 1
    options = {"devices": 2, "pipeline_stages": 2, "rules": "any"}
    run = sp.simulate(lambda x: last[:1](first(x)), X.astype("f4"), **options)
    assert run.grads["0.weight"].layout.ranks == range(1, 2)
    listed = nn.CellList([dense()])
    with pytest.warns(UserWarning, match="pipeline_stage has no effect"):
        listed.pipeline_stage = 1
    with pytest.warns(UserWarning, match="shard has no effect"):
        listed.shard(((2, 1),))


def test_state_in_a_plain_attribute_is_refused():
    class Counting(nn.Cell):
        def __init__(self):
            super().__init__()
            self.count = Tensor(0.0)

        def construct(self, x):
            self.count = self.count + 1
            return x * self.count

    with pytest.raises(sp.Unsupported, match=r"Counting.count .* Make it a Parameter"):
        sp.simulate(Counting(), X, devices=1, steps=2)


def test_an_error_outside_a_cell_names_the_users_line():
    with pytest.raises(TypeError, match=r"Neg at test_cell.py:\d+"):
        _ = -Tensor([True])
