"""Torch code inside `sp.spmd` works, or is refused at once."""

import numpy as np
import pytest
import torch

import simparallel as sp

MESH = sp.Mesh(dp=2)


def test_a_ranks_gradient_mode_is_its_own():
    def function(comm):
        torch.set_grad_enabled(comm.rank == 1)
        comm.all_reduce(np.ones(1))
        return torch.is_grad_enabled()

    assert sp.spmd(function, MESH) == [False, True]
    sp.spmd(lambda comm: torch.set_grad_enabled(False) and None, MESH)
    assert torch.is_grad_enabled()


def in_backward(comm):
    x = torch.ones(1, requires_grad=True)
    x.register_hook(lambda grad: comm.barrier())
    x.sum().backward()


def under_autocast(comm):
    with torch.autocast("cpu"):
        comm.barrier()


@pytest.mark.parametrize("function", [in_backward, under_autocast])
def test_a_collective_under_shared_state_is_refused(function):
    with pytest.raises(sp.Unsupported, match=r"simparallel\.torch\.run"):
        sp.spmd(function, MESH)
    assert not torch.is_autocast_enabled("cpu")
