"""Interpret a call once, and make a prologue of guards, a computation and an epilogue of effects."""
