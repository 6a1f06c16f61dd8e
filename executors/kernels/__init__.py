"""Plan regions of prims as loops. The C and Triton executors print the same kernels."""
