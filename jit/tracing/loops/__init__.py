"""Keep a `for` loop in the trace as one line, whose body is compiled once."""
