import os
import re

import pytest

from simparallel import Mismatch, __version__
from simparallel.cli import _training, main

SCRIPT = """
import sys
import numpy as np
from mindspore import Tensor, context, nn, ops
context.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=8)
net = nn.Dense(8, 8).set_auto_parallel()
net.matmul.shard(((2, int(sys.argv[1])), (1, int(sys.argv[1]))))
x = Tensor(np.ones((2, 8), np.float32))
print(net(x).shape)
"""
ALL_ZERO = """
class Zero(nn.Cell):
    def construct(self, x):
        return x * 0
Zero().set_auto_parallel()(x)
"""
CONFIGURE = "context.set_auto_parallel_context"


def swallowing(statement):
    return f"try:\n    {statement}\nexcept Exception:\n    pass"


def test_the_demo_learns_communicates_and_is_checked(capsys):
    assert main(["demo", "--steps", "12"]) == 0
    text = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", text)]
    assert losses[-1] < losses[0] / 2
    assert "neighbor_exchange" in text
    assert "Against the unsharded run, checked" in text


def find_a_fault(build):
    raise Mismatch("a seeded fault", operator="MatMul")


def die(build):
    os._exit(9)


@pytest.mark.parametrize(
    ("check", "status", "message"), [(find_a_fault, 1, "a seeded fault"), (die, 2, "check died")]
)
def test_the_demo_fails_as_its_check_does(monkeypatch, capsys, check, status, message):
    monkeypatch.setattr(_training, "_train", lambda *_: None)
    monkeypatch.setattr(_training, "_check", check)
    assert main(["demo"]) == status
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "argument", "status", "message"),
    [
        (SCRIPT, "4", 0, "checked on 8 ranks"),
        (SCRIPT, "3", 2, "3 does not divide 8"),
        ("raise SystemExit(7)", "", 7, ""),
        ("1 / 0", "", 2, "ZeroDivisionError"),
        ("raise KeyboardInterrupt", "", 130, "Interrupted"),
        ("pass", "", 3, "nothing was checked"),
        (SCRIPT + "sys.exit(0)", "4", 0, "checked on 8 ranks"),
        (SCRIPT + "nn.Softmax()(Tensor([[1.0, 2.0]])) * 2", "4", 0, "checked on 8 ranks"),
        (SCRIPT + ALL_ZERO + "sys.exit(0)", "4", 3, "zero, infinite or NaN"),
        (SCRIPT + ALL_ZERO + "import os; os._exit(0)", "4", 3, "zero, infinite or NaN"),
        (SCRIPT + "net.compile(Tensor(shape=(1 << 40, 8)))", "4", 3, "A job was not checked"),
        (SCRIPT + "net(Tensor(shape=(1 << 40, 8)))", "4", 3, "could not run to its end"),
        (SCRIPT + swallowing("net.matmul.shard(((3, 1), (1, 1))); net(x)"), "4", 3, "rule G3"),
        (SCRIPT + swallowing("net(x.reshape(4, 4))"), "4", 3, "ValueError: MatMul"),
        (SCRIPT + swallowing(f"{CONFIGURE}(global_rank=9); net(x)"), "4", 3, "global_rank 9"),
        (SCRIPT + "nn.Dense(8, 8).compile(x)", "4", 3, "Mark the Dense with set_auto_parallel"),
        (SCRIPT + "nn.Dense(8, 8)(x)", "4", 3, "Mark the Dense with set_auto_parallel"),
        (SCRIPT + "ops.GradOperation()(nn.Tanh())(x)", "4", 3, "outside a Cell"),
        (SCRIPT + "ops.Neg().shard(((2, 4),))(x)", "4", 3, "outside a Cell"),
        (SCRIPT + f"{CONFIGURE}(parallel_mode='stand_alone'); net(x)", "4", 3, "device_num=8"),
        (SCRIPT + "context.reset_auto_parallel_context(); net.compile(x)", "4", 3, "device_num=1"),
    ],
)
@pytest.mark.filterwarnings("ignore:Strategies are ignored")
def test_run_reports_what_a_script_did(tmp_path, capsys, source, argument, status, message):
    (tmp_path / "train.py").write_text(source)
    assert main(["run", "--mindspore", "1.7", str(tmp_path / "train.py"), argument]) == status
    text = "".join(capsys.readouterr())
    assert message in text
    assert "simparallel/" not in text


@pytest.mark.parametrize(
    "ending",
    [
        "net(x)",  # which has a hazard
        "net.bias.name = net.weight.name; net(x)",
        "net.insert_child_to_cell(name, inner := nn.Dense(8, 8)); "
        "net.construct = lambda x: inner(x); inner.matmul.shard(((3, 1), (1, 1))); net(x)",
        "raise KeyError(name) from OSError(name)",
    ],
)
def test_a_name_cannot_steer_the_terminal(tmp_path, capsys, ending):
    (tmp_path / "train.py").write_text(SCRIPT + f"net.weight.name = name = 'w\\x1b[2J'\n{ending}")
    main(["run", str(tmp_path / "train.py"), "4"])
    text = "".join(capsys.readouterr())
    assert "w\\x1b[2J" in text
    assert "\x1b" not in text


def test_a_missing_script_is_a_mistake_without_a_traceback(capsys):
    assert main(["run", "absent.py"]) == 2
    assert capsys.readouterr().err == "FileNotFoundError: There is no script at absent.py.\n"


def test_version(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["--version"])
    assert (stop.value.code, capsys.readouterr().out) == (0, f"simparallel {__version__}\n")
