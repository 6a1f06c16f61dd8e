"""Interpret a call once, and make a prologue of guards, a computation and an epilogue of effects."""

# Importing a module of lookasides registers them. Rules that apply to one callee are asked in this order.
from sferic.tracing import natives  # noqa: F401
from sferic.tracing.lookasides.pytorch import (  # noqa: F401
    autograd,
    calls,
    checkpoints,
    constructors,
    control_flow,
    cuda,
    distributed,
    flex_attention,
    functorch,
    hook_ids,
    host_copies,
    inference_mode,
    jagged,
    lazy_modules,
    misc,
    module_hooks,
    number_lists,
    optimizers,
    resizing,
    schemas,
    seeds,
    subclasses,
    switches,
)
from sferic.tracing.lookasides.stdlib import (  # noqa: F401
    clocks,
    context_variables,
    copying,
    generators,
    library,
    locks,
    numbers,
    numpy_arrays,
    output,
    texts,
    warnings,
    weak_references,
)
