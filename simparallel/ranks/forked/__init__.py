"""Hosts each rank in a process of its own, for code that has globals, generators and threads.

The parent keeps the `Matcher` and the bus. A rank speaks to it through its `Link`.
"""
