"""What the tracer does in place of calling a function of a library."""
