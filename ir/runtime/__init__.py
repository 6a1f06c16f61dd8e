"""What a trace calls while it runs."""
