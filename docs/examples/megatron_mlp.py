"""A Megatron-style MLP, forward and backward. Run: pytest docs/examples/megatron_mlp.py"""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import simparallel as sp


@settings(deadline=None, derandomize=True)
@given(tp=st.integers(1, 8), sizes=st.tuples(*[st.integers(1, 6)] * 3), seed=st.integers(0, 999))
def test_mlp(tp: int, sizes: tuple[int, ...], seed: int) -> None:
    (b, d, h), rng, mesh = sizes, np.random.default_rng(seed), sp.Mesh(tp=tp)
    inputs = [sp.Tensor(rng.normal(size=shape)) for shape in [(b, d), (d, h * tp), (h * tp, d)]]
    sp.check_spmd(
        lambda x, up, down: sp.ops.tanh(x @ up) @ down,
        lambda comm, x, up, down: comm.all_reduce(sp.ops.tanh(comm.sum_gradient(x) @ up) @ down),
        *inputs, in_layouts=[None, mesh.layout(None, "tp"), mesh.layout("tp", None)],
        out_layouts=[None],
    )  # fmt: skip
