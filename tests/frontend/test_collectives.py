import numpy as np
import pytest
from simparallel.communication import create_group, get_group_size, get_rank, init

import simparallel as sp
from simparallel import Parameter, Tensor, nn, ops

TWO = sp.Mesh(x=2)


class Apply(nn.Cell):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def construct(self, x):
        return self.function(x)


def ring(x):
    other = [1 - get_rank()]
    return ops.NeighborExchange(other, other, ([2, 1],), ([2, 1],), sp.float32)((x,))[0]


# Rank 0 holds [1, 2] and rank 1 [30, 0]; their upstream gradients are all 1 and all 10.
CASES = {
    "AllReduce": (lambda x: ops.AllReduce()(x), [[31, 2], [31, 2]], [[11, 11], [11, 11]]),
    "max": (lambda x: ops.AllReduce(ops.ReduceOp.MAX)(x), [[30, 2]] * 2, [[0, 11], [11, 0]]),
    "AllGather": (lambda x: ops.AllGather()(x), [[1, 2, 30, 0]] * 2, [[11, 11], [11, 11]]),
    "ReduceScatter": (lambda x: ops.ReduceScatter()(x), [[31], [2]], [[1, 10], [1, 10]]),
    "AlltoAll": (lambda x: ops.AlltoAll(2, 0, 1)(x), [[1, 30], [2, 0]], [[1, 10], [1, 10]]),
    "Broadcast": (lambda x: ops.Broadcast(1)((x,))[0], [[30, 0], [30, 0]], [[1, 1], [10, 10]]),
    "NeighborExchange": (ring, [[30, 0], [1, 2]], [[10, 10], [1, 1]]),
}


@pytest.mark.parametrize(("function", "outputs", "gradients"), CASES.values(), ids=CASES)
def test_each_collective_has_mindspores_values_and_gradient(function, outputs, gradients):
    def rank(comm):
        init()
        net, x = Apply(function), Tensor([[[1], [2]], [[30], [0]]][get_rank()], sp.float32)
        gradient = ops.GradOperation(sens_param=True)(net)(x, 10.0**comm.rank)
        return net(x).asnumpy().ravel().tolist(), gradient.asnumpy().ravel().tolist()

    assert sp.spmd(rank, TWO) == list(zip(outputs, gradients))


def test_a_group_is_created_or_is_an_axis():
    def rank(comm):
        create_group("pair", [comm.rank % 2, comm.rank % 2 + 2])
        total = ops.AllReduce(group="pair")(Tensor([comm.rank]))
        return get_rank("pair"), get_rank("b"), get_group_size(), int(total)

    expected = [(0, 0, 4, 2), (0, 1, 4, 4), (1, 0, 4, 2), (1, 1, 4, 4)]
    assert sp.spmd(rank, sp.Mesh(a=2, b=2)) == expected


class Layer(nn.Cell):
    def __init__(self, rows=4):
        super().__init__()
        self.w, self.b = Parameter(np.ones((rows, 3), "f4")), Parameter(np.zeros(3, "f4"))

    def construct(self, x):
        return x @ self.w + self.b


class RowParallel(Layer):
    def __init__(self):
        super().__init__(4 // get_group_size())
        self.reduce = ops.ReduceScatter()

    def construct(self, x):
        return self.reduce(x @ self.w) + self.b


def check(cell, **options):
    options.setdefault("param_layouts", {"w": TWO.layout("x", None)})
    x, layouts = np.ones((2, 4), "f4"), [TWO.layout(None, "x")]
    return sp.check_spmd(
        Layer(), cell, x, in_layouts=layouts, out_layouts=TWO.layout("x", None), **options
    )


def test_a_cell_is_built_on_each_rank_and_gets_its_shards_of_the_parameters():
    def sync(comm, gradients):
        return gradients | {"b": ops.AllReduce()(gradients["b"])}

    report = check(RowParallel, optimizer=lambda p: nn.Momentum(p, 0.1, 0.9), sync=sync, steps=2)
    assert (report.verdict, report.randomized) == ("checked", ("input 0", "w", "b"))
    with pytest.raises(sp.Mismatch, match=r"gradient of b .*still pending"):
        check(RowParallel)
    with pytest.raises(ValueError, match=r"'w' has shape \(2, 3\).*param_layouts"):
        check(RowParallel, param_layouts={})


class Batches(list):
    def get_dataset_size(self):
        return len(self)

    def create_tuple_iterator(self, **_):
        return self


def test_every_step_of_a_model_or_a_simulation_communicates_anew():
    class Scale(nn.Cell):
        def __init__(self):
            super().__init__()
            self.w = Parameter(np.ones(1, "f4"), "w")

        def construct(self, x):
            return ops.square(ops.AllReduce()(x * self.w)) / 4

    def rank(comm):
        net, batches = Scale(), [np.float32([k * (comm.rank + 1)]) for k in (1, 2)]
        optimizer = nn.Momentum(net.trainable_params(), 0.125, 0.0)
        simulation = sp.Simulation(net, 100 * batches[0], optimizer=optimizer)
        simulated = [simulation.step(x) for x in batches][-1].params["w"].full()
        sp.Model(net, optimizer=optimizer).train(1, Batches([(Tensor(x),) for x in batches]))
        return simulated.item(), net.w.asnumpy().item()

    w = np.ones(2)
    for x in np.array([[1, 2], [2, 4]]):
        w -= 0.125 * (x @ w) * x
    assert sp.spmd(rank, TWO) == list(zip(w, w))


def test_a_training_cell_steps_in_a_loop():
    def trainer():
        net = RowParallel()
        return net, nn.TrainOneStepCell(net, nn.Momentum(net.trainable_params(), 1.0, 0.0))

    def loop(comm):
        net, step = trainer()
        for _ in range(2):
            step(Tensor(np.full((2, 2), comm.rank + 1), sp.float32))
        return net.w.asnumpy()[0, 0]

    assert sp.spmd(loop, TWO) == [1 - 2 * 2, 1 - 2 * 4]


def test_a_neighbour_that_sends_another_shape_is_named():
    def rank(comm):
        other = [1 - comm.rank]
        ops.NeighborExchange(other, other, ([3],), ([2],), sp.float32)((Tensor([1.0, 2.0]),))

    with pytest.raises(sp.CollectiveError, match=r"expects float32\[3\] from rank 1"):
        sp.spmd(rank, TWO)


def test_outside_spmd_a_collective_is_planned_but_never_run():
    sp.context.set_auto_parallel_context(device_num=4, global_rank=3)
    assert (get_rank(), get_group_size()) == (3, 4)
    shapes, x = [], Tensor(np.ones((2, 3)))
    net = Apply(lambda x: shapes.append((y := ops.AllGather()(x)).shape) or y)
    sp.plan(net, x, mode="stand_alone", input_grads=True)
    assert shapes == [(8, 3)]
    with pytest.raises(sp.Unsupported, match=r"only in sp\.spmd"):
        sp.simulate(net, x, mode="stand_alone")
