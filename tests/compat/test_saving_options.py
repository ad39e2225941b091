"""The arguments of MindSpore's saving and loading are heeded or refused."""

import numpy as np
import pytest

import simparallel as sp

W = np.float32([[1, 2], [3, 4]])


def holder(ms, **arrays):
    net = ms.nn.Cell()
    for name, array in arrays.items():
        setattr(net, name, ms.Parameter(array, name))
    return net


def entries(ms, arrays):
    return {name: ms.Parameter(array, name) for name, array in arrays.items()}


@pytest.mark.parametrize("release", ["1.7", "2"])
@pytest.mark.parametrize(
    "kind",
    ["Momentum", "SGD", "Adam", "AdamWeightDecay", "LazyAdam", "Lamb", "FTRL", "AdaFactor", "LARS"],
)
def test_every_optimizer_counts_its_updates_at_a_constant_rate(follow, release, kind):
    ms = follow(release)
    weights = [ms.Parameter(W, "w")]
    if kind in ("Momentum", "LARS"):
        optimizer = ms.nn.Momentum(weights, 0.1, 0.9)
        optimizer = ms.nn.LARS(optimizer) if kind == "LARS" else optimizer
    else:
        optimizer = getattr(ms.nn, kind)(
            weights, **{"learning_rate": 0.1} if kind == "Lamb" else {}
        )
    for _ in range(3):
        optimizer((ms.Tensor(W),))
    assert optimizer.global_step.asnumpy().tolist() == [3]


def test_a_schedule_goes_on_from_the_steps_that_momentum_took_at_a_constant_rate(ms, tmp_path):
    first, second = [ms.nn.Momentum([ms.Parameter(W, "w")], x, 0.0) for x in (0.0, [8.0, 1.0])]
    first((ms.Tensor(W),))
    ms.save_checkpoint(first, tmp_path / "a")
    ms.load_checkpoint(tmp_path / "a", second)
    second((ms.Tensor(W),))
    assert second.parameters[0].tolist() == [[0, 0], [0, 0]]


@pytest.mark.parametrize(
    "keys",
    [
        ("net.w", "moments.net.w"),
        ("stat.net.w", "accum.net.w", "net.w"),
        ("net.w", "teacher.w"),
        ("net_w",),
    ],
)
def test_a_name_takes_the_first_prefix_that_is_no_optimizers(ms, keys):
    net = holder(ms, w=W * 0)
    given = entries(ms, {key: W if key.startswith("net") else -W for key in keys})
    assert ms.load_param_into_net(net, given) == ([], list(keys))
    assert net.w.tolist() == W.tolist()


def test_one_prefix_serves_all_the_names_that_it_fits(ms):
    net = holder(ms, u=W * 0, w=W * 0)
    ms.load_param_into_net(net, entries(ms, {"a.u": W, "b.w": -W, "a.w": W}))
    assert net.w.tolist() == W.tolist()


def test_a_new_parameter_is_not_filled_from_one_whose_name_ends_like_its_own(ms):
    net = holder(ms, lm_head=W * 0, head=W * 0)
    with pytest.warns(UserWarning, match=r"lacks \['head'\]"):
        assert ms.load_param_into_net(net, entries(ms, {"lm_head": W})) == (["head"], [])
    assert not net.head.asnumpy().any()


def test_strict_load_takes_no_prefix_and_no_other_width(ms):
    net = holder(ms, w=np.int32([0, 0]))
    with pytest.warns(UserWarning, match=r"lacks \['w'\]"):
        assert ms.load_param_into_net(net, entries(ms, {"a.w": W}), True) == (["w"], ["a.w"])
    wider = entries(ms, {"w": np.int64([1, 2])})
    with pytest.raises(RuntimeError, match="int64"):
        ms.load_param_into_net(net, wider, strict_load=True)
    ms.load_param_into_net(net, wider)
    assert (net.w.tolist(), net.w.dtype) == ([1, 2], np.int32)


@pytest.mark.parametrize(
    ("kind", "options", "name"),
    [
        ("Adam", {}, "beta1_power"),
        ("AdaFactor", {}, "afactor_step"),
        ("SGD", {"momentum": 0.9, "dampening": 0.5}, "stat.w"),
    ],
)
def test_state_that_disagrees_with_global_step_is_refused(ms, tmp_path, kind, options, name):
    first, second = [getattr(ms.nn, kind)([ms.Parameter(W, "w")], **options) for _ in "12"]
    first((ms.Tensor(W),))
    ms.save_checkpoint(first, tmp_path / "a")
    with pytest.raises(sp.Unsupported, match=f"'{name}' is .* at step 0"):
        ms.load_checkpoint(tmp_path / "a", second, choice_func=lambda x: x != "global_step")
    assert second.parameters[0].tolist() == W.tolist()


@pytest.mark.parametrize("steps", [10, 1000, 30000])
def test_powers_that_were_multiplied_in_float32_are_accepted(ms, steps):
    optimizer = ms.nn.Adam([ms.Parameter(W, "w")], beta2=0.9999)
    powers = np.cumprod(np.full((steps, 2), [0.9, 0.9999], np.float32), 0)[-1]
    state = {"global_step": np.int32([steps]), "beta1_power": powers[0], "beta2_power": powers[1]}
    ms.load_param_into_net(optimizer, optimizer.parameters_dict() | entries(ms, state))
    assert optimizer.global_step.tolist() == [steps]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda ms: ms.save_checkpoint({}, "a", "False"), TypeError, "integrated_save"),
        (lambda ms: ms.save_checkpoint({}, "a", async_save="x"), ValueError, "async_save"),
        (lambda ms: ms.save_checkpoint({}, "a", enc_key=b"k"), sp.Unsupported, "enc_key"),
        (lambda ms: ms.save_checkpoint({}, "a", integrated=False), TypeError, "'integrated'"),
        (lambda ms: ms.load_checkpoint("a", filter_prefix="w"), sp.Unsupported, "filter_prefix"),
        (lambda ms: ms.load_param_into_net(None, {}, False, True), sp.Unsupported, "redundancy"),
        (lambda ms: ms.train.CheckpointConfig(append_info=["step_num"]), sp.Unsupported, "append"),
        (lambda ms: ms.train.ModelCheckpoint(lambda state: "a"), sp.Unsupported, "prefix"),
        (lambda ms: ms.train.ModelCheckpoint("a/b"), ValueError, "prefix"),
    ],
)
def test_an_argument_that_is_not_heeded_is_refused(ms, tmp_path, monkeypatch, call, error, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        call(ms)
    assert not list(tmp_path.iterdir())


def test_a_run_is_numbered_after_the_last_in_the_folder_that_was_named(ms, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net_3-1_1.ckpt").touch()
    saving = ms.train.ModelCheckpoint("net")
    (tmp_path / "other").mkdir()
    monkeypatch.chdir("other")
    net = ms.nn.Dense(2, 2)
    model = ms.Model(net, ms.nn.MSELoss(), ms.nn.SGD(net.trainable_params()))
    model.train(1, ms.dataset.NumpySlicesDataset((W[None], W[None])), saving)
    assert saving.latest_ckpt_file_name == str(tmp_path / "net_4-1_1.ckpt")


@pytest.mark.parametrize(("release", "count"), [("1.7", 1), ("2", 0)])
def test_only_the_older_get_lr_counts_the_update(follow, release, count):
    ms = follow(release)

    class Own(ms.nn.Optimizer):
        def construct(self, gradients):
            return self.get_lr()

    optimizer = Own(0.1, [ms.Parameter(W, "w")])
    optimizer((ms.Tensor(W),))
    assert optimizer.global_step.asnumpy().tolist() == [count]


def test_a_subclass_counts_its_updates_as_mindspore_2_does(follow):
    ms = follow("2")

    class Own(ms.nn.Optimizer):
        def construct(self, gradients):
            rate = self.get_lr()
            self.assignadd(self.global_step, self.global_step_increase_tensor)
            return rate

    optimizer = Own([0.1, 0.2, 0.3], [ms.Parameter(W, "w")])
    rates = [float(optimizer((ms.Tensor(W),))) for _ in range(3)]
    assert rates == pytest.approx([0.1, 0.2, 0.3])
