"""CUDA graphs: capture all the launches of a trace once, and replay them with a single call."""

from sferic.runtime.graphs.runner import GraphedTrace

__all__ = ["GraphedTrace"]
