"""Compares a sharded program with its twin: the same program on one rank.

Each rank sends a record of each optimizer step to the twin, which follows a step behind. The twin
trains on the ranks' data, compares their gradients with its own, updates with theirs, compares
the new values, and takes those over. So no error builds up, and each step is judged alone.
"""
