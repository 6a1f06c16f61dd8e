"""Passes: functions from a trace to a new trace."""
