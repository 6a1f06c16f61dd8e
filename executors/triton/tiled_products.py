"""The schedule of a product of matrices in memory, on the tensor cores, whose store is its epilogue.

A program makes XBLOCK rows by RBLOCK columns of the sums, for each weight. Programs that run at the same time
take a few blocks of rows by many of columns, so that both factors' tiles are found in the cache.
"""

from __future__ import annotations

from sferic.executors.kernels.form import Expr, Factor, Product
from sferic.executors.kernels.index import Affine, Var
from sferic.executors.triton import blocks
from sferic.executors.triton.partials import Plan
from sferic.executors.triton.writer import Writer

_DEPTH = "64"  # of a step along the sums, which in half types is one line of the cache
_HALVES = "tl.split(tl.permute(tl.reshape({}, XBLOCK, 2, RBLOCK // 2), 0, 2, 1))"
_BAND = 8  # blocks of rows
_TYPICAL = 2**12  # of a symbolic size, which gets large tiles: small ones would cost most where it is large


def plan_tiled_product(plan: Plan, product: Product) -> None:
    writer, (_, rows, columns, body) = plan.writer(), product.epilogue
    row, column, along = Var(product.rows), Var(product.columns), Var(product.length)
    down, across = writer.block_count(product.rows, "XBLOCK"), writer.block_count(product.columns, "RBLOCK")
    writer.add(
        f"top = tl.program_id(0) // ({_BAND} * {across}) * {_BAND}",
        f"place = tl.program_id(0) % ({_BAND} * {across})",
        f"height = tl.minimum({down} - top, {_BAND})",
    )
    writer.count([row], 0, "XBLOCK", "top + place % height")
    writer.count([column], 1, "RBLOCK", "place // height")
    totals = {sums: writer.let("total", "tl.zeros([XBLOCK, RBLOCK], tl.float32)") for sums in product.sums}

    with writer.loop(product.length, _DEPTH, None) as step:
        writer.count([along], 1, _DEPTH, step)
        x = _tile(writer, product.x, row, along)
        writer.count([along], 0, _DEPTH, step)
        for weight, total in zip(product.weights, totals.values()):
            writer.add(f"{total} = tl.dot({x}, {_tile(writer, weight, along, column)}, {total})")

    writer.unflatten(rows, *writer.binding(row))
    halves = {sums: writer.let("halves", _HALVES.format(total)) for sums, total in totals.items()}
    with writer.scope("for half in tl.static_range(2):"):  # a whole tile's epilogue would spill registers
        first = "tl.cast(place // height * 2 + half, INDEX) * (RBLOCK // 2)"
        own = writer.let("r", f"{first} + tl.arange(0, RBLOCK // 2)[None, :]")
        writer.unflatten(columns, own, writer.let("inside", f"({own} < {writer.size(product.columns)})"))
        writer.names |= {
            e: f"{halves[e.detail]}[half]" for e in body if isinstance(e, Expr) and e.op == "sums"
        }
        writer.statements(body)
    candidates = blocks.for_tiled_products(
        blocks.typical(product.rows, _TYPICAL),
        blocks.typical(product.columns, _TYPICAL),
        len(product.weights),
    )
    plan.functions.append(writer.finish("tiled_product", f"{down} * {across}", candidates))


def _tile(writer: Writer, factor: Factor, down: Var, across: Var) -> str:
    """Both factors are zero beyond their ends."""
    strides = factor.strides[-2:]
    index = Affine.combine(zip(map(Affine.of, (down, across)), strides), factor.offset)
    return writer.let("tile", writer.load_as_stored(factor.tensor, index))
