"""MindSpore's names and signatures, traced into the graph."""
