"""A case as JAX source. What the devices run is what the script shows."""

from __future__ import annotations

from simparallel.dtypes import limits
from simparallel.frameworks import values
from simparallel.frameworks.case import Case, Placing
from simparallel.frameworks.framework import squeezed
from simparallel.host.types import Array
from simparallel.judging.expectation import coarsest


def function(case: Case) -> str:
    """Defines `f(put, *operands)`, which lists the results. `put(x, *spec)` lays an array out."""
    head, body = _function(case)
    return "\n".join([*_imports(case), *head, *body])


def script(case: Case) -> str:
    head, body = _function(case)
    names, mesh = ", ".join(case.operands), case.mesh
    devices = f'np.reshape(jax.devices("cpu"), {tuple(mesh.shape.values())})'
    sharding, right = "jax.NamedSharding(mesh, jax.P(*spec))", "np.array(unsharded)[own.index]"
    return squeezed(
        *_imports(case),
        [
            f'jax.config.update("jax_num_cpu_devices", {mesh.size})',
            'jax.config.update("jax_enable_x64", True)',
            f"mesh = jax.sharding.Mesh({devices}, {tuple(mesh.shape)})",
            f"put = lambda x, *spec: lax.with_sharding_constraint(x, {sharding})",
        ],
        *head,
        *body,
        [
            *[f"{name} = {_literal(x.array)}" for name, x in case.operands.items()],
            "run = jax.jit(f, static_argnums=0)",
        ],
        f"for sharded, unsharded in zip(run(put, {names}), run(lambda x, *_: x, {names})):",
        "    for own in sharded.addressable_shards:",
        f"        np.testing.assert_allclose(own.data, {right}, {_tolerances(case)})",
    )


def _tolerances(case: Case) -> str:
    """Wide enough for rounding, so that the script passes once the fault is mended."""
    dtype = coarsest([x.array.dtype for x in case.operands.values()])
    if dtype is None or dtype.itemsize == 8:
        return "1e-6, 1e-9"
    return ", ".join([f"{limits(dtype)[0] ** (2 / 3):.0e}"] * 2)


def _imports(case: Case) -> list[str]:
    lines = ["import jax, jax.numpy as jnp, numpy as np; from jax import lax"]
    if case.origin:
        lines.append(f"from {case.origin.module} import {case.origin.name}")
    return lines


def _function(case: Case) -> tuple[list[str], list[str]]:
    names = ", ".join(case.operands)
    placed = ", ".join(_put(name, x.placing) for name, x in case.operands.items())
    head = [f"def f(put, {names}):", f"    {names} = {placed}"]
    steps = [
        f"{statement}; y = {_put('y', step.then)}" if step.then else statement
        for statement, step in case.statements()
    ]
    if not case.upstream:
        return head, [*[f"    {line}" for line in steps], "    return [y]"]
    wanted = ", ".join(case.differentiated)
    return head, [
        f"    def forward({wanted}):",
        *[f"        {line}" for line in steps],
        "        return y",
        f"    y, vjp = jax.vjp(forward, {wanted})",
        "    return [y, *vjp(g)]",
    ]


def _spec(placing: Placing) -> list[tuple[str, ...] | str | None]:
    entries = [tuple(cut.axis for cut in cuts) for cuts in placing.dims]
    return [axes[0] if len(axes) == 1 else axes or None for axes in entries]


def _put(name: str, placing: Placing) -> str:
    return f"put({', '.join([name, *map(repr, _spec(placing))])})"


def _literal(array: Array) -> str:
    if not array.size:
        return f"np.empty({array.shape}, jnp.{array.dtype.name})"
    listed = values.listed(array)
    if array.dtype.name in ("float64", "int64", "bool"):
        return f"np.array({listed})"
    return f"np.array({listed}, jnp.{array.dtype.name})"
