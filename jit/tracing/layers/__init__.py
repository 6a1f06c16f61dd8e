"""Interpret one of a model's equal layers, and repeat what it did for the others."""
