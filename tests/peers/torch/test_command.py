"""`simparallel run` and `explain` on PyTorch scripts: launching, verdicts and declarations."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

HEAD = """
import os, sys, numpy as np, torch, torch.distributed as dist
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
"""
TRAINING = """
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def update(): optimizer.step()
{setup}
for step in range(3):
    model.zero_grad()
    model({x}).square().mean().backward()
    for p in model.parameters():
        {reduce}
    update()
{end}
"""
MEAN = "dist.all_reduce(p.grad, dist.ReduceOp.AVG)"
SLICE = "torch.randn(8, 4).chunk(world)[rank]"


def training(x=SLICE, reduce=MEAN, setup="", end=""):
    return HEAD + TRAINING.format(x=x, reduce=reduce, setup=setup, end=end)


def test_torchruns_flags_set_its_environment_and_the_rest_is_the_scripts(command, write):
    names = "RANK LOCAL_RANK GROUP_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_PORT"
    write(HEAD + f"dist.barrier(); print(*map(os.getenv, '{names}'.split()), *sys.argv[1:])")
    flags = "--nnodes=2 --nproc_per_node 2 --rdzv-backend c10d --master_port 7 --check collectives"
    ran = command("run", *flags.split(), "-m", "train", "--steps", "1", "--", "-h")
    assert ran.status == 0, ran.err
    assert ran.out.splitlines()[:4] == [
        f"{rank} {rank % 2} {rank // 2} 4 2 7 --steps 1 -- -h" for rank in range(4)
    ]


SPAWNING = """
import torch, torch.distributed as dist, torch.multiprocessing as mp
torch.manual_seed(0)
def main(rank, world_size, epochs, results):
    dist.init_process_group("nccl", "tcp://localhost:1", rank=rank, world_size=world_size)
    model = torch.nn.Linear(3, 2).to(rank)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(epochs):
        model(torch.randn(12, 3).chunk(world_size)[rank].to(rank)).square().mean().backward()
        for p in model.parameters():
            dist.all_reduce(p.grad, dist.ReduceOp.AVG)
        optimizer.step()
    results[rank] = rank + 1
if __name__ == "__main__":
    count, results = torch.cuda.device_count(), torch.zeros(4)
    mp.spawn(main, (count, 4, results), nprocs=count)
    print(results.tolist())
"""


@pytest.mark.parametrize(("flags", "last"), [([], 4), (["--ranks", "3"], 0)])
def test_a_script_that_spawns_needs_no_ranks(command, write, flags, last):
    ran = command("run", *flags, write(SPAWNING))
    assert ran.status == 0, ran.err
    assert ran.out.splitlines()[0] == f"[1.0, 2.0, 3.0, {last}.0]"
    assert "4 steps of 2 parameters" in ran.out


REDUCING_OPTIMIZER = """
class Reducing(torch.optim.Optimizer):
    def step(self):
        for p in self.param_groups[0]["params"]:
            dist.all_reduce(grad := p.grad{}, dist.ReduceOp.{})
            p.data -= 0.1 * grad
optimizer = Reducing(model.parameters(), {{}})
"""


@pytest.mark.parametrize(
    ("flags", "script", "status", "message"),
    [
        ("--ranks 2", training(setup=REDUCING_OPTIMIZER.format("", "AVG"), reduce="pass"), 0, ""),
        ("--ranks 2", training(setup=REDUCING_OPTIMIZER.format("+0", "AVG"), reduce="pass"), 0, ""),
        (
            "--ranks 2",
            training(setup=REDUCING_OPTIMIZER.format("+0", "SUM"), reduce="pass"),
            1,
            "2 times",
        ),
        ("", training(), 2, "--ranks"),
        ("--ranks 1", training(), 3, "On one rank nothing is sharded"),
        ("--ranks 2 --check collectives", "import torch", 3, "nothing was checked"),
        ("--ranks 2", HEAD + "dist.barrier()", 3, "no optimizer step"),
        ("--ranks 2", HEAD + "raise ValueError('a\\x1b[2J')", 1, "ValueError: a\\x1b[2J"),
        ("--ranks 2", HEAD + "sys.exit(rank)", 1, "Rank 1 exited with status 1"),
        ("--ranks 2", training(setup="assert world == 2"), 3, "at train.py:10 with Assertion"),
        ("--ranks 2", training(setup="assert world == 2", reduce="pass"), 1, "started equal"),
        ("--ranks 2", training(x="torch.tensor(np.random.rand(3, 4)).float()"), 3, "declare.batch"),
        ("--ranks 2", training(setup="torch.manual_seed(rank)", x="torch.randn(3, 4)"), 0, ""),
        ("--ranks 2", training(end="model[0].bias.data += rank"), 1, "at the script's end"),
        ("--ranks 2", training(setup="optimizer.param_groups[0]['lr'] += rank"), 1, "option lr"),
        ("--ranks 2 --bus mpi", training(), 2, "--bus is not supported"),
        ("--ranks 0", training(), 2, "--ranks must be positive"),
        ("--nproc-per-node gpu", training(), 2, "positive number"),
        ("--ranks 2000000", training(), 2, "of memory"),
    ],
    ids=lambda value: "script" if "torch" in str(value) else None,
)
def test_the_status_says_how_it_went(command, write, flags, script, status, message):
    ran = command("run", *flags.split(), write(script))
    assert ran.status == status, ran.err
    assert message in ran.err


AVERAGED = """
import copy; average = copy.deepcopy(model)
def update():
    average(torch.ones(4)).detach()
    optimizer.step()
    for old, new in zip(average.parameters(), model.parameters()): old.data.lerp_(new.data, 0.1)
"""
REPEATED = """
rows = torch.randn(3, 4)[[0, 0, 1, 2] * 3]
sampler = torch.utils.data.DistributedSampler(rows, shuffle=False)
batches = iter(torch.utils.data.DataLoader(rows, sampler=sampler))
"""
MIXED = """
def mixed():
    x = torch.randn(8, 4).chunk(world)[rank]
    return x.lerp(x[torch.randperm(len(x))].flip(0), 0.3)
"""
JOINED = """
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with model.join():
    for x in torch.utils.data.DataLoader(torch.randn(5, 4)[rank::world]):
        model(x).square().mean().backward()
        optimizer.step()
"""
UNFROZEN = """
optimizer = torch.optim.SGD(model[2].parameters(), lr=0.1)
def update():
    optimizer.step()
    if step == 0: optimizer.add_param_group({"params": model[0].parameters()})
"""
DECAYED = "optimizer.param_groups[0]['weight_decay'] = 0.1 if world == 1 else 0"


@pytest.mark.parametrize(
    ("script", "status", "message"),
    [
        pytest.param(training(setup=AVERAGED), 0, "", id="a moving average of the weights"),
        pytest.param(training("next(batches)", setup=REPEATED), 0, "", id="equal by chance"),
        pytest.param(training(setup=UNFROZEN), 0, "", id="a group added later"),
        pytest.param(training("mixed()", setup=MIXED), 3, "rows that the twin lacks", id="mixup"),
        pytest.param(HEAD + JOINED, 3, "--steps 1", id="uneven inputs"),
        pytest.param(training(setup=DECAYED), 1, "weight_decay of 0.weight", id="lost decay"),
    ],
)
def test_only_a_fault_of_sharding_is_a_mismatch(command, write, script, status, message):
    ran = command("run", "--ranks", "4", write(script))
    assert ran.status == status, ran.err
    assert message in ran.err


def test_steps_waits_for_every_optimizer(command, write):
    second = """
critic = torch.nn.Linear(4, 1)
other = torch.optim.SGD(critic.parameters(), lr=0.1)
def update():
    optimizer.step()
    critic(torch.randn(8, 4).chunk(world)[rank]).square().mean().backward()
    other.step()
"""
    ran = command("run", "--ranks", "2", "--steps", "1", write(training(setup=second)))
    assert ran.status == 1 and "a mean that was never taken" in ran.err


def test_the_first_ranks_show_that_all_will_not_fit(command, write, monkeypatch):
    monkeypatch.setenv("SIMPARALLEL_MEMORY_GB", "1")
    script = "import torch; x = torch.ones(25_000_000); print('made')" + HEAD
    ran = command("run", "--ranks", "16", "--check", "collectives", write(script))
    assert ran.status == 2 and "16 ranks need about" in ran.err
    assert ran.out.count("made") < 8


def test_a_twin_can_have_its_own_arguments_or_script(command, write):
    script = write(training(setup="assert world == int(sys.argv[2])"))
    assert command("run", "--ranks", "2", "--twin-args", "--tp 1", script, "--tp", "2").status == 0
    plain = write(training(reduce="pass"), "plain.py")
    assert command("run", "--ranks", "2", "--twin", plain, script, "--tp", "2").status == 0
    other = write(training(reduce="p.grad *= 3"), "other.py")
    ran = command("run", "--ranks", "2", "--twin", other, script, "--tp", "2")
    assert ran.status == 1 and "1/3 times" in ran.err


BY_HAND = "def update():\n    for p in model.parameters(): p.data -= 0.1 * p.grad"
OWN_BATCH = "def get(): return torch.tensor(np.random.rand(3, 4)).float()"
COMPRESSED = f"{MEAN}; p.grad *= 1 + (world > 1) / 1000"


@pytest.mark.parametrize(
    ("declaration", "script"),
    [
        ("batch('train:get')", training(setup=OWN_BATCH, x="get()")),
        (
            "step('train:update')",
            training(setup=BY_HAND).replace("def update(): optimizer.step()", "del optimizer"),
        ),
        ("scale(lambda world: world)", training(reduce="dist.all_reduce(p.grad)")),
        ("tolerance('*', 0.01)", training(reduce=COMPRESSED)),
    ],
    ids=lambda value: value[:5].strip(),
)
def test_a_declaration_settles_what_cannot_be_inferred(command, write, declaration, script):
    assert command("run", "--ranks", "2", write(script)).status in (1, 3)
    file = write(f"from simparallel.torch import declare\ndeclare.{declaration}", "said.py")
    ran = command("run", "--ranks", "2", "--declare", file, "train.py")
    assert ran.status == 0, ran.err
    assert f"with declare.{declaration[:4]}" in ran.out


def test_a_declared_layout_replaces_a_wrong_guess(command, write):
    arguments = "megatron.py", "own-seeds", "fused"
    ran = command("run", "--ranks", "2", *arguments)
    assert ran.status == 3 and "declare.layout" in ran.err
    write("from simparallel.torch import declare\ndeclare.layout('up.*', dim=0, blocks=2)", "a.py")
    assert command("run", "--ranks", "2", "--declare", "a.py", *arguments).status == 0


def test_a_declaration_that_matches_nothing_is_an_error(command, write):
    file = write("from simparallel.torch import declare\ndeclare.local('nope')", "said.py")
    ran = command("run", "--ranks", "2", "--declare", file, write(training()))
    assert ran.status == 2 and "declare.local('nope') matches nothing" in ran.err


def test_the_verdict_is_written_as_json(command, write, tmp_path):
    script = write(training(reduce="dist.all_reduce(p.grad)"))
    assert command("run", "--ranks", "4", "--json", "v.json", script).status == 1
    verdict = json.loads((tmp_path / "v.json").read_text())
    assert (verdict["version"], verdict["verdict"], verdict["ranks"]) == (1, "mismatch", 4)
    assert verdict["fault"] == {
        "parameter": "0.weight",
        "step": 1,
        "ranks": [0, 1, 2, 3],
        "cause": "it is 4 times the unsharded value, and 4 is the number of ranks",
    }


def test_what_ranks_leave_in_open_files_is_written_in_rank_order(command, write, tmp_path):
    script = HEAD + "with open('log', 'a') as log: print(rank, file=log)\n"
    script += "os.kept = open(f'own{rank}', 'w'); os.kept.write('late'); dist.barrier()"
    assert command("run", "--ranks", "4", "--check", "collectives", write(script)).status == 0
    assert (tmp_path / "log").read_text().split() == ["0", "1", "2", "3"]
    assert (tmp_path / "own3").read_text() == "late"


def test_explain_draws_traffic_and_a_deadlock(command, write, tmp_path):
    script = HEAD + "dist.broadcast(torch.ones(250), 1)\ndist.recv(torch.ones(1), 1 - rank)"
    name = write(script, "<b>.py")
    ran = command("explain", name, "--ranks", "2", "--html", "a.html", "--json", "a.json")
    assert ran.status == 1
    assert "rank 0  init_process_group > broadcast  > WAITS in recv from 1 at <b>.py:7" in ran.out
    assert json.loads((tmp_path / "a.json").read_text())["traffic"]["bytes"] == [[0, 0], [1000, 0]]
    page = (tmp_path / "a.html").read_text()
    assert 'id="timeline"' in page and "<b>" not in page


def test_the_demo_passes_the_right_script_and_finds_the_fault(command):
    ran = command("demo", "torch")
    assert ran.status == 0, ran.err
    assert "checked on 4 ranks: 3 steps" in ran.out
    assert "experts.weight differs on ranks 0-3 at step 1: it is 4 times" in ran.out


def test_ctrl_c_leaves_no_process_behind(write, tmp_path):
    # Only one rank spins, or the others could take every core before it has printed.
    forks = "if not os.fork(): print(os.getpid(), os.getppid(), flush=True)\n"
    write(HEAD + forks + "while (rank, world) == (0, 2): pass\nimport time; time.sleep(1000)")
    words = [sys.executable, "-m", "simparallel", "run", "--ranks", "2", "train.py"]
    # A shell's background job ignores SIGINT, and so would the command that it starts.
    with subprocess.Popen(
        words,
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as host:
        processes = host.stdout.readline().split()
        host.send_signal(signal.SIGINT)
        assert host.wait(30) == 130

    def is_alive(pid):
        return os.path.exists(f"/proc/{pid}/fd/0")

    deadline = time.monotonic() + 10
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(processes) == 2 and not any(map(is_alive, processes))


def test_compiled_code_finds_the_ranks_cache_and_cannot_write_for_the_twin(
    command, write, tmp_path
):
    caching = """
import sqlite3
if rank == 0 and not os.path.exists("cache"):
    os.mkdir("cache")
    sqlite3.connect("cache/rows").execute("create table rows (x)")
dist.barrier()
sqlite3.connect("file:cache/rows?mode=ro", uri=True).execute("select * from rows")
"""
    ran = command(
        "run", "--ranks", "2", write(training(setup=caching, end="os.system(f'touch w{world}')"))
    )
    assert ran.status == 0, ran.err
    assert sorted(x.name for x in tmp_path.iterdir()) == ["cache", "train.py", "w2"]
