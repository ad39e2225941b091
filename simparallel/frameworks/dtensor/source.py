"""A case as PyTorch source. What the ranks run is what the script shows."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import Partial, Replicate, Shard

from simparallel.adapters.dtensor import from_layout
from simparallel.frameworks import values
from simparallel.frameworks.case import Case, Placing
from simparallel.frameworks.framework import squeezed
from simparallel.host.types import Array
from simparallel.layout import ways

_PUBLIC = ("DTensor", "Partial", "Replicate", "Shard", "distribute_tensor", "init_device_mesh")


def function(case: Case) -> str:
    """Defines `f`, which lists the results for plain tensors and DTensors alike."""
    body = _function(case)
    return "\n".join([*_imports(case, body), *body])


def operands(case: Case) -> tuple[str, list[Array]]:
    """Defines `operands(rank, mesh, given)`, which lists the DTensors.

    `given(index)` must make a tensor of one of the listed arrays. The script has literals there,
    but writing and compiling those would be a tenth of a case's time.
    """
    arrays: list[Array] = []

    def refer(array: Array) -> str:
        arrays.append(array)
        return f"given({len(arrays) - 1})"

    body = [*_operands(case, refer), f"    return [{_sharded_names(case)}]"]
    return "\n".join([*_imports(case, body), "def operands(rank, mesh, given):", *body]), arrays


def script(case: Case) -> str:
    head, *steps = _function(case)
    ranks, tensors = case.mesh.size, _operands(case, _literal)
    group = f'"gloo", f"file://{{store}}", rank=rank, world_size={ranks}'
    mesh = f'    mesh = init_device_mesh("cpu", {tuple(case.mesh.shape.values())})'
    both = f"f({_sharded_names(case)}), f({', '.join(case.operands)})"
    whole = "        whole = sharded.full_tensor() if isinstance(sharded, DTensor) else sharded"
    start = f'main, [tempfile.mktemp()], {ranks}, start_method="fork"'
    return squeezed(
        "import os, tempfile, torch",
        *_imports(case, [*steps, mesh, *tensors, whole])[1:],
        head,
        steps,
        "def main(rank, store):",
        f"    torch.distributed.init_process_group({group})",
        mesh,
        tensors,
        f"    for sharded, unsharded in zip({both}):",
        whole,
        "        torch.testing.assert_close(whole, unsharded)",
        'os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")',
        f"torch.multiprocessing.start_processes({start})",
    )


def _imports(case: Case, body: list[str]) -> list[str]:
    words = set(re.findall(r"[A-Za-z_]\w+", "\n".join(body)))
    lines = ["import torch"]
    if used := [name for name in _PUBLIC if name in words]:
        lines.append(f"from torch.distributed.tensor import {', '.join(used)}")
    if "_StridedShard" in words:
        lines.append("from torch.distributed.tensor.placement_types import _StridedShard")
    if case.origin:
        lines.append(f"from {case.origin.module} import {case.origin.name}")
    return lines


def _function(case: Case) -> list[str]:
    lines = []
    for statement, step in case.statements():
        lines.append(statement)
        if step.then:
            moved = f"y.redistribute(placements={_placements(case, step.then)})"
            lines.append(f"y = {moved} if isinstance(y, DTensor) else y")
    if case.upstream:
        wanted = ", ".join(case.differentiated)
        lines.append(f"return [y, *torch.autograd.grad(y, [{wanted}], g, materialize_grads=True)]")
    else:
        lines.append("return [y]")
    return [f"def f({', '.join(case.operands)}):", *[f"    {line}" for line in lines]]


def _sharded_names(case: Case) -> str:
    return ", ".join(f"d{name}" for name in case.operands)


def _operands(case: Case, written: Callable[[Array], str]) -> list[str]:
    lines, differentiated = [], case.differentiated
    for name, operand in case.operands.items():
        array, placements = operand.array, _placements(case, operand.placing)
        tracked = ".requires_grad_()" if name in differentiated else ""
        lines.append(f"    {name} = {written(array)}{tracked}")
        if operand.placing.partial:
            terms = values.terms(array, operand.placing.on(case.mesh))
            given = f"[{', '.join(map(written, terms))}][rank], mesh, {placements}"
            if any(operand.placing.dims):
                given += f", shape={name}.shape, stride={name}.stride()"
            lines.append(f"    d{name} = DTensor.from_local({given}){tracked}")
        else:
            given = f"{name}.detach().clone(), mesh, {placements}, src_data_rank=None"
            lines.append(f"    d{name} = distribute_tensor({given}){tracked}")
    return lines


def _literal(array: Array) -> str:
    dtype = getattr(torch, array.dtype.name)
    if not array.size:
        return f"torch.empty({array.shape}, dtype={dtype})"
    listed = values.listed(array)
    if dtype in (torch.float32, torch.int64, torch.bool):
        return f"torch.tensor({listed})"
    return f"torch.tensor({listed}, dtype={dtype})"


def _placements(case: Case, placing: Placing) -> str:
    layout = placing.on(case.mesh)
    # Any shape that the cuts divide gives the same placements.
    shape = [
        ways(axes) * cuts[0].parts if cuts else 1 for axes, cuts in zip(layout.dims, placing.dims)
    ]
    return f"[{', '.join(map(_placement, from_layout(layout, shape)))}]"


def _placement(placement: Any) -> str:
    if type(placement) is Replicate:
        return "Replicate()"
    if type(placement) is Partial:
        return f'Partial("{placement.reduce_op}")'
    if type(placement) is Shard:
        return f"Shard({placement.dim})"
    return f"_StridedShard({placement.dim}, split_factor={placement.split_factor})"
