"""A bytecode interpreter for CPython, with real objects on its stack and real exceptions."""
