"""A bytecode interpreter for CPython, with real objects on its stack and real exceptions."""

# Importing a module of lookasides registers them.
from sferic.interpreter.lookasides import builtins, classes, comparisons, frames, iteration  # noqa: F401
