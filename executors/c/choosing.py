"""Choose between our templates and torch's libraries: by the processor's instructions, and by measuring.

Matrix units such as AMX leave any loop over vectors far behind, and only a library reaches them. So each
dtype is timed once on each machine, when it is first used, and the verdict is kept with the kernels.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from sferic.executors.c import sanitizer
from sferic.executors.c.compiler import Compiler
from sferic.executors.c.steps import Words
from sferic.executors.c.templates import MOST_DOT_ROWS, Template
from sferic.executors.kernels import choices
from sferic.ir.sizes import hint, is_one, surely

# The compiler must have one of these macros.
_INSTRUCTIONS = {
    torch.float32: ("__FMA__", "__aarch64__"),
    torch.bfloat16: ("__FMA__", "__aarch64__"),
    torch.float16: ("__F16C__", "__aarch64__"),
    torch.int8: ("__AVX512VNNI__", "__AVXVNNI__"),
    torch.uint8: ("__AVX512VNNI__", "__AVXVNNI__"),  # times int8
}

# In multiplications. Below the first, calling a library costs about as much as its work.
_MOST_SMALL_WORK, LEAST_LARGE_WORK = 2**19, 2**22
_MOST_SCALAR_WORK = 2**15  # of a small product whose sums fill no vector
LEAST_CONVOLUTION_WORK = 2**20  # of all those in a trace, and
FEWEST_SMALL = 16  # small products in one, to be worth the time that their kernels take to build
_FEWEST_COLUMNS, _ROWS_PER_WEIGHT = 16, 8  # reading a weight takes as long as multiplying it by so many rows
_SHORTEST_SUM, _VECTOR_BYTES = 24, 64

_TRIAL_SIZES, _TURNS = (192, 512, 512), 7
_LEAST_LEAD = 1.5  # of a library, which fuses nothing, and whose time on a busy machine is as noisy as ours

_verdicts: dict[Path, bool] = {}  # by their records, which a process reads once


def chosen_among(
    candidates: list[Any], find_compiler: Callable[[], Compiler], is_repeated: bool
) -> list[Any]:
    """Those of a trace's products and convolutions on which a template beats torch's library."""
    convolutions = [each for each in candidates if each.convolution]
    products = [each for each in candidates if not each.convolution]
    large = [each for each in products if _suits(each) and hint(_work(each)) >= LEAST_LARGE_WORK]
    if sum(hint(_work(each)) for each in convolutions) >= LEAST_CONVOLUTION_WORK:
        large += convolutions
    fewest = 1 if is_repeated else FEWEST_SMALL
    if not large and len(products) < fewest:
        return []
    compiler = find_compiler()
    wins = functools.cache(functools.partial(_wins, compiler))

    def is_faster(each: Any) -> bool:
        is_streaming = surely(each.rows, "<=", _ROWS_PER_WEIGHT)  # and so no matrix unit can help
        is_depthwise = each.convolution and each.convolution.is_depthwise
        return _is_able(compiler, each.dtype) and (is_streaming or is_depthwise or wins(each.dtype))

    def is_small(each: Any) -> bool:
        is_scalar = _takes_dots(each) and hint(each.length) * each.dtype.itemsize < _VECTOR_BYTES
        most = _MOST_SCALAR_WORK if is_scalar else _MOST_SMALL_WORK
        return surely(each.batches * each.rows * each.columns * each.length, "<=", most)

    many = [each for each in products if is_small(each) or (_suits(each) and is_faster(each))]
    return [*filter(is_faster, large), *(many if len(many) >= fewest else [])]


def _work(each: Any) -> Any:
    return each.batches * (each.rows + _ROWS_PER_WEIGHT) * each.columns * each.length


def _suits(each: Any) -> bool:
    """Whether the sums are long enough to pay for what the template spends on each of them."""
    length, columns = hint(each.length), hint(each.columns)
    if _takes_dots(each):  # each sum ends by adding up the lanes of a vector
        rows = min(hint(each.rows), MOST_DOT_ROWS)
        is_long = length * each.dtype.itemsize >= 1.5 * _VECTOR_BYTES * (1 + rows / MOST_DOT_ROWS)
    else:
        is_long = length >= _SHORTEST_SUM or (each.dtype is torch.float32 and columns >= 4 * _FEWEST_COLUMNS)
    return is_long and columns >= _FEWEST_COLUMNS


def _takes_dots(each: Any) -> bool:
    x, weight = each.operator.args[-2:]
    return is_one(x.strides[-1]) and is_one(weight.strides[-2]) and not surely(each.rows, ">", MOST_DOT_ROWS)


def _is_able(compiler: Compiler, dtype: torch.dtype) -> bool:
    return any(macro in compiler.identity for macro in _INSTRUCTIONS[dtype])


def multiplies_bytes(compiler: Compiler) -> bool:
    """Whether it has the instructions for quantized.h. Its widest vectors must take bytes too."""
    return ("__AVX512BW__" if "__AVX512F__" in compiler.identity else "__AVX2__") in compiler.identity


def _wins(compiler: Compiler, dtype: torch.dtype) -> bool:
    verdict = None if _is_fixed() else _verdict(compiler, dtype)
    if verdict is None:
        return dtype is torch.float32 or "__AMX_TILE__" not in compiler.identity
    return verdict


def _is_fixed() -> bool:
    return not choices.may_measure() or sanitizer.is_on()


def trials_for(templates: Iterable[Template], compiler: Compiler) -> list[Template]:
    """What is yet to be timed, now that these are in use. It is built along with them, which saves a wait."""
    dtypes = dict.fromkeys(template.dtype for template in templates if template.has_rivals)
    unknown = [] if _is_fixed() else [dtype for dtype in dtypes if _verdict(compiler, dtype) is None]
    return [*map(_trial, unknown)]


def is_confirmed(trial: Template, library: ctypes.CDLL, compiler: Compiler) -> bool:
    """Time it, and keep the verdict."""
    ours, theirs = _seconds(library, trial.dtype)
    record = _record(compiler, trial.dtype)
    _verdicts[record] = is_ours = ours < _LEAST_LEAD * theirs
    choices.remember(record, b"template" if is_ours else b"library")
    return is_ours


def _trial(dtype: torch.dtype) -> Template:
    return Template(dtype, ("MANY_ROWS",))


def _record(compiler: Compiler, dtype: torch.dtype) -> Path:
    return choices.record_for("c", compiler, _trial(dtype).source, torch.__version__)


def _verdict(compiler: Compiler, dtype: torch.dtype) -> bool | None:
    if (record := _record(compiler, dtype)) not in _verdicts:
        with contextlib.suppress(KeyError):  # a record that is missing or damaged says nothing
            _verdicts[record] = {b"template": True, b"library": False}[choices.recall(record) or b""]
    return _verdicts.get(record)


def _seconds(library: ctypes.CDLL, dtype: torch.dtype) -> tuple[float, float]:
    """The best times of the template and of torch for one linear layer."""
    rows, columns, length = _TRIAL_SIZES
    x = torch.ones(rows, length, dtype=dtype, device="cpu")
    weight = torch.ones(columns, length, dtype=dtype if dtype.is_floating_point else torch.int8, device="cpu")
    factors = [x.data_ptr(), weight.data_ptr(), 0, 0]
    strides = [0, length, 1, 0, 1, length]
    problem = Words([0, 0, 0, *factors, 1, 1, rows, columns, length, *strides, *[0] * 25])
    multiply = torch.ops.aten.mm if dtype.is_floating_point else torch.ops.aten._int_mm

    def timed(fn: Callable[..., Any], *args: Any) -> float:
        start = time.perf_counter()
        fn(*args)
        return time.perf_counter() - start

    threads = torch.get_num_threads()
    with torch.autocast("cpu", enabled=False):
        turns = [
            (timed(library.multiply, problem, threads), timed(multiply, x, weight.t())) for _ in range(_TURNS)
        ]
    return min(ours for ours, _ in turns), min(theirs for _, theirs in turns)
