"""Explicit graphs, and the Session that runs them. docs/graphs.md describes both."""

from simparallel.engine.building import Assign, Constant, Data, Graph, Variable
from simparallel.engine.session import Session

__all__ = ["Assign", "Constant", "Data", "Graph", "Session", "Variable"]
