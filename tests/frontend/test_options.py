"""A misspelt or misplaced option is refused by name, and a real one is accepted."""

import numpy as np
import pytest

import simparallel as sp
from simparallel import Tensor, context, nn, ops


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: context.set_context(save_graph=True), "Did you mean 'save_graphs'"),
        (lambda: context.set_context(device_target="gpu"), "device_target"),
        (lambda: context.set_context(ascend_config={"precison_mode": 1}), "'precision_mode'"),
        (lambda: context.set_context(jit_config={"jit_level": "O9"}), "jit_level"),
        (lambda: context.get_context("devise_id"), "devise_id"),
        (lambda: context.set_auto_parallel_context(comm_fusion={"alreduce": {}}), "alreduce"),
        (lambda: nn.ReLU().add_flags(fp61=True), "fp61"),
        (lambda: nn.ReLU().add_flags_recursive(traning=True), "traning"),
        (lambda: nn.Cell(flags={"fp23": True}), "fp23"),
        (lambda: nn.ReLU().recompute(mp_com_recompute=False), "mp_com_recompute"),
        (lambda: ops.Gather().add_prim_attr("primitive_target", "cpu"), "primitive_target"),
        (lambda: nn.Cell(6), "Cell got 6"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()


def test_the_options_of_both_versions_are_recorded(monkeypatch):
    monkeypatch.setattr(context, "_general", {})
    context.set_context(enable_sparse=True, jit_config={"jit_level": "O1"})
    assert context.get_context("jit_config") == {"jit_level": "O1"}
    assert nn.ReLU().add_flags(defer_inline=True).get_flags() == {"defer_inline": True}


def test_a_flag_sets_the_attribute_of_its_name():
    class Switch(nn.Cell):
        doubles = False

        def construct(self, x):
            return x * 2 if self.doubles else x

    net = nn.SequentialCell(Switch(), nn.ReLU()).add_flags_recursive(doubles=True)
    assert float(net(Tensor(1.0))) == 2


def test_a_check_does_not_pass_over_the_stages():
    net, x = nn.SequentialCell(nn.Dense(4, 4), nn.Dense(4, 4)), np.ones((4, 4), np.float32)
    net[0].pipeline_stage, net[1].pipeline_stage = 0, 1
    with pytest.raises(ValueError, match="Pass pipeline_stages=2"):
        sp.check(net, x, devices=2)
    assert sp.check(net, x, devices=2, pipeline_stages=1)


@pytest.mark.parametrize(
    "layer", [nn.Dense(1, 1), nn.Flatten(), lambda x: nn.SoftmaxCrossEntropyWithLogits(True)(x, x)]
)
def test_too_few_dimensions_are_named(layer):
    with pytest.raises(ValueError, match=r"0-d|shape \(\)"):
        layer(Tensor(1.0))


def test_a_learning_rate_that_no_group_uses_cannot_be_set():
    optimizer = nn.SGD([{"params": nn.Dense(2, 2).trainable_params(), "lr": 0.1}])
    with pytest.raises(sp.Unsupported, match="learning_rate_group_0"):
        optimizer.learning_rate = 0.0
