"""The executor that compiles fused kernels for the CPU with the system's C compiler."""

from sferic.executors.c.executor import CExecutor

__all__ = ["CExecutor"]
