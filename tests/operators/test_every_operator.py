"""What holds for every operator. Defining `sample` enrols one."""

import dataclasses
import random

import numpy as np
import pytest

import simparallel as sp
from simparallel.planner import Settings, strategy
from simparallel.testing import cases
from tests.operators.samples import Unsharded, every_operator, sample


@every_operator
def test_the_gradient_is_the_derivative(name):
    rng, step = np.random.default_rng(0), 1e-6
    for seed in range(6):
        op, arrays = sample(name, seed)
        unsharded = Unsharded(op, arrays)
        for index, (x, gradient) in enumerate(zip(arrays, unsharded.gradients())):
            assert gradient.shape == x.shape
            if x.dtype.kind != "f" or index in op.conventional:
                continue
            direction = rng.normal(size=x.shape)
            up, down = (
                unsharded.loss(
                    [*arrays[:index], np.asarray(x + h * direction), *arrays[index + 1 :]]
                )
                for h in (step, -step)
            )
            terms = gradient * direction
            allowed = 1e-6 * np.abs(terms).sum() + 1e-13 / step * max(1, abs(up))
            assert abs((up - down) / (2 * step) - terms.sum()) <= allowed, (op, index, seed)


def checks(name, seed, dtype, count, **options):
    """Check up to `count` legal strategies of one sample."""
    op, arrays = sample(name, seed)
    unsharded = Unsharded(op, arrays)
    arrays = [x.astype(dtype) if x.dtype.kind == "f" else x for x in arrays]
    node = next((node for node in unsharded.forward if node.op is op), None)
    choices = [None]
    if node and not op.follows:
        choices = strategy.legal(node, Settings(**options), options["devices"])
    attributes = {field.name: getattr(op, field.name) for field in dataclasses.fields(op)}
    primitive = cases.primitive(name, **attributes)

    def net(*inputs):
        found = primitive(*inputs)
        outputs = found if isinstance(found, tuple) else (found,)
        return [
            x if i in unsharded.weights else sp.ops.StopGradient()(x) for i, x in enumerate(outputs)
        ]

    reports = []
    for chosen in random.Random(seed).sample(choices, min(count, len(choices))):
        primitive.shard(chosen)
        try:
            reports.append(
                sp.check(
                    net,
                    *arrays,
                    precision="native",
                    randomize=False,
                    **options,
                    input_grads=any(g.any() for g in unsharded.gradients()),
                )
            )
        except sp.Inconclusive:  # then the unsharded result must really be all zero
            assert not any(x.any() for x in unsharded.outputs())
    return reports


@every_operator
@pytest.mark.parametrize(
    ("dtype", "options"),
    [(np.float64, {"devices": 6, "rules": "any"}), (np.float32, {"devices": 2})],
    ids=["uneven-float64", "mindspore-float32"],
)
def test_legal_strategies_match_the_reference(name, dtype, options):
    reports = [report for seed in range(6) for report in checks(name, seed, dtype, 2, **options)]
    # On finite inputs these give only zeros; test_special_values.py has their other cases.
    assert bool(reports) != (name in ("IsInf", "IsNan", "ZerosLike"))
    assert all(reports)
