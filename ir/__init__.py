"""Sferic's intermediate representation, for people who read traces or write executors and transforms."""

from sferic.ir import prims, sizes
from sferic.ir.decompositions import decompose
from sferic.ir.errors import InvalidTraceError
from sferic.ir.layout import Layout
from sferic.ir.passes.nesting import outline
from sferic.ir.passes.verifier import verify
from sferic.ir.patterns.transform import PatternRewrite
from sferic.ir.proxies import Proxy, SubclassTensorProxy, TensorProxy
from sferic.ir.recording.rewrite import rewrite
from sferic.ir.symbols import BoundSymbol, Effect, Level, Symbol
from sferic.ir.trace import Trace

__all__ = [
    "BoundSymbol",
    "Effect",
    "InvalidTraceError",
    "Layout",
    "Level",
    "PatternRewrite",
    "Proxy",
    "SubclassTensorProxy",
    "Symbol",
    "TensorProxy",
    "Trace",
    "decompose",
    "outline",
    "prims",
    "rewrite",
    "sizes",
    "verify",
]
