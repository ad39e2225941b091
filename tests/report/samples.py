"""Plans that the tests of every view share."""

import simparallel as sp
from simparallel import nn
from tests.networks import megatron, normal

MARKUP = "<img src=x onerror=alert(1)></template></script>&amp;[bold red]\"'{0}"
CONTROL = "\x1b[2J\n\u202e"


def megatron_plan(**options):
    return sp.plan(megatron(), normal(8, 16), devices=8, dataset_strategy="as_used", **options)


def marked_up_plan():
    """Markup in an operator's name, a parameter's, a hazard and an edge."""

    class Net(nn.Cell):
        def __init__(self):
            super().__init__()
            dense = nn.Dense(16, 8, has_bias=False)
            dense.matmul.shard(((2, 1), (4, 1)))
            setattr(self, MARKUP + CONTROL, dense)

        def construct(self, x):
            return getattr(self, MARKUP + CONTROL)(x)

    return sp.plan(Net(), normal(8, 16, dtype="float32"), devices=8)
