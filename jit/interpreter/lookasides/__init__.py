"""Functions of the language that the machine must interpret, since they call back into Python."""
