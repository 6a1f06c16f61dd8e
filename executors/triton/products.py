"""The schedule of a product with a weight that is computed on the fly: dequantize a tile, and multiply.

A program takes a block of the rows of `x`, and XBLOCK rows of the weight, which are its blocks' columns.
Half types go through the tensor cores. A weight with too few rows to fill a GPU is also split along them.
The epilogue follows the last multiplication, or the adding up of those parts.
"""

from __future__ import annotations

import torch

from sferic.executors.kernels.form import Expr, Loop, Nest, Product, Store
from sferic.executors.kernels.index import Affine, Var
from sferic.executors.triton import blocks
from sferic.executors.triton.expressions import TYPES
from sferic.executors.triton.partials import Partials, Plan
from sferic.executors.triton.writer import Writer
from sferic.ir.sizes import fixed, hint

_FEWEST_LANES = 16  # that tl.dot takes in each dimension


def plan_product(plan: Plan, nest: Nest, product: Product) -> None:
    writer, x_tensor, dtype = plan.writer(), product.x.tensor, product.x.tensor.dtype
    token, part = Var(product.rows), Var(blocks.splits_of_product(hint(nest.rows), hint(product.length)))
    tokens = str(max(_FEWEST_LANES, min(64, blocks.power_of_two(hint(product.rows)))))
    outer = nest.outer or (Var(1),)
    weight_blocks = writer.block_count(nest.rows, "XBLOCK")
    program = writer.let("program", writer.program_digit(part, "tl.program_id(0)"))
    writer.count(outer, 1, "XBLOCK", f"{program} % {weight_blocks}")
    writer.count([token], 0, tokens, f"{program} // {weight_blocks}")
    writer.add(f"total = tl.zeros([{tokens}, XBLOCK], tl.float32)")

    def in_x(store: Store) -> Affine:
        """The elements of `x` that meet these elements of the weight."""
        along = store.index.substitute(dict.fromkeys(nest.outer, Affine()))
        return Affine.combine([(Affine.of(token), product.length), (along, 1)], product.x.offset)

    for statement in nest.body:
        if isinstance(statement, Store):  # a single column of the weight
            x = writer.let("x", writer.load(x_tensor, in_x(statement)))
            writer.add(
                f"total += tl.where({writer.names[part]} == 0, {writer.names[statement.value]} * {x}, 0.0)"
            )
        elif not isinstance(statement, Loop):
            writer.statements([statement])
        else:
            with writer.loop(statement.length, "RBLOCK", part) as step:
                writer.count(statement.variables, 0, "RBLOCK", step)
                stores = [s for s in statement.body if isinstance(s, Store)]
                writer.statements(s for s in statement.body if not isinstance(s, Store))
                tiles = [_weight_tile(writer, statement, store, dtype) for store in stores]
                writer.count(statement.variables, 1, "RBLOCK", step)  # in `x` they run across the block
                for tile, store in zip(tiles, stores):
                    x = f"tl.broadcast_to({writer.load(x_tensor, in_x(store))}, {tokens}, RBLOCK)"
                    x = writer.let("x", f"{x}.to({TYPES[dtype][0]})")
                    precision = ', input_precision="ieee"' if dtype is torch.float32 else ""
                    writer.add(f"total = tl.dot({x}, {tile}, total{precision})")

    # The nest may count through the weight's rows in another order than theirs.
    row = next(s for s in nest.statements() if isinstance(s, Store)).index
    column = Affine(0, tuple((var, row.stride(var) // product.length) for var in outer))
    partials = None if part.extent == 1 else Partials(plan, part, (token, *outer), torch.float32)
    if partials is None:
        _finish(writer, product, Affine.of(token), column, "total")
    else:
        partials.store(writer, "total")
    programs = f"{weight_blocks} * {writer.block_count(product.rows, tokens)} * {part.extent}"
    candidates = blocks.for_products(hint(nest.rows), max(hint(loop.length) for loop in nest.loops))
    plan.functions.append(writer.finish("product", programs, candidates))
    if partials is not None:
        writer, count = plan.writer(), product.rows * product.columns
        writer.count(partials.variables, 0, "XBLOCK", "tl.program_id(0)")
        _finish(
            writer, product, Affine.of(token), column, writer.let("total", partials.combined(writer, "add"))
        )
        candidates = blocks.for_partial_results(blocks.typical(count), fixed(part.extent))
        plan.functions.append(writer.finish("sums_of_parts", writer.block_count(count, "XBLOCK"), candidates))


def _finish(writer: Writer, product: Product, row: Affine, column: Affine, total: str) -> None:
    _, rows, columns, body = product.epilogue
    for variables, position in ((rows, row), (columns, column)):
        if variables:
            writer.unflatten(
                variables, writer.let("place", writer.position(position)), writer.mask(position.free)
            )
    writer.names |= {expr: total for expr in body if isinstance(expr, Expr) and expr.op == "sums"}
    writer.statements(body)


def _weight_tile(writer: Writer, loop: Loop, store: Store, dtype: torch.dtype) -> str:
    """Beyond the end of a row `x` is zero, but the weight may be anything there, even NaN."""
    masked = f"tl.where({writer.mask(loop.variables)}, {writer.names[store.value]}, 0.0)"
    return writer.let("weight", f"tl.broadcast_to({masked}, RBLOCK, XBLOCK).to({TYPES[dtype][0]})")
