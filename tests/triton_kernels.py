"""Look into the Triton kernels that a jitted function has run."""

import sferic


def launchers(jitted):
    traces = [*sferic.last_traces(jitted)[-1:], *sferic.last_backward_traces(jitted)[-1:]]
    symbols = [bound.sym for trace in traces for bound in trace.bound_symbols if bound.sym.executor]
    return [symbol.fn for symbol in symbols if symbol.executor.name == "triton"]


def schedules(jitted):
    return " ".join(function.schedule for launcher in launchers(jitted) for function in launcher.functions)


def each_candidate(jitted):
    """Makes the kernels run with their first blocks, then their second, and so on."""
    for turn in range(max(len(f.candidates) for launcher in launchers(jitted) for f in launcher.functions)):
        for launcher in launchers(jitted):
            for function, variable in launcher.variables.items():
                launcher.namespace[variable].use(function.candidates[turn % len(function.candidates)])
        yield
