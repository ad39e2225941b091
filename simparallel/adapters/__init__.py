"""Layouts to and from other libraries: `dtensor`, `jax` and `mindspore`.

Each module imports its library, and nothing imports the modules until you do.
"""
