"""Print the work between attention's first product and its softmax as C functions over a block of scores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from sferic.executors.c import expressions
from sferic.executors.c.arrays import LocalArrays
from sferic.executors.c.nests import Body, NestEmitter
from sferic.executors.kernels.attention_problem import PRODUCT
from sferic.executors.kernels.form import Expr, Exprs, Kernel, Nest, reachable
from sferic.executors.kernels.index import Var
from sferic.ir.sizes import is_one, is_static, is_zero

# The size of a block, here and in the templates: a multiple of 32 queries, and of 48 keys.
BLOCK_SIZES = "#define QUERIES 64\n#define KEYS 96\n"

_PARAMETERS = "const i64 *words, i64 matrix, i64 first_query, i64 queries, i64 first_key, i64 keys, "
_PARAMETERS += "float *restrict block, const float *restrict staged"
_FITTING_IN_FLOAT = (torch.float32, torch.bfloat16, torch.float16, torch.bool)
_HIDING = -1e30  # as in attention_blocks.h
_MOST_FACTOR = 2**20


class Holes:
    """The `modify`, `probe` and `stage` of attention_forward.h, for a score at the given variables.

    `source` defines those that `functions` names, and they read `words`.
    """

    def __init__(self, score: Expr, leads: Sequence[Var], query: Var, key: Var) -> None:
        self._leads, self._query, self._key = leads, query, key
        for position, var in enumerate(leads):
            var.name = f"x{position}"
        query.name, key.name = "query", "key"
        exprs = reachable([score])
        self.nest = Nest((*leads, query, key), [*exprs])
        loads = [expr for expr in exprs if expr.op == "load"]
        self._kernel = Kernel(list(dict.fromkeys(load.detail for load in loads)), [], [self.nest])
        self.staged = [load for load in loads if self._lies_across_lanes(load)]
        probed = _probed(score)
        indices = [e.index for e in reachable([probed] if probed else []) if e.index and e.op != PRODUCT]
        self.mask_varies = [any(var in index.free for index in indices) for var in leads]
        bodies = {
            "modify": self._over_block(score, "block[j * QUERIES + lane]"),
            "probe": self._over_block(probed, "0.0f") if probed else None,
            "stage": self._staging() if self.staged else None,
        }
        self.functions = [name if body else None for name, body in bodies.items()]
        self.words = [*self._kernel.inputs, *self._kernel.numbers]
        texts = (self._function(name, body) for name, body in bodies.items() if body)
        self.source = "\n".join([BLOCK_SIZES, *texts])

    def _lies_across_lanes(self, load: Expr) -> bool:
        assert load.index is not None
        stride = load.index.stride(self._query)
        is_strided = not is_zero(stride) and not is_one(stride) and self._key in load.free
        return is_strided and load.index.is_plain and load.dtype in _FITTING_IN_FLOAT

    def _emitter(self) -> NestEmitter:
        emitter = NestEmitter(self._kernel, self.nest, Body(depth=1), LocalArrays(self._kernel.spell))
        emitter.unflatten("matrix", self._leads)
        return emitter

    def _over_block(self, result: Expr, product: str) -> str:
        exprs = reachable([result])
        given = {expr: product for expr in exprs if expr.op == PRODUCT}
        for position, load in enumerate(self.staged):
            element = f"staged[({position} * KEYS + j) * QUERIES + lane]"
            given[load] = f"{element} != 0.0f" if load.dtype is torch.bool else element
        for_each_lane = _made_from(exprs, {*given, *(expr for expr in exprs if self._query in expr.free)})
        emitter = self._emitter()
        with emitter.block("for (i64 j = 0, key = first_key; j < keys; j++, key++)"):
            for expr in (expr for expr in exprs if expr not in for_each_lane):
                emitter.statement(expr)
            with emitter.block("for (i64 lane = 0, query = first_query; lane < queries; lane++, query++)"):
                for expr in (expr for expr in exprs if expr in for_each_lane):
                    if expr in given:
                        emitter.define(expr, given[expr])
                    else:
                        emitter.statement(expr)
                emitter.lines.add(f"block[j * QUERIES + lane] = {emitter.name(result)};")
        return str(emitter.lines)

    def _staging(self) -> str:
        emitter = self._emitter()
        with (
            emitter.block("for (i64 i = 0, query = first_query; i < queries; i++, query++)"),
            emitter.block("for (i64 j = 0, key = first_key; j < keys; j++, key++)"),
        ):
            for position, load in enumerate(self.staged):
                emitter.statement(load)
                emitter.lines.add(f"block[({position} * QUERIES + i) * KEYS + j] = {emitter.name(load)};")
        return str(emitter.lines)

    def _function(self, name: str, body: str) -> str:
        kinds = {n: f"const {expressions.TYPES[t.dtype][1]} *" for t, n in self._kernel.names.items()}
        lines = [f"{kind}{n} = ({kind})words[{i}];" for i, (n, kind) in enumerate(kinds.items())]
        for i, (number, n) in enumerate(self._kernel.numbers.items(), len(lines)):
            kind = "double" if number.is_float else "i64"
            lines.append(f"{kind} {n} = ((const {kind} *)words)[{i}];")
        lines += ["int error = 0;", *["i64 zero = unknown_zero;"] * bool(self._kernel.errors)]
        opening = "".join(f"    {line}\n" for line in lines)
        return f"int {name}({_PARAMETERS}) {{\n{opening}{body}    return error;\n}}\n"


def _made_from(exprs: Sequence[Expr], sources: set[Expr]) -> set[Expr]:
    found = set(sources)
    for expr in exprs:
        if not found.isdisjoint(expr.inputs):
            found.add(expr)
    return found


def _is_literal(expr: Expr, least: float, most: float) -> bool:
    return expr.op == "const" and is_static(expr.detail) and least <= expr.detail <= most


def _probed(score: Expr) -> Expr | None:
    """What tells the hidden keys when the products are zero. None if there is no mask, or no telling."""
    exprs = reachable([score])
    while score.op == "cast" and score.args[0].dtype.is_floating_point:
        score = score.args[0]
    if score.op == "where" and any(_is_literal(arg, -math.inf, -math.inf) for arg in score.args[1:]):
        # The condition alone costs less, and more heads share it. But it must not leave an index unchecked.
        condition, *branches = score.args
        own, make = reachable([condition]), Exprs().make
        if all(e.op != PRODUCT for e in own) and all(e in own for e in exprs if e.op == "checked"):
            zero = make("const", score.dtype, detail=0.0)
            kept = (arg if _is_literal(arg, -math.inf, -math.inf) else zero for arg in branches)
            return make("where", score.dtype, condition, *kept)
    has_mask = any(
        _is_literal(expr, -math.inf, _HIDING) or (expr.op == "load" and expr.dtype.is_floating_point)
        for expr in exprs
    )
    return exprs[-1] if has_mask and _follows_zero(exprs) else None


def _follows_zero(exprs: Sequence[Expr]) -> bool:
    """Whether a key that is hidden when its product is zero is hidden for every moderate product."""
    unshifted: set[Any] = {expr for expr in exprs if expr.op == PRODUCT}  # zero when the product is
    varying = _made_from(exprs, unshifted)
    for expr in (expr for expr in exprs if expr in varying and expr.op != PRODUCT):
        own = [arg for arg in expr.args if arg in varying]
        is_scaling = len(own) == 1 and (expr.op == "mul" or (expr.op == "div" and own[0] is expr.args[0]))
        is_moderate = any(_is_literal(arg, 1 / _MOST_FACTOR, _MOST_FACTOR) for arg in expr.args)
        if is_scaling or expr.op in ("cast", "neg", "tanh"):
            if own[0] in unshifted:
                unshifted.add(expr)
            elif is_scaling and not is_moderate:
                return False
        elif expr.op not in ("add", "sub", "maximum", "minimum", "where"):
            return False
        if not expr.dtype.is_floating_point:
            return False
    return True
