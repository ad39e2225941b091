"""Benchmarks. `python -m bench` runs them beside the peers; `pytest bench` times simparallel."""
