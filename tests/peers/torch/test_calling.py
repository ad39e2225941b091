"""`run`, `check` and the marker, as a test uses them."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed import init_process_group
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import simparallel as sp
from simparallel.testing import strategies
from simparallel.torch import check, run

quick = settings(max_examples=4, derandomize=True)


def test_each_rank_returns_its_result_from_a_closure():
    offset = torch.tensor([10.0])

    def function():
        dist.all_reduce(x := offset + dist.get_rank())
        return x

    assert [x.item() for x in run(function, ranks=3)] == [33, 33, 33]
    assert not dist.is_initialized() and not torch.cuda.is_available()


def test_a_ranks_own_error_is_raised_with_its_traceback():
    class LocalError(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} {second}")

    def function(rank):
        if rank:
            raise LocalError("went", "wrong")
        dist.barrier()

    with pytest.raises(LocalError, match="went wrong") as caught:
        run(function, ranks=3)
    assert "Ranks 1-2 raised" in caught.value.__notes__[0]
    assert "rank 0: waiting in barrier" in caught.value.__notes__[0]


def test_a_function_may_start_its_own_group():
    def function(rank, ranks):
        init_process_group("nccl", "tcp://localhost:1", rank=rank, world_size=ranks, device_id=rank)
        return dist.get_backend()

    assert run(function, ranks=2) == ["nccl", "nccl"]


def test_unseeded_ranks_differ_and_a_run_repeats():
    def function():
        return torch.rand(1).item(), np.random.rand(), random.random()

    first = run(function, ranks=2)
    assert first == run(function, ranks=2)
    assert all(a != b for a, b in zip(*first))


def test_a_rank_inherits_no_state_of_the_callers_thread():
    from scipy.optimize import linprog

    def solve():
        product = torch.ones(300, 300) @ torch.ones(300, 300)
        found = linprog([-1, -2], [[2, 3]], [7.5], integrality=1, options={"threads": 2})
        return found.fun, product[0, 0].item(), torch.is_grad_enabled()

    with pytest.warns(match="threads"), torch.no_grad():
        solve()
        assert run(solve, ranks=2, timeout=20) == [(-4, 300, True)] * 2


def test_functional_collectives_work_under_the_compiler():
    @torch.compile(fullgraph=True)
    def gathered(x):
        total = functional.all_reduce(x + torch.ones(1, device="cuda"), "sum", dist.group.WORLD)
        return functional.all_gather_single(total * x, 0, dist.group.WORLD)

    found = run(lambda rank: gathered(torch.tensor([rank + 1.0]).cuda()).tolist(), ranks=2)
    assert found == [[5, 10]] * 2


@pytest.mark.ranks(3)
@pytest.mark.parametrize("value", [2])
def test_the_marker_runs_a_test_on_every_rank(value):
    dist.all_reduce(x := torch.tensor(value))
    assert x == 6


@pytest.mark.ranks(2, backend="nccl")
@quick
@given(st.integers(-9, 9))
def test_every_rank_gets_the_same_example(value):
    dist.all_reduce(x := torch.tensor(value))
    assert x == 2 * value


def test_the_marker_fails_and_skips_with_a_rank(pytester):
    pytester.makepyfile("""
        import pytest, torch.distributed as dist
        pytestmark = pytest.mark.ranks(2)
        def test_fails(): assert dist.get_rank() == 0
        def test_skips(): pytest.skip("not today")
    """)
    result = pytester.runpytest_inprocess("-p", "no:cacheprovider")
    result.assert_outcomes(failed=1, skipped=1)
    result.stdout.fnmatch_lines(["*Rank 1 raised*"])


def mlp(width=8):
    return nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Dropout(), nn.Linear(width, 4))


def test_check_passes_tensor_parallelism_with_input_gradients():
    def sharded():
        plan = {"0": ColwiseParallel(), "3": RowwiseParallel()}
        return parallelize_module(mlp(), init_device_mesh("cuda", (2,)), plan)

    verdict = check(mlp, sharded, torch.randn(3, 4, requires_grad=True), ranks=2, steps=2)
    assert (verdict.verdict, verdict.steps, verdict.parameters) == ("checked", 2, 4)


def test_check_passes_data_parallelism_with_a_mean():
    rows = sp.Mesh(dp=2).layout("dp", None)
    verdict = check(
        mlp,
        lambda: nn.parallel.DistributedDataParallel(mlp()),
        torch.randn(6, 4),
        ranks=2,
        layouts=[rows],
        output=rows,
        loss=lambda y: y.square().mean(),
    )
    assert verdict.parameters == 4


def columns(rank, ranks):
    whole, part = nn.Linear(4, 6), nn.Linear(4, 6 // ranks)
    part.load_state_dict({k: v.chunk(ranks)[rank] for k, v in whole.state_dict().items()})
    return part


def test_check_finds_an_input_gradient_that_is_not_summed():
    arguments = {"ranks": 2, "output": sp.Mesh(tp=2).layout(None, "tp")}
    check(lambda: nn.Linear(4, 6), columns, torch.randn(3, 4), **arguments)
    with pytest.raises(sp.Mismatch, match=r"the gradient of input 0 differs.*partial sum"):
        check(lambda: nn.Linear(4, 6), columns, torch.randn(3, 4, requires_grad=True), **arguments)


@quick
@given(strategies.meshes(st.integers(2, 4)), st.data())
def test_check_takes_drawn_layouts(mesh, data):
    layout = data.draw(strategies.layouts((12, 12), mesh))
    x = torch.linspace(-2, 2, 144).reshape(12, 12).requires_grad_()
    arguments = {"ranks": len(mesh.ranks), "layouts": [layout], "output": layout}
    assert check(nn.Tanh, nn.Tanh, x, **arguments).verdict == "checked"
    with pytest.raises(sp.Mismatch, match="the output differs"):
        check(nn.Tanh, nn.Softsign, x, **arguments)
