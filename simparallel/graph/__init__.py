"""The intermediate representation: operators on tensors of global shape."""

from simparallel.graph.ir import Adjoint, Graph, Leaf, Node, Result, Spec, Value, Variable, current
from simparallel.graph.rule import Blocks, Rule, Window, letters

__all__ = [
    "Adjoint",
    "Blocks",
    "Graph",
    "Leaf",
    "Node",
    "Result",
    "Rule",
    "Spec",
    "Value",
    "Variable",
    "Window",
    "current",
    "letters",
]
