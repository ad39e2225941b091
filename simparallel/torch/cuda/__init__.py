"""Lets a script that says "cuda" run on the CPU.

The script is told that it has GPUs. Torch's own modules are told the truth.
"""
