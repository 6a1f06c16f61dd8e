"""Every reason for which Sferic gives up on a trace, with its category, its sentence and a hint.

A sentence names what the user wrote, and has a `{}` for each detail. After a change here, run
`tools/list_reasons.py`, which rewrites the list in docs/limits.md.
"""

from __future__ import annotations

import enum
from collections.abc import Callable


class Category(enum.Enum):
    HOST = "Code that has to run as it is"
    STATE = "Python state that cannot be guarded or rebuilt"
    TENSOR = "Tensors and operators"
    AUTOGRAD = "Autograd"
    MODE = "Modes"
    THREADS = "Threads"
    DISTRIBUTED = "Many devices"
    LIMIT = "Sferic's own limits"


def _rows_of(category: Category) -> Callable[[str, str], tuple[Category, str, str]]:
    return lambda sentence, hint: (category, sentence, hint)


_host, _state, _tensor, _autograd, _mode, _threads, _distributed, _limit = map(_rows_of, Category)

_OUTSIDE = "Do that before or after the jitted call."
_PASS_IT_IN = "Make it before the call, and pass it in."
_USE_WITH = "Use it in a `with` statement inside the call."
_PLAIN_VALUES = "Pass tensors, numbers and strings."
_NEW_TENSOR = "Use the operator that returns a new tensor."
_BACKWARD_AFTER = "Return the loss, and run the backward pass after the call."
_JIT_LESS = "Jit a part of the function that does not do this."
_MAKE_DENSE = "Convert it to an ordinary dense tensor outside the call."
_MAKE_A_TENSOR = "Convert the array to a tensor before the call."
_LOCK_AROUND = "Take the lock around the jitted call."
_RETURN_IT = "Return the value, and use it after the call."
_CLONE = "Use `clone`."
_PLAIN_TENSORS = "Pass its plain tensors instead."
_LEAVE_MODE = "Make the call outside the mode."
_SMALLER_PARTS = "Jit smaller parts, such as the body of a loop."


class Reason(enum.Enum):
    def __init__(self, category: Category, sentence: str, hint: str) -> None:
        self.category, self.sentence, self.hint = category, sentence, hint

    FORMATS_TENSOR = _host(
        "`{}` formats a tensor's values, and the call needs that text at once",
        "Only return, store, print or log the text.",
    )
    HANDS_OUT_MEMORY = _host("`{}` hands out a tensor's memory", _RETURN_IT)
    LIBRARY_FUNCTION = _host(
        "{} is not traced", "Use it outside the jitted function, or jit only the parts before and after it."
    )
    NOT_OPERATORS = _host("`{}` does something other than run tensor operators", _OUTSIDE)
    COMPILED_TRITON_KERNEL = _host("`{}` of a compiled Triton kernel is read", _OUTSIDE)
    TRITON_WARMUP = _host("the Triton kernel {} is compiled without a launch", _OUTSIDE)
    CLOCK_UNTRACEABLE = _host("a clock is read in the backward pass, or in a loop that waits", _OUTSIDE)
    CLOCK_FORMATTED = _host(
        "the reading of a clock cannot stay symbolic, as when its text is looked into", _RETURN_IT
    )
    ODD_DRAW = _host(
        "`{}` is called in the backward pass, or is given more than numbers",
        "Draw before the call, and pass the result in.",
    )
    DRAW_FORMATTED = _host(
        "a float that differs on each call cannot stay symbolic, as when its text is looked into", _RETURN_IT
    )
    ODD_SEED = _host("a random generator is seeded with something other than a number or a string", _OUTSIDE)
    NUMPY_GENERATOR = _host("`{}` is called on one of NumPy's random generators", _OUTSIDE)
    NUMPY_DRAW = _host(
        "`{}` draws with NumPy in a way that a trace cannot follow", "Draw with torch, or before the call."
    )
    NUMPY_CALLBACK = _host("NumPy's `{}` is given a function", _OUTSIDE)
    CYCLE_PRINTED = _host("a container that holds itself is printed or logged", _OUTSIDE)
    PRINT_TARGET = _host(
        "`print` writes to an object made during the call", "Build the text with `str.join` or an f-string."
    )
    STACK_LOGGED = _host("an exception or the stack is logged", _OUTSIDE)
    C_FUNCTION = _host(
        "{} is written in C, and may have effects or differ from call to call",
        "Call it outside the jitted function, or give it a stand-in with `sferic.register_lookaside`.",
    )
    C_CHANGES_OBJECT = _host("{} changes an object from outside the call", _OUTSIDE)
    C_METHOD = _host("{} is called on an object from outside the call", _OUTSIDE)
    QUERY_OF_NEW_OBJECT = _host("{} is called with an object made during the call", _PASS_IT_IN)
    PRINTED_TENSOR_CHANGED = _host(
        "a tensor that Sferic cannot copy is printed or logged, and changed in place afterwards",
        "Print a `clone` of it.",
    )
    C_CALLS_BACK = _host(
        "a function written in C calls `{}`", "Convert the object to a list or a number first."
    )

    UNCATCHABLE = _state("the program raises {}", _OUTSIDE)
    OUTLIVES = _state("{} is made during the call and outlives it", _PASS_IT_IN)
    UNGUARDABLE = _state(
        "a {} from outside the call has state that cannot be guarded",
        "Read what you need from it before the call, and pass that in.",
    )
    METHOD_WITH_EFFECTS = _state(
        "`{}.{}` has effects, and C may call it", "Call the method yourself, and pass its result on."
    )
    SPECIAL_ATTRIBUTE = _state("`{}` of an object from outside the call is replaced", _OUTSIDE)
    CONTEXT_VARIABLE = _state(
        "a context variable is reset out of order", "Reset its tokens in the reverse order of setting them."
    )
    COPIED = _state("a {} is copied or pickled", _OUTSIDE)
    ODD_COUNTER = _state(
        "{} counts with something other than ints and floats",
        "Take the next value before the call, and pass it in.",
    )
    ITERATED_LIST_CHANGED = _state(
        "a list is changed while an iterator from outside the call walks it",
        "Pass the list in place of its iterator.",
    )
    GENERIC_FUNCTION_MADE = _state(
        "a generic function is made during the call", "Define it outside the call."
    )
    CACHED_FUNCTION_MADE = _state("a cached function is made during the call", "Define it outside the call.")
    CACHE_KEEPS_NOTHING = _state(
        "a cached function does not keep its result", "Give it a `maxsize` above 0, or remove the cache."
    )
    ARRAY_VIEW = _state("Python has made a view of an array from outside the call", _MAKE_A_TENSOR)
    LARGE_ARRAY = _state(
        "NumPy is given an array from outside the call that is large, or holds objects", _MAKE_A_TENSOR
    )
    SHARED_ARRAY = _state(
        "an array that shares its memory, or holds objects, becomes a tensor or outlives the call",
        "Copy the array first.",
    )
    ARRAY_CHANGED = _state("an array from outside the call is changed", _MAKE_A_TENSOR)
    SHARED_ARRAY_CHANGED = _state(
        "an array or the tensor that shares its memory is changed",
        "Use `torch.tensor`, which copies the array.",
    )
    ARRAYS_TENSOR_CHANGED = _state(
        "a tensor is changed that shares its memory with an array that the call reads",
        "Read the tensor in place of the array.",
    )
    WEAK_CALLBACK = _state(
        "a weak reference's callback runs during the call", "Keep the object alive until the call has ended."
    )
    CLASS_HOOK = _state("making a class calls {}", "Define the class outside the call.")
    LAZY_MODULE = _state(
        "a {} makes its parameters after a random draw or an effect, or is given more than plain tensors",
        "Call the model once before you jit it.",
    )
    PARAMETER_OUTLIVES = _state("a Parameter is made during the call and outlives it", _PASS_IT_IN)
    UNKNOWN_TENSOR = _state("a tensor comes from code that the tracer cannot see into", _PASS_IT_IN)
    FINALIZER = _state("{} has a finalizer, which would run while tracing", _PASS_IT_IN)
    CHANGES_BY_ITSELF = _state(
        "something that the call reads changes by itself: {}", "Read it before the call, and pass it in."
    )

    CHECKER_RAISED = _tensor(
        "an executor's checker raised on symbolic sizes: {}",
        "Let the checker compare sizes, and do nothing else with them.",
    )
    NOT_STRIDED = _tensor("{} makes a tensor that is not strided", _MAKE_DENSE)
    ODD_OPERAND = _tensor("an operator takes a {}", _PLAIN_VALUES)
    INPUT_RESHAPED = _tensor("the call changes the shape of an input in place", _NEW_TENSOR)
    NOT_ONLY_TENSORS = _tensor("{} returns something other than tensors", "Make the operator return tensors.")
    UNSTEADY_SHAPE = _tensor(
        "a shape that depends on data came out differently in a generated kernel",
        "Compute the mask with the torch executor alone, or outside the call.",
    )
    SHAPE_WITHOUT_VALUES = _tensor(
        "the shape that {} returns depends on values, which are not known here",
        "Use an operator with a fixed shape, such as `torch.where`.",
    )
    NO_FAKE = _tensor("{} has no fake implementation", "Give it one with torch.library.register_fake.")
    RESIZED = _tensor("{} resizes a tensor in place", _NEW_TENSOR)
    TRACKED_INPUT_RESHAPED = _tensor(
        "the call changes the shape of an input that needs gradients", _NEW_TENSOR
    )
    LIST_OF_TENSORS = _tensor("`{}` reads a list of tensors number by number", "`torch.stack` can be traced.")
    CUDNN_RECURRENT = _tensor(
        "cuDNN runs `{}` with dropout or under autocast",
        "Put `nn.Dropout` between single layers, and cast the module itself.",
    )
    OPAQUE_CALL = _tensor(
        "`{}` on a sparse, quantized or nested tensor writes, is custom, or meets a subclass or torch.func",
        _OUTSIDE,
    )
    OPAQUE_MEMORY_WRITTEN = _tensor(
        "a tensor is changed that shares its memory with a sparse, quantized or nested one", _CLONE
    )
    TENSOR_ATTRIBUTE = _tensor("a tensor's `{}` is changed in place", _OUTSIDE)
    TRACKED_DATA_RESHAPED = _tensor(
        "a tensor that needs gradients is given `data` of another shape, dtype or device", _OUTSIDE
    )
    INPUT_RESHAPED_BY = _tensor("{} changes the shape of an input in place", _NEW_TENSOR)
    VALUE_UNKNOWN = _tensor(
        "a tensor's value is needed where none is known: in a backward pass, on proxies, or under torch.func",
        "Use `torch.where` in place of a branch.",
    )
    MEMORY_REPLACED = _tensor("`{}` changes which memory a tensor uses", "Use `copy_`, or make a new tensor.")
    MEMORY_GROWN = _tensor(
        "`{}` moves a tensor's data to a larger block of memory", "Make a new tensor of the larger size."
    )
    ODD_INPUT = _tensor(
        "a sparse, nested or quantized tensor is in a subclass, in an export or under torch.func", _MAKE_DENSE
    )
    SUBCLASS_PROTOCOL = _tensor(
        "the tensor subclass {} lacks {}", "Define what it lacks, so that its inner tensors can be found."
    )
    NEEDS_INTERPRETER = _tensor("{} cannot be recorded without the interpreter", "Use `sferic.jit`.")
    NOT_EXPORTED = _tensor("{} cannot be part of an export", "Do that before or after the exported call.")
    WRAPPER_OPTION = _tensor(
        "the tensor subclass {} is made with `{}`", "Make the wrapper without that option."
    )
    TRITON_GRID = _tensor(
        "the grid of the Triton kernel {} holds a tensor", "Compute the grid from sizes and numbers."
    )
    TRITON_ARGUMENT = _tensor("the Triton kernel {} is given a {}", _PLAIN_VALUES)
    SHARED_TENSORS_COPIED = _tensor("tensors that share memory are deep-copied together", _CLONE)
    SHARED_INPUTS_COPIED = _tensor("inputs that share memory are deep-copied", _CLONE)
    ODD_TENSOR_COPIED = _tensor(
        "a tensor subclass, or an expanded or conjugated view, is deep-copied", _CLONE
    )
    SUBCLASS_AROUND_MEMORY = _tensor("a {} is made around another tensor's memory", _PASS_IT_IN)
    NATIVE_SIZE_LEAVES = _tensor(
        "a {} leaves the call", "Return the tensor, and read its shape after the call."
    )
    TENSOR_IN_METADATA = _tensor(
        "a tensor subclass keeps a tensor inside a {}", "List that tensor in `__tensor_flatten__`."
    )
    NOT_PER_ELEMENT = _tensor(
        "flex attention's `{}` {}",
        "Use pointwise operators, and give a captured tensor one index for each of its dimensions.",
    )
    CONTROL_FLOW = _tensor(
        "a body of torch.cond, while_loop, scan or map {}", "Do that outside the body, or use Python's `if`."
    )
    FLEX_ATTENTION_HANDLED = _tensor(
        "flex attention is given a tensor subclass, or runs under a torch function mode",
        "Pass plain tensors, and call it outside the mode.",
    )
    ODD_ARGUMENT = _tensor("`{}` is given a {}", _PLAIN_VALUES)
    USERS_ERROR = _tensor(
        "an executor or a subclass has raised: {}", "Mend it, since running eagerly would hide the mistake."
    )
    FROZEN_MEMORY_WRITTEN = _tensor(
        "it writes to a tensor that shares memory with a frozen one", "Pass a copy, or leave out frozen=True."
    )
    ERROR_HANDLED = _tensor(
        "{}, and the function handled that", "Check the values before the operator gets them."
    )

    FUNCTION_IN_KERNEL = _autograd(
        "an operator's own kernel applies {}, where the tracer cannot follow",
        "Apply the function in your own code, or give the operator a gradient with `register_autograd`.",
    )
    APPLY_KEYWORDS = _autograd("{}.apply is given keywords", "Pass its arguments by position.")
    GRADIENT_DTYPES = _autograd("{} chooses the dtypes of its gradients", _JIT_LESS)
    OBJECT_IN_CTX = _autograd(
        "a backward that cannot be traced gets an object other than a tensor or a number from ctx",
        "Keep only tensors and numbers in `ctx`.",
    )
    SUBCLASS_IN_OPAQUE_BACKWARD = _autograd(
        "a backward that cannot be traced is given a tensor subclass", _PLAIN_TENSORS
    )
    TRANSFORMED_GRADIENT = _autograd(
        "the gradient cannot be traced after the transforms: {}",
        "Make the new lines with sferic.ir.rewrite, so that they keep the results of the old ones.",
    )
    BACKWARD_RAISED = _autograd(
        "tracing the backward pass raised {}: {}", "Check that the backward pass works in eager."
    )
    OPAQUE_GRADIENT = _autograd(
        "a gradient is sparse or nested, or needs a graph through such tensors or a packed sequence",
        _BACKWARD_AFTER,
    )
    UNKNOWN_SHARED_GRADIENT = _autograd(
        "results share a {} whose gradient is not known",
        "Return one of them, and make the others after the call.",
    )
    CLASS_INITIALIZED_AGAIN = _autograd(
        "the class {} is initialized again", "Define the class once, outside the call."
    )
    HOOK_REMOVED = _autograd(
        "a hook on a tensor is removed by the call that registered it",
        "Return the handle, and remove the hook after the call.",
    )
    INNER_BACKWARD_NEW_HOOK = _autograd(
        "a backward pass inside the call would run a hook that the call has registered", _BACKWARD_AFTER
    )
    INNER_BACKWARD_FREED = _autograd(
        "a backward pass inside the call runs through a graph that an earlier one has freed",
        "Pass `retain_graph=True` to the earlier one.",
    )
    GRAD_OPTIONS = _autograd("torch.autograd.grad is given {}", _BACKWARD_AFTER)
    GRAD_BEYOND_CALL = _autograd(
        "torch.autograd.grad may have to go on through operations from before the call",
        "Detach the inputs, or take the gradient after the call.",
    )
    INNER_BACKWARD_INPUT_HOOK = _autograd(
        "a backward pass inside the call would run a hook on an input", _BACKWARD_AFTER
    )
    BACKWARD_OPTIONS = _autograd(
        "`backward` is given create_graph or inputs", "torch.autograd.grad can be traced."
    )
    BACKWARD_BEYOND_CALL = _autograd(
        "`backward` goes on through operations from before the call", _BACKWARD_AFTER
    )
    CHECKPOINT_CONTEXT = _autograd(
        "a checkpoint's context_fn gives contexts other than selective ones",
        "Enter the context inside the checkpointed function.",
    )
    CHECKPOINT_RESULT_WRITTEN = _autograd(
        "a result that a selective checkpoint saves is changed in place", _NEW_TENSOR
    )
    CHECKPOINT_UNDER_HOOKS = _autograd(
        "a checkpoint is inside `saved_tensors_hooks`", "Put the hooks around the jitted call."
    )
    CHECKPOINT_EFFECTS = _autograd(
        "a checkpointed function has effects, which eager repeats in the backward pass",
        "Move the effects out of the checkpointed function.",
    )
    HOOKED_SUBCLASS = _autograd(
        "a module with a backward hook takes or gives a tensor subclass",
        "Register the hook on a tensor instead.",
    )
    BRANCH_AFTER_TRACKED_WRITE = _autograd(
        "a branch follows a write to an input that autograd has recorded",
        "Write to a `clone` of the input, or branch first.",
    )
    TRACKED_INPUT_CHANGED = _autograd(
        "autograd records a write to an input that is a subclass, shares memory with another input, "
        "or is a view with hooks",
        "Write to a `clone` of the input.",
    )
    HANDLER_EFFECTS = _autograd(
        "a subclass's handler or an unpack hook changes a Python object in the backward pass",
        "Keep it free of effects.",
    )
    HOOKED_TENSOR_CHANGED = _autograd(
        "a tensor is changed in place after a hook was registered on it", _NEW_TENSOR
    )
    NO_SECOND_RUN = _autograd(
        "the call has {}, and could not be run again for a backward pass with `create_graph=True`",
        "If first derivatives are all that you need, `strict=True` compiles it.",
    )
    USES_GRAPH = _autograd("`{}` uses autograd's graph directly", _OUTSIDE)
    UNTRACEABLE_BACKWARD = _autograd(
        "the backward of {} cannot be traced",
        "It runs as it is. To have it fused, keep it free of effects and of branches on values.",
    )

    DISPATCH_MODE = _mode("a torch dispatch mode is active, and must see every operator", _LEAVE_MODE)
    UNDER_TRANSFORM = _mode(
        "the call is inside forward_ad.dual_level, torch.func.functionalize or torch.jit.trace",
        "Call the original function there.",
    )
    AROUND_FUNCTORCH = _mode(
        "the call is inside a transform of torch.func, and {}", "Put `sferic.jit` around the transform."
    )
    INSIDE_FUNCTORCH = _mode("`{}` is used inside a transform of torch.func", "Use it around the transform.")
    LEAVES_FUNCTORCH = _mode(
        "a tensor from inside torch.func gets a hook, or outlives the call as in the function from `vjp`",
        "Return it from the transformed function, and call the function from `vjp` inside the jitted one.",
    )
    MODE_LEFT_OPEN = _mode("one of torch's modes is entered and not left", _USE_WITH)
    FUNCTION_MODE_OFF = _mode("a torch function mode is active, and turned off", _LEAVE_MODE)
    FUNCTION_MODE_UNPAIRED = _mode(
        "a torch function mode is entered and not left, or left and not entered", _USE_WITH
    )
    MODE_STACK_READ = _mode(
        "the stack of torch function modes is read while a default device is set", _LEAVE_MODE
    )
    FUNCTION_MODE_UNSEEN = _mode(
        "a torch function mode is left that the tracer has not seen entered", _USE_WITH
    )
    TORCH_FUNCTION_OFF = _mode("`__torch_function__` is turned off while a mode is active", _LEAVE_MODE)
    GUARD_OBJECT = _mode("one of torch's guard objects is used outside a `with` statement", _USE_WITH)
    DISPATCH_OFF = _mode(
        "an operator is given a tensor subclass while `__torch_dispatch__` is turned off", _PLAIN_TENSORS
    )
    WARNINGS_LEFT_OPEN = _mode("`catch_warnings` is entered and not left", _USE_WITH)
    WARNINGS_RECORDED = _mode(
        "`catch_warnings` records warnings, or comes from outside the call",
        "Put `catch_warnings` around the jitted call.",
    )
    WARNINGS_UNPAIRED = _mode(
        "`catch_warnings` is left by another call than the one that entered it", _USE_WITH
    )
    WARNINGS_ARE_ERRORS = _mode(
        "warnings are turned into errors, and an operator's own would be missed",
        "Put `catch_warnings` around the jitted call.",
    )

    LOCK_BUSY = _threads("another thread holds a lock that the call takes", _LOCK_AROUND)
    WAITS = _threads("the call waits for another thread", _OUTSIDE)
    LOCK_KEPT = _threads("a lock is acquired and not released", _USE_WITH)
    LOCK_TRIED = _threads("the call goes on without a lock if another thread has it", _LOCK_AROUND)
    LOCK_RELEASED = _threads("a lock is released that the call has not acquired", _USE_WITH)
    LOCK_ASKED = _threads("the call asks whether another thread has a lock", _OUTSIDE)
    SELF_WAIT = _threads(
        "{} would wait for ever for `{}`, which Sferic holds for the whole of a call that takes it",
        "Make it a threading.RLock.",
    )

    BLOCKING_TRANSFER = _distributed("{} is called", "torch.distributed's `isend` and `irecv` can be traced.")
    RANDOM_DTENSOR = _distributed("{} draws random numbers for a DTensor on an accelerator", _PASS_IT_IN)
    UNREDUCED_LOOKUP = _distributed(
        "the result of a lookup in a sharded DTensor enters or leaves the call before it is reduced",
        "Redistribute it in the call that makes it.",
    )
    INPUT_PLACEMENTS = _distributed("{} changes the placements of an input", _NEW_TENSOR)
    WORK_OUTLIVES = _distributed(
        "the Work of a collective is made during the call and outlives it", "Wait for it inside the call."
    )
    MESH_MADE = _distributed("a DeviceMesh is made during the call", _PASS_IT_IN)
    FSDP_HOOKS = _distributed(
        "FSDP's hooks must run between traces",
        "To keep them there, jit each sharded module rather than their parent.",
    )
    MESH_METHOD = _distributed("a mesh's `{}` is called", "Do that before or after the jitted call.")
    PYTHON_GROUP = _distributed(
        "the process group {} is written in Python", "Use one of torch's own back ends."
    )
    COLLECTIVE_ARGUMENT = _distributed("`{}` is given a {}", _PLAIN_VALUES)
    COLLECTIVE_OF_SUBCLASS = _distributed("`{}` is given a tensor subclass", _PLAIN_TENSORS)
    COALESCING = _distributed("collectives are being coalesced", _OUTSIDE)
    WAIT_WITH_TIMEOUT = _distributed(
        "a collective is awaited with a timeout", "Set the timeout on the process group."
    )
    BATCHED_TRANSFERS = _distributed(
        "`batch_isend_irecv` coalesces its transfers on this device", "Call `isend` and `irecv` one by one."
    )
    DDP = _distributed(
        "DistributedDataParallel must run between traces", "To keep it there, jit the module that it wraps."
    )

    TOO_MANY_OPERATIONS = _limit("the trace has more than {} operations", _SMALLER_PARTS)
    TOO_MANY_VALUE_GUARDS = _limit(
        "the trace depends on more than {} values of tensors",
        "Use `torch.where` in place of branches, or jit smaller parts.",
    )
    UNKNOWN_OPCODE = _limit(
        "the interpreter has no handler for the opcode {}", "Please report it, with your version of Python."
    )
    NEEDS_CONCRETE = _limit(
        "{} at {} cannot take symbolic numbers",
        "Pad to a few fixed sizes, so that the call compiles less often.",
    )
    PYTHON_VERSION = _limit(
        "Sferic's interpreter knows CPython {}, and this is {}", "Use one of those, or a newer Sferic."
    )
    TORCH_VERSION = _limit(
        "Sferic needs `{}`, which torch {} lacks", "Use an older torch, or a newer Sferic."
    )
    COMPILING_STOPPED = _limit(
        "no trace fits the call, and compiling is switched off",
        "Make such a call before `sferic.set_compiling(False)`.",
    )
    LOOP_CUT = _limit(
        "after a loop was cut, {}",
        "That holds for the rest of this call only. Later calls unroll their loops.",
    )
    KEEPS_MISSING = _limit(
        "it was traced again in {} calls, for one reason; the last time, {}",
        "Pass what changes as a tensor or a number, or raise `recompile_limit`.",
    )
    TOO_MANY_TRACES = _limit(
        "the function was traced {} times, which is the limit; the last time, {}",
        "`sferic.explain` says what changed each time.",
    )
