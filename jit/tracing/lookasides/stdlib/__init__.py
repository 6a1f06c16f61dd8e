"""Lookasides for Python's standard library and for NumPy."""
