"""The executor that generates fused Triton kernels. Triton itself is imported on first use."""

from sferic.executors.triton.executor import TritonExecutor

__all__ = ["TritonExecutor"]
