from concurrent.futures import ThreadPoolExecutor

import simparallel as sp
from simparallel import nn
from tests.networks import Convolution, megatron, normal


def outcome(seed):
    if seed % 2:
        net, x = megatron(), normal(8 << seed, 16, seed=seed)
    else:
        net, x = Convolution(((2, 1, 2, 2), (1, 1, 1, 1))), normal(8, 8, 8, 8 + 4 * seed)
    options = {"devices": 8, "optimizer": nn.Momentum(net.trainable_params(), 1e-4, 0.9)}
    report, run = sp.check(net, x, steps=2, **options), sp.simulate(net, x, steps=2, **options)
    bits = {name: array.full().tobytes() for name, array in run.params.items()}
    return report.verdict, report.worst_error, report.trace, bits


def test_checks_in_several_threads_give_what_they_give_alone(monkeypatch):
    monkeypatch.setenv("SIMPARALLEL_THREADS", "3")
    alone = list(map(outcome, range(12)))
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(outcome, [*range(12)] * 2)) == alone * 2


def test_xdist_workers_on_a_cold_cache_give_what_one_process_gives(pytester, monkeypatch):
    """The workers compile the same kernel for different dtypes at the same time."""
    pytester.makepyfile(
        """
        import numpy as np, pytest, simparallel as sp

        @pytest.mark.parametrize("dtype", ["float32", "float64", "int32"] * 2)
        def test(dtype):
            x = np.arange(8, dtype=dtype)
            assert sp.simulate(sp.ops.Neg(), x, devices=4).output.full().tobytes() == (-x).tobytes()
        """
    )
    monkeypatch.delenv("NUMBA_CACHE_LOCATOR_CLASSES", raising=False)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(pytester.path / "cache"))
    pytester.runpytest_subprocess("-n", "3").assert_outcomes(passed=6)
    assert list(pytester.path.glob("cache/**/*.nbc"))
    pytester.runpytest_subprocess().assert_outcomes(passed=6)
