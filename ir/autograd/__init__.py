"""Backward traces: torch's own formulas run on stand-ins, and a minimum cut decides what forward saves."""
