"""Who holds what, as integer arithmetic."""

from simparallel.layout.layout import SPLITS, Axes, Axis, Box, Layout, extent, part, ways
from simparallel.layout.redistribute import Move, Policy, redistribute
from simparallel.layout.routes import Piece, Route, lacking, routes

__all__ = [
    "SPLITS",
    "Axes",
    "Axis",
    "Box",
    "Layout",
    "Move",
    "Piece",
    "Policy",
    "Route",
    "extent",
    "lacking",
    "part",
    "redistribute",
    "routes",
    "ways",
]
