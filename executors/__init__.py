"""Executors claim the operations of a trace and run them."""

from sferic.executors.api import Executor, ExecutorUnavailableError, FusionExecutor, OperatorExecutor, Region
from sferic.executors.registry import default_executors, register_executor

__all__ = [
    "Executor",
    "ExecutorUnavailableError",
    "FusionExecutor",
    "OperatorExecutor",
    "Region",
    "default_executors",
    "register_executor",
]
