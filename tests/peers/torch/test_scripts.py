"""Torch's own kinds of parallelism run unmodified, and are checked with no flag."""

import pytest

WRAPPERS = [
    "ddp",
    "ddp zero",
    "fsdp1",
    "fsdp1 original",
    "fsdp2 save",
    "fsdp2 hybrid save later",
    "fsdp2 meta",
    "fsdp2 bfloat16",
    "tensor sequence",
    "fsdp2 tensor",
]


@pytest.mark.parametrize("words", WRAPPERS)
def test_each_wrapper_is_checked(command, words):
    ran = command("run", "--ranks", "4", "wrappers.py", *words.split())
    assert ran.status == 0, ran.err
    assert "checked on 4 ranks: 2 steps" in ran.out
    assert "hazard" not in ran.out
    assert len(ran.losses) == 2


def test_compiled_collectives_give_the_losses_of_one_rank(command):
    options = "run", "--check", "collectives", "--ranks"
    ran = command(*options, "2", "wrappers.py", "tensor", "compile")
    assert ran.status == 0, ran.err
    assert ran.losses == pytest.approx(command(*options, "1", "wrappers.py").losses, abs=1e-5)


@pytest.mark.parametrize("schedule", ["GPipe", "1F1B", "Interleaved1F1B", "ZBVZeroBubble"])
def test_each_pipeline_schedule_is_checked(command, schedule):
    ran = command("run", "--ranks", "4", "pipeline.py", schedule)
    assert ran.status == 0, ran.err
    assert "2 steps of 99 parameters" in ran.out


@pytest.mark.parametrize("words", ["workers clip", "sync", "half accumulate", "dropout"])
def test_ddp_with_a_sampler_is_checked(command, words):
    ran = command("run", "--ranks", "4", "images.py", *words.split())
    assert ran.status == 0, ran.err
    assert ("BatchNorm normalises each rank's 4 rows" in ran.out) == ("sync" not in words)
    assert ("Dropout was off" in ran.out) == ("dropout" in words)
    assert len(ran.losses) == (2 if "accumulate" in words else 4)


@pytest.mark.parametrize("words", ["fused clip", "own-seeds uneven", "dropout"])
def test_hand_written_layers_are_checked(command, words):
    ran = command("run", "--ranks", "4", "megatron.py", *words.split())
    assert ran.status == 0, ran.err
    assert "3 steps of 10 parameters" in ran.out
    assert "samples" not in ran.out


FAULTS = {
    "megatron.py bias-everywhere": "The first module whose output differs is down.",
    "megatron.py early-activation": "The first module whose output differs is down.",
    "megatron.py rank-order": "The first module whose output differs is experts.",
    "megatron.py no-forward-sum": "ranks that hold copies of it disagree",
    "megatron.py no-backward-sum": "the gradient of experts.router differs",
    "megatron.py no-backward-sum own-seeds": "the gradient of experts.router differs",
    "megatron.py padding-row": "the gradient of table.weight differs on ranks 1, 3 at step 1",
    "megatron.py uneven mean-of-means": "at step 1",
    "megatron.py wrong-size": "it is 1/2 times the unsharded value",
    "megatron.py forgotten-gain": "norm.weight differs on ranks 0-3 at step 1: each holds a part",
    "megatron.py clip norm-counts-copies": "Every gradient is off by the same factor.",
    "megatron.py unequal-start": "its copies start unequal",
    "megatron.py dropout own-masks": "draw different masks",
    "images.py never-sync": "each holds its own part of a mean that was never taken",
    "images.py summed": "it is 4 times the unsharded value, and 4 is the number of ranks",
    "images.py summed clip": "the norm of the gradients before clipping differs",
    "images.py summed half dropout": "4 times the unsharded value",
    "wrappers.py tensor sequence whole-norms": "second",
    "wrappers.py fsdp1 local-clip": "at step 1",
    "pipeline.py 1F1B unscaled": "it is 4 times the unsharded value",
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_shipped_fault_is_a_mismatch(command, words):
    ran = command("run", "--ranks", "4", *words.split())
    assert ran.status == 1, ran.err
    assert "Mismatch: " in ran.err
    assert FAULTS[words] in ran.err


@pytest.mark.parametrize(
    ("words", "hazard"),
    [
        ("images.py no-sampler", "read the same samples"),
        ("megatron.py one-seed", "start as copies of each other"),
        ("images.py dropout", "the same dropout masks"),
    ],
)
def test_what_is_legal_and_suspect_is_a_hazard(command, words, hazard):
    ran = command("run", "--ranks", "4", "--steps", "1", *words.split())
    assert ran.status == 0, ran.err
    assert hazard in ran.out
    assert "1 step of" in ran.out


@pytest.mark.parametrize("words", ["resume", "resume dropout"])
def test_the_twin_leaves_no_trace_in_checkpoints(command, tmp_path, words):
    plain = ["run", "--ranks", "4", "--check", "collectives", "images.py", *words.split()]
    expected = [command(*plain).losses for _ in range(2)]
    saved = (tmp_path / "run" / "model.pt").read_bytes()
    (tmp_path / "run").rename(tmp_path / "plain")
    for losses in expected:
        ran = command("run", "--ranks", "4", "images.py", *words.split())
        assert (ran.status, ran.losses) == (0, losses), ran.err
    assert sorted(x.name for x in (tmp_path / "run").iterdir()) == ["log", "model.pt"]
    assert (tmp_path / "run" / "log").read_text().split() == ["4"] * 8
    assert (tmp_path / "run" / "model.pt").read_bytes() == saved


SLICES = """one-axis-unreduced guessed-size mean-of-means flattened-columns permuted-backward
    no-halo clamped-window"""


@pytest.mark.parametrize("kind", SLICES.split())
def test_a_fault_of_cutting_or_joining_is_told_from_its_right_form(command, kind):
    assert command("run", "--ranks", "4", "slices.py", kind).status == 0
    ran = command("run", "--ranks", "4", "slices.py", kind, "faulty")
    assert ran.status == 1 and "Mismatch: the gradient of" in ran.err
