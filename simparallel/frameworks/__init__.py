"""Fuzzes DTensor and JAX: does sharding the operands change what their operators compute?"""
