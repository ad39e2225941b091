"""Turns Python on Tensors into a Graph."""
