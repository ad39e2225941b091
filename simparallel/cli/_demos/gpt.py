"""A small GPT that learns to continue a text, split in every way at once."""

from __future__ import annotations

import numpy as np

from simparallel.cli._training import Demo
from simparallel.frontend.initializer import set_seed
from simparallel.frontend.nn.adaptive import AdamWeightDecay
from simparallel.frontend.nn.optim_wrap import ClippedOptimizer
from simparallel.models.gpt import GPT

_TEXT = (
    b"Sixteen ranks share one model. Two of them split the batch, four split each weight, and two "
    b"split the layers. Whatever they compute together, one rank could compute alone."
)
_BATCH, _CONTEXT = 8, 16


def build() -> Demo:
    set_seed(0)
    text = np.frombuffer(_TEXT, np.uint8)[: _BATCH * _CONTEXT + 1].astype(np.int32)
    batch = text[:-1].reshape(_BATCH, _CONTEXT), text[1:].reshape(_BATCH, _CONTEXT)
    network = GPT(128, _CONTEXT, layers=4, width=64, dropout=0.1, data=2, tensor=4, pipeline=2)
    adam = AdamWeightDecay(network.trainable_params(), 1e-3, weight_decay=0.01)
    options = network.options | {
        "optimizer": ClippedOptimizer(adam, 1.0),
        "enable_parallel_optimizer": True,
        "parallel_optimizer_threshold": 1,
    }
    title = "A 4-layer GPT on 16 ranks: data 2 x tensor 4 x pipeline 2, with a sharded optimizer"
    return Demo(title, network, batch, 30, options)
