"""The script that `simparallel demo torch` checks."""
