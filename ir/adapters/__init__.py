"""Subclasses whose handlers run as they are, and not in the interpreter. `interface.py` says how."""
