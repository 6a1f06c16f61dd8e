"""Find patterns among the lines of a trace, and put other lines in their place."""
