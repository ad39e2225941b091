"""The array form of an exchange has the pieces that its routes have."""

import itertools
import math

import numpy as np
import pytest

from simparallel.layout import Layout, extent, routes
from simparallel.layout.layout import Axis
from simparallel.layout.routes import flows

DIMS = [
    ((), ()),
    ((Axis(6, 1),), ()),
    ((Axis(2, 3),), (Axis(3, 1),)),
    ((Axis(2, 1),), (Axis(3, 2),)),
    ((), (Axis(3, 1), Axis(2, 3))),
    ((), (Axis(2, 1),)),
]


@pytest.mark.parametrize("shape", [(12, 6), (5, 7), (2, 1)])
@pytest.mark.parametrize("receivers", [range(6), range(3, 9), range(6, 12)])
def test_flows_add_up_to_the_routes(shape, receivers):
    for held, wanted in itertools.product(DIMS, DIMS):
        source = Layout(range(6), held, split="balanced")
        target = Layout(receivers, wanted, split="balanced")
        expected, found = np.zeros((2, 12, 12))
        for route in routes(shape, source, target):
            for piece in route.pieces:
                expected[piece.sender, route.receiver] += math.prod(extent(piece.source))
        for senders, takers, sizes in flows(shape, source, target):
            np.add.at(found, (senders, takers), sizes)
        np.testing.assert_array_equal(found, expected)
