"""Checks a Cell that calls MindSpore's collectives against an unsharded one."""

import numpy as np
from simparallel.communication import get_group_size

import simparallel as sp
from simparallel import Parameter, Tensor, nn, ops

rng = np.random.default_rng(0)


class Whole(nn.Cell):
    def __init__(self, rows: int = 6) -> None:
        super().__init__()
        self.w = Parameter(rng.standard_normal((rows, 2)))

    def construct(self, x: Tensor) -> Tensor:
        return x @ self.w


class RowParallel(Whole):
    def __init__(self) -> None:
        super().__init__(6 // get_group_size())
        self.reduce_scatter = ops.ReduceScatter()

    def construct(self, x: Tensor) -> Tensor:
        return self.reduce_scatter(x @ self.w)


line = sp.Mesh(tp=2)
report = sp.check_spmd(
    Whole(),
    RowParallel,
    Tensor(rng.standard_normal((4, 6))),
    in_layouts=[line.layout(None, "tp")],
    out_layouts=[line.layout("tp", None)],
    param_layouts={"w": line.layout("tp", None)},
    optimizer=nn.Adam,
    steps=2,
)
print(report)
