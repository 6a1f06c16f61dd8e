"""Evaluate a trace's guards: one by one while it is new, and in C once it is in use."""
