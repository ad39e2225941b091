"""`simparallel explain`, and the strategies files that it writes for `run`."""

import json
import textwrap

import pytest

from simparallel.cli import main

SCRIPT = """
import sys
import numpy as np
from mindspore import Parameter, Tensor, context, nn, ops

class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.w = Parameter(Tensor(np.ones((16, 8), np.float32)))
        setattr(self, NAME, ops.MatMul())

    def construct(self, x):
        return getattr(self, NAME)(x, self.w)

NAME = sys.argv[1] if sys.argv[1:] else "product"
print("starting")
context.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=4)
for rows in (2, 4):
    net = Net()
    net.set_auto_parallel()
    try:
        net(Tensor(np.ones((rows, 16), np.float32)))
    except Exception as error:
        print(error)
        raise
open("finished", "w").close()
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(textwrap.dedent(SCRIPT))
    return tmp_path


def explained(capsys, *words):
    assert main(["explain", *words, "--json", "-"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_script_stops_at_its_plan_and_keeps_its_output_apart(folder, capsys):
    (operator,) = explained(capsys, "train.py")["operators"]
    assert (operator["strategy"], operator["inputs"][0]["shape"]) == ([[4, 1], [1, 1]], [8, 16])
    assert not (folder / "finished").exists()
    (operator,) = explained(capsys, "train.py", "--skip", "1", "--devices", "8")["operators"]
    assert operator["inputs"][0]["shape"] == [32, 16]


def test_saved_strategies_are_edited_and_applied_to_the_same_script(folder, capsys):
    assert main(["explain", "train.py", "--save-strategies", "s.json", "--html", "plan.html"]) == 0
    assert (folder / "plan.html").read_text("utf-8").startswith("<!doctype html>")
    path = folder / "s.json"
    path.write_text(path.read_text().replace("[[4, 1], [1, 1]]", "[[1, 4], [4, 1]]"))
    capsys.readouterr()
    found = explained(capsys, "train.py", "--against", "s.json")
    (change,) = found["comparison"]["operators"]
    assert change["other"]["strategy"] == [[1, 4], [4, 1]]
    assert main(["run", "train.py"]) == 0
    assert " 0 collectives" in capsys.readouterr().out
    assert main(["run", "train.py", "--strategies", "s.json"]) == 0
    assert " 2 collectives" in capsys.readouterr().out


def test_markup_in_a_name_reaches_a_colour_terminal_as_text(folder, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert main(["explain", "train.py", "--", "[red]:smile:[/red]\x1b[2J"]) == 0
    out = capsys.readouterr().out
    assert "\x1b[1mPlan for 4 ranks" in out
    assert r"[red]:smile:[/red]\x1b[2J" in out


def test_a_model_is_searched_on_the_cluster_given(capsys):
    words = ["mlp", "--mode", "auto_parallel", "--cluster", "flops=1e12, ranks_per_node=4"]
    found = explained(capsys, *words, "--memory-limit", "1GB", "--against", "semi_auto_parallel")
    assert (found["cluster"]["flops"], found["cluster"]["ranks_per_node"]) == (1e12, 4)
    assert found["search"] == {"mode": "dynamic_programming", "gap": 0}
    assert found["totals"]["memory"] <= found["totals"]["memory_limit"] == 10**9
    assert found["comparison"]["mode"] == "semi_auto_parallel"


@pytest.mark.parametrize("model", ["convnet", "gpt", "mlp", "resnet50"])
def test_every_model_is_explained_at_any_batch(model, capsys):
    found = explained(capsys, model, "--devices", "16", "--batch", "48")
    inputs = [x for operator in found["operators"] for x in operator["inputs"]]
    assert {x["shape"][0] for x in inputs if x["name"] == "input 0"} == {48}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["resnet"], "no script at resnet. The models are: convnet"),
        (["mlp", "--devises", "4"], "does not take --devises 4"),
        (["mlp", "--devices", "0"], "devices must be from 1"),
        (["mlp", "--top", "0"], "top must be"),
        (["mlp", "--memory-limit", "lots"], "a size such as 16GB"),
        (["mlp", "--memory-limit", "1MB"], "does not fit in 1 MB"),
        (["mlp", "--cluster", "speed=1"], "no key 'speed'"),
        (["mlp", "--cluster", "flops"], "needs a number for flops"),
        (["mlp", "--strategies", "none.json"], "none.json"),
        (["mlp", "--html", "none/plan.html"], "there is no folder"),
        (["train.py", "--html", "train.py"], "would overwrite the script"),
        (["mlp", "--html", ""], "--html needs the name of a file"),
        (["mlp", "--against", "auto"], "--against takes a strategies file or one of stand_alone"),
        (["mlp", "--time-limit", "3"], "--time-limit is for the search"),
        (["mlp", "--search-mode", "sharding_propagation"], "needs --mode auto_parallel"),
        (["mlp", "--cluster", "flops=1,flops=2"], "has flops twice"),
        (["train.py", "--devices", "1"], "it would run to its end"),
        (["train.py", "--against", "stand_alone"], "it would run to its end"),
        (["train.py", "--batch", "4"], "--batch is for the built-in models"),
        (["train.py", "--skip", "-1"], "--skip must be"),
        (["train.py", "--skip", "2"], "ended after 2 plans"),
    ],
)
def test_a_mistake_gets_a_message_and_status_2(folder, capsys, words, message):
    assert main(["explain", *words]) == 2
    assert message in capsys.readouterr().err


def test_options_override_the_keywords_of_a_scripts_own_call(folder, capsys):
    call = "sp.check(sp.ops.ReLU(), sp.initializer('normal', (8, 8)), devices=2)"
    (folder / "own.py").write_text(f"import simparallel as sp\n{call}\n")
    found = explained(capsys, "own.py", "--devices", "4", "--mode", "auto_parallel")
    assert (found["devices"], found["mode"]) == (4, "auto_parallel")


def test_no_report_replaces_a_strategies_file_that_was_read(folder, capsys):
    assert main(["explain", "mlp", "--save-strategies", "s.json"]) == 0
    saved = (folder / "s.json").read_text()
    for option in ("--strategies", "--against"):
        assert main(["explain", "mlp", option, "s.json", "--json", "s.json"]) == 2
        assert f"would overwrite the file of {option}" in capsys.readouterr().err
    assert main(["explain", "mlp", "--strategies", "s.json", "--save-strategies", "s.json"]) == 0
    assert (folder / "s.json").read_text() == saved


@pytest.mark.parametrize("model", ["convnet", "gpt"])
def test_a_model_with_given_strategies_is_searched_and_compared(model, capsys, recwarn):
    words = ["--devices", "16", "--mode", "auto_parallel", "--against", "data_parallel"]
    found = explained(capsys, model, *words)
    assert found["search"]["gap"] == 0
    assert "given" in {operator["origin"] for operator in found["operators"]}
    assert not recwarn.list


def test_a_node_may_hold_any_number_of_ranks(capsys):
    one, huge = (
        explained(capsys, "mlp", "--cluster", f"ranks_per_node={count}") for count in (8, 1e30)
    )
    assert huge["totals"] == one["totals"]
