"""Real MPI jobs, on this machine only."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from simparallel.bus.bus import KINDS

ROOT = Path(__file__).parents[2]
PRELUDE = """
import os, signal, sys, time
import numpy as np
import simparallel as sp
from simparallel.bus.processes import world
from tests.networks import Mlp, megatron, normal
me, x = world().index, normal(8, 16)
"""


def mpiexec(count, *arguments):
    """The job's status and output. A job that hangs fails the test."""
    # This launcher and these transports use pipes and shared memory, and open no network port.
    launcher = Path(sys.executable).with_name("mpiexec.gforker")
    transports = {"MPIR_CVAR_CH4_NETMOD": "ucx", "UCX_TLS": "self,sm"}
    transports["PYTHONIOENCODING"] = "ascii"  # the launcher drops other bytes
    done = subprocess.run(
        [launcher, "-n", str(count), sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | transports | {"SIMPARALLEL_THREADS": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=400,
    )
    return done.returncode, done.stdout


# Any five cases in a row have each number of devices, and float16. Cases 0 and 9 are also checked.
@pytest.mark.parametrize(("count", "cases"), [(2, ("5", "12")), (4, ("5",))])
def test_mpi_gives_the_simulated_buses_shards(count, cases):
    status, text = mpiexec(count, "-m", "tests.peers.mpi_programs.agreement", *cases)
    assert status == 0, text
    assert [kind for kind in KINDS if kind not in text] == []


def test_processes_hold_their_own_shards_fail_together_and_share_a_checkpoint(tmp_path):
    program = """
import pytest
net = sp.nn.WithLossCell(megatron(), sp.nn.SoftmaxCrossEntropyWithLogits(True, "mean"))
labels = np.arange(8, dtype=np.int32)
options = dict(devices=8, optimizer=sp.nn.Momentum(net.trainable_params(), 0.1, 0.9))
simulation = sp.Simulation(net, x, labels, bus="mpi", **options)
weight = simulation.step().params["w1"]
assert weight.shard(4 * me).shape == (16, 8)
with pytest.raises(IndexError, match="Another process hosts"):
    weight.shard(4 - 4 * me)
with pytest.raises(ValueError, match="label 8 is outside"):  # which only rank 7 sees
    simulation.step(x, labels + 1)
with pytest.raises(ValueError, match="different values of input 0"):
    simulation.step(x + me, labels)
with pytest.raises(ValueError, match="different values of the operators"):
    sp.simulate(lambda a: a * (2.0 + me), x, devices=2, bus="mpi")
with pytest.raises(ValueError, match="different values of dropout.draws"):
    sp.simulate(sp.nn.Dropout(0.5), x, devices=2, bus="mpi")
with pytest.raises(ValueError, match="2 MPI processes cannot host 3 ranks"):
    sp.simulate(Mlp(), x, devices=3, rules="any", bus="mpi")
with pytest.raises(sp.CollectiveError, match="same calls"):
    weight.full() if me else simulation.step()
with pytest.raises((FileNotFoundError, sp.CollectiveError), match="no folder"):
    sp.save(sys.argv[1] + "/absent/state", simulation)
sp.save(sys.argv[1] + "/state", simulation)
resumed = sp.Simulation(net, x, labels, bus="mpi", **options)
sp.load(sys.argv[1] + "/state", resumed)
expected = sp.simulate(net, x, labels, steps=2, **options).params["w1"].full()
np.testing.assert_allclose(resumed.step().params["w1"].full(), expected, atol=1e-12)
"""
    status, text = mpiexec(2, "-c", PRELUDE + program, str(tmp_path))
    assert status == 0, text


@pytest.mark.parametrize(
    ("one", "other", "message"),
    [
        ("1 / 0", "sp.simulate(Mlp(), x, devices=2, bus='mpi')", "Process 1 has exited"),
        ("sys.exit()", "sp.simulate(Mlp(), x, devices=2, bus='mpi')", "Process 1 has exited"),
        ("1 / 0", "time.sleep(1000)", "process 1 ends the MPI job"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "world().gather(0)", "another process has died"),
    ],
)
def test_the_job_ends_with_a_message_when_one_process_does(one, other, message):
    status, text = mpiexec(2, "-c", f"{PRELUDE}\n{one} if me else {other}")
    assert status != 0
    assert message in text


def test_run_trains_an_unseeded_script_on_four_processes(tmp_path):
    (tmp_path / "train.py").write_text(
        """
import numpy as np
from mindspore import Tensor, context, nn
context.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=64)
net = nn.Dense(8, 8)
net.matmul.shard(((4, 4), (4, 4)))
step = nn.TrainOneStepCell(net, nn.Momentum(net.trainable_params(), 0.1, 0.9)).set_auto_parallel()
step(Tensor(np.random.rand(1, 8).astype(np.float32)))
"""
    )
    status, text = mpiexec(4, "-m", "simparallel", "run", tmp_path / "train.py", "--bus", "mpi")
    assert status == 0, text
    assert text.count("checked on 64 ranks") == 1


def test_a_campaign_on_two_processes_counts_what_one_does():
    command = "-m", "simparallel", "fuzz", "--cases", "50", "--operators", "MatMul,ReLU", "--bus"
    (status, spread), (_, alone) = mpiexec(2, *command, "mpi"), mpiexec(1, *command, "simulated")
    assert status == 0, spread
    assert spread.splitlines()[-3:] == alone.splitlines()[-3:]
    assert spread.count("50 cases") == 1


def test_a_suite_that_ends_in_an_expected_failure_is_not_aborted(tmp_path):
    (tmp_path / "test_last.py").write_text(
        f"""{PRELUDE}
import atexit, pytest
from simparallel.bus import processes
processes._GRACE_SECONDS = 0.1
atexit.register(time.sleep, 2 * me)  # one process is late

@pytest.mark.xfail
def test():
    assert False
"""
    )
    status, text = mpiexec(2, "-m", "pytest", "-p", "no:cacheprovider", tmp_path / "test_last.py")
    assert (status, text.count("1 xfailed")) == (0, 2), text
