import re

import pytest

from simparallel import __version__
from simparallel.cli import main

SCRIPT = """
import sys
import numpy as np
from mindspore import Tensor, context, nn
context.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=8)
net = nn.Dense(8, 8).set_auto_parallel()
net.matmul.shard(((2, int(sys.argv[1])), (1, int(sys.argv[1]))))
print(net(Tensor(np.ones((2, 8), np.float32))).shape)
"""


def test_the_demo_learns_communicates_and_is_checked(capsys):
    assert main(["demo", "--steps", "12"]) == 0
    text = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", text)]
    assert losses[-1] < losses[0] / 2
    assert "neighbor_exchange" in text
    assert "Against the unsharded run, checked" in text


@pytest.mark.parametrize(
    ("source", "argument", "status", "message"),
    [
        (SCRIPT, "4", 0, "checked on 8 ranks"),
        (SCRIPT, "3", 2, "3 does not divide 8"),
        ("raise SystemExit(7)", "", 7, ""),
        ("1 / 0", "", 2, "ZeroDivisionError"),
        ("raise KeyboardInterrupt", "", 130, "Interrupted"),
        ("pass", "", 0, "nothing was checked"),
    ],
)
def test_run_reports_what_a_script_did(tmp_path, capsys, source, argument, status, message):
    (tmp_path / "train.py").write_text(source)
    assert main(["run", str(tmp_path / "train.py"), argument]) == status
    text = "".join(capsys.readouterr())
    assert message in text
    assert "simparallel/" not in text


def test_a_missing_script_is_a_mistake_without_a_traceback(capsys):
    assert main(["run", "absent.py"]) == 2
    assert capsys.readouterr().err == "FileNotFoundError: There is no script at absent.py.\n"


def test_version(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["--version"])
    assert (stop.value.code, capsys.readouterr().out) == (0, f"simparallel {__version__}\n")
