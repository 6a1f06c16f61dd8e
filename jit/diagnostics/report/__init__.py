"""What `python -m sferic run` observes and reports."""
