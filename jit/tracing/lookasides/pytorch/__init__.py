"""Lookasides for torch and Triton."""
