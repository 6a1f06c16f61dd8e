"""One launch: the source of a Triton function, what it takes, and the block sizes worth trying."""

from __future__ import annotations

import dataclasses
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from sferic.executors.toolkit import define_function
from sferic.executors.triton.expressions import TYPES
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import Size, Symbolic

CONSTANTS = ("XBLOCK", "RBLOCK", "STAGES", "INDEX")

# With a larger extent, the idle lanes of a last block could count past 32 bits.
MOST_NARROW_EXTENT = 2**31 - 2**20

# Triton's interpreter patches the language for the whole process while it runs, so nothing may compile then.
language_lock: Any = threading.RLock()
if hasattr(os, "register_at_fork"):  # the thread that holds it does not exist in a child
    os.register_at_fork(after_in_child=language_lock._at_fork_reinit)


class Blocks(NamedTuple):
    """A function is right with any of these. They decide only its speed."""

    rows: int  # XBLOCK
    columns: int  # RBLOCK
    warps: int
    stages: int = 1  # of the pipeline that loads for later iterations of a loop


class Variant(NamedTuple):
    """What compiled code assumes about the arguments of a launch."""

    is_wide: bool  # offsets need 64 bits
    aligned: tuple[bool, ...]  # for each address and size, whether 16 divides it


@dataclasses.dataclass(frozen=True, eq=False)
class Function:
    """`def <schedule>(*tensors, *sizes, *values, XBLOCK, RBLOCK, STAGES, INDEX)`, over a flat grid."""

    schedule: str
    source: str
    tensors: dict[TensorProxy, str]
    sizes: dict[str, Size]  # by parameter: lengths, strides and offsets
    values: dict[str, Symbolic]  # by parameter: numbers that the kernel computes with
    programs: str  # an expression in the sizes, XBLOCK and RBLOCK
    extents: tuple[Size, ...]  # no counter or offset goes further than a block beyond the largest
    candidates: tuple[Blocks, ...]  # the likeliest first
    interpreter_blocks: Blocks
    likely_variant: Variant
    traffic: tuple[tuple[TensorProxy, int], ...]  # for each load and store, how many elements it moves
    writes: bool = False  # to a tensor that existed before, so that it must run exactly once
    tuned_as: Function | None = None  # one whose block sizes it takes, so as to give the same bits
    untimed_programs: int = 0  # tuning leaves out so many, which may write

    @property
    def blocks_to_try(self) -> list[Blocks]:
        """Smaller GPUs have too little shared memory for some blocks, and for deep pipelines."""
        return list(dict.fromkeys([*self.candidates, self.candidates[-1]._replace(stages=1)]))

    def define(self, library: Mapping[str, Any]) -> Callable[..., None]:
        """The Python function. Triton reads its source back through `linecache`."""
        return define_function(self.source, "triton", {**library, "__name__": __name__})

    def grid(self, blocks: Blocks) -> Callable[..., int]:
        """A function from the arguments of a launch to the number of its programs."""
        programs = self.programs.replace("XBLOCK", str(blocks.rows)).replace("RBLOCK", str(blocks.columns))
        return eval(f"lambda {', '.join(self.signature(False))}: {programs}")

    def signature(self, is_wide: bool) -> dict[str, str]:
        return {
            **{name: f"*{TYPES[tensor.dtype][1]}" for tensor, name in self.tensors.items()},
            **dict.fromkeys(self.sizes, "i64" if is_wide else "i32"),
            **{name: "fp64" if value.is_float else "i64" for name, value in self.values.items()},
        }
