import io
import threading

from rich.console import Console

from bench import __main__ as command
from bench import limits
from bench.measure import Measurement


def test_each_thread_that_probes_the_machine_holds_pytorch_at_one_thread(monkeypatch):
    own, counts = threading.local(), []

    def probe():
        counts.append(getattr(own, "count", None))

    monkeypatch.setattr(limits.torch, "set_num_threads", lambda n: setattr(own, "count", n))
    monkeypatch.setattr(limits, "_probes", lambda: {"PyTorch": probe, "memory": probe})
    monkeypatch.setattr(limits, "_PROBING", 1e-9)
    limits.machine()
    assert set(counts) == {1}


def test_the_table_marks_the_time_of_a_wrong_result():
    medians = {
        ("halo", "simparallel"): Measurement(1.0, 10**9, 0.5, False),
        ("halo", "JAX"): Measurement(2.0, 10**9, 0.0, True),
    }
    printed = io.StringIO()
    roots = dict.fromkeys(["simparallel", "JAX"])
    command._ratios(["halo"], roots, medians, Console(file=printed, width=200))
    assert "1 s, 1.0 GB WRONG" in printed.getvalue()
    assert printed.getvalue().count("WRONG") == 1
