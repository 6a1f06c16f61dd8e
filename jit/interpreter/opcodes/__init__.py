"""One small function for each opcode. Importing a module of them registers them."""

from sferic.interpreter.opcodes import calls, control, data, exceptions, patterns, variables
from sferic.interpreter.opcodes.table import HANDLERS

__all__ = ["HANDLERS", "calls", "control", "data", "exceptions", "patterns", "variables"]
