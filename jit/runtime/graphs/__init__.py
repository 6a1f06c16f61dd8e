"""CUDA graphs: capture all the launches of a trace once, and replay them with a single call."""

from sferic.runtime.graphs.program import GraphedProgram

__all__ = ["GraphedProgram"]
