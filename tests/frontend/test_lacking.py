"""What MindSpore's classes have and ours lack is Unsupported, and no other error is."""

import copy
import pickle

import pytest

import simparallel as sp
from simparallel import Parameter, Tensor, nn
from simparallel.frontend import lacking


class Net(nn.Cell):
    pass


@pytest.mark.parametrize(
    ("item", "path"),
    [
        (Net(), "Cell.register_forward_hook"),
        (Net, "Cell.extend_repr"),
        (nn.SequentialCell(), "Cell.set_boost"),
        (nn.SequentialCell(), "SequentialCell.cell_list"),
        (nn.Conv2d(1, 1, 1), "Conv2d.kernel_size"),
        (nn.BatchNorm2d(1), "BatchNorm.num_features"),
        (nn.SGD([Parameter(1.0)]), "Optimizer.gradients_centralization"),
        (nn.LazyAdam([Parameter(1.0)]), "Adam.beta1_power"),
        (sp.Model(Net()), "Model.build"),
        (nn.Accuracy(), "Metric.set_indexes"),
        (sp.amp.DynamicLossScaleManager(), "LossScaleManager.update_loss_scale"),
        (Tensor(1.0), "Tensor.searchsorted"),
        (Parameter(1.0), "Parameter.set_param_ps"),
    ],
)
def test_a_missing_attribute_is_named(item, path):
    name = path.partition(".")[2]
    assert not hasattr(item, name)
    with pytest.raises(sp.Unsupported, match=f"^{path} is not supported"):
        getattr(item, name)


@pytest.mark.parametrize("item", [Net(), nn.SequentialCell(), sp.Model(Net())])
def test_a_typo_is_not_a_missing_feature(item):
    with pytest.raises(AttributeError, match="no attribute 'wieght'") as caught:
        _ = item.wieght
    assert not isinstance(caught.value, sp.Unsupported)


@pytest.mark.parametrize(
    ("base", "args"), [(nn.Cell, ()), (nn.SequentialCell, ()), (Parameter, (1.0,))]
)
def test_an_error_in_a_property_is_not_hidden(base, args):
    kind = type("Own", (base,), {"width": property(lambda _: None.inner)})
    with pytest.raises(AttributeError, match="inner"):
        _ = kind(*args).width


def test_users_may_define_the_names_themselves():
    class Mixin:
        def cast(self):
            return self

    class Dense(nn.Cell, Mixin):
        pass

    net = Dense()
    net.phase = "mine"
    assert net.cast() is net
    assert copy.deepcopy(net).phase == "mine"
    assert "activation_flag" not in dir(net)
    named = nn.SequentialCell({"cast": Net()})
    assert isinstance(pickle.loads(pickle.dumps(named)).cast, Net)


def test_every_class_in_the_table_is_marked():
    public = [getattr(nn, name) for name in nn.__all__]
    public += [sp.Model, sp.amp.DynamicLossScaleManager]
    classes = {base for kind in public if isinstance(kind, type) for base in kind.__mro__}
    by_name = {kind.__name__: kind for kind in classes}
    for name, listed in lacking._NAMES.items():
        assert all(isinstance(vars(by_name[name])[x], lacking.Lacking) for x in listed.split())


def test_training_can_be_assigned():
    dropout = nn.Dropout(0.5)
    dropout.training = True
    assert set(dropout(Tensor([1.0] * 64)).asnumpy()) == {0, 2}
