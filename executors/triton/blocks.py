"""Block sizes, and how far to spread work over a GPU. Nothing here bears on results.

The rules aim at 16 bytes in each access of a thread, a few such accesses in flight, and several programs
on each multiprocessor. They take sizes as plain integers, which `typical` gives.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from sferic.executors.triton.function import Blocks
from sferic.ir.sizes import Size, hint, is_static

LONGEST_HELD_ROW = 2**13  # a longer row does not fit in the registers of one program

_PROCESSORS = 128  # about as many as the largest GPUs have
_MOST_WARPS = 16
_LEAST_TUNED = 2**19  # elements. With fewer, the launch takes longer than the work.
_COLUMN_RUN = 64  # neighbouring elements that a program reads when it reduces across rows


def typical(size: Size, at_least: int = 256) -> int:
    """A size that varies may be small in the traced call and large in others, where speed matters more."""
    return hint(size) if is_static(size) else max(hint(size), at_least)


def power_of_two(at_least: int) -> int:
    return 1 << (max(at_least, 1) - 1).bit_length()


def _ceiling(count: int, block: int) -> int:
    return -(-count // block)


def _snug(length: int, longest: int) -> int:
    """The longest block that leaves few lanes idle at the end of a row."""
    block = min(longest, power_of_two(length))
    while block > 64 and _ceiling(length, block) * block > 1.07 * length:
        block //= 2
    return block


def _filled(rows: int, columns: int, elements: int, per_thread: int, stages: int = 1) -> Blocks:
    """As many rows as make a block of `elements`."""
    rows = max(1, min(elements // columns, power_of_two(rows)))
    return Blocks(rows, columns, max(1, min(_MOST_WARPS, rows * columns // (32 * per_thread))), stages)


def is_worth_timing(elements: int) -> bool:
    return elements >= _LEAST_TUNED


def _offer(elements: int, candidates: Iterable[Blocks]) -> tuple[Blocks, ...]:
    distinct = tuple(dict.fromkeys(candidates))
    return distinct if is_worth_timing(elements) else distinct[:1]


def for_tiles(rows: int, columns: int, vector: int) -> tuple[Blocks, ...]:
    """`vector` is the number of the narrowest elements in 16 bytes."""
    shapes = (128 * vector, vector), (256 * vector, 2 * vector), (512 * vector, 2 * vector)
    return _offer(rows * columns, (_filled(rows, _snug(columns, n), n, each) for n, each in shapes))


def for_transposed_tiles(rows: int, columns: int, vector: int) -> tuple[Blocks, ...]:
    shapes = (64, 64, 2 * vector), (32, 32, vector), (64, 128, 4 * vector)
    return _offer(
        rows * columns,
        (_filled(rows, min(wide, power_of_two(columns)), high * wide, each) for high, wide, each in shapes),
    )


def for_held_rows(rows: int, length: int, vector: int) -> tuple[Blocks, ...]:
    shapes = (1024, 2 * vector), (1024, vector), (2048, 4 * vector), (8192, 4 * vector)
    # Few rows are better spread over the GPU than packed into full blocks.
    packed = max(1, rows // _PROCESSORS)
    return _offer(rows * length, (_filled(packed, power_of_two(length), n, each) for n, each in shapes))


def for_looped_rows(rows: int, length: int, vector: int) -> tuple[Blocks, ...]:
    shapes = (2048, 16, 1), (2048, 16, 3), (4096, 32, 1), (8192, 16, 1)
    packed = max(1, rows // _PROCESSORS)
    return _offer(
        rows * length,
        (
            _filled(packed, min(n, power_of_two(length)), min(n, 2048), max(each, vector), stages)
            for n, each, stages in shapes
        ),
    )


def for_columns(rows: int, length: int, vector: int) -> tuple[Blocks, ...]:
    """For rows that lie side by side in memory, so that a loop over a row strides."""
    candidates = []
    for run, elements, stages in (_COLUMN_RUN, 2048, 3), (32, 2048, 1), (128, 4096, 1):
        run = min(run, power_of_two(rows))
        steps = min(elements // run, power_of_two(length))
        candidates.append(_filled(rows, steps, elements, max(8, vector), stages))
    return _offer(rows * length, candidates)


def for_summed_rows(rows: int, length: int, width: int, vector: int) -> tuple[Blocks, ...]:
    """For programs that each walk down many rows, of which they take `width` elements."""
    each = max(2 * vector, width // 256)  # in a deep pipeline, 16 warps leave each thread too few registers
    shapes = (2048, each, 1), (2048, each, 3), (2048, vector, 1), (4096, 4 * vector, 3)
    return _offer(rows * length, (_filled(rows, width, *shape) for shape in shapes))


def summed_tile_width(length: int) -> int:
    return _snug(length, 256)


def for_partial_results(rows: int, parts: int) -> tuple[Blocks, ...]:
    return (_filled(rows, parts, max(2048, 8 * parts), 16)._replace(columns=1),)


def combined_at_once(results: int, parts: int) -> int:
    """By a program that combines the parts of others, beside its own work."""
    return min(power_of_two(results), 2**12 // parts)


def for_products(rows: int, length: int) -> tuple[Blocks, ...]:
    """Each warp gets at least 8 rows of the weight, so that no two warps dequantize the same elements."""
    shapes = Blocks(32, 256, 4, 4), Blocks(32, 128, 4, 4), Blocks(64, 128, 4, 4), Blocks(16, 256, 2, 3)
    longest = max(16, power_of_two(length))
    return _offer(rows * length, (b._replace(columns=min(b.columns, longest)) for b in shapes))


def for_tiled_products(rows: int, columns: int, weights: int) -> tuple[Blocks, ...]:
    """The weights share a tile's columns. Few rows get narrow tiles, so that there are enough of them."""
    if rows > 64:
        shapes = Blocks(128, 128, 8, 4), Blocks(128, 256, 8, 3), Blocks(64, 128, 4, 4)
    else:
        shapes = Blocks(64, 64, 4, 5), Blocks(64, 128, 4, 4), Blocks(64, 32, 2, 6)

    def fitted(shape: Blocks) -> Blocks:
        high = min(shape.rows, power_of_two(rows))
        wide = min(shape.columns // power_of_two(weights), power_of_two(columns))
        return shape._replace(rows=max(16, high), columns=max(16, wide))

    return tuple(dict.fromkeys(map(fitted, shapes)))


def for_attention(matrices: int, queries: int, keys: int, width: int, itemsize: int) -> tuple[Blocks, ...]:
    """Queries by keys. The sums for `width` columns stay in registers, as do the factors in float32."""
    if queries <= 16:  # the work is in streaming the keys
        warps = 8 if itemsize == 4 and width > 64 else 4
        shapes = [
            Blocks(16, 2**n // (width * itemsize), warps, stages) for n, stages in ((14, 2), (13, 3), (13, 2))
        ]
        return _offer(
            matrices * keys * width, (b._replace(columns=min(b.columns, 128 // itemsize)) for b in shapes)
        )
    if itemsize == 4:
        shapes = [Blocks(32, 32, 8), Blocks(16, 32, 4), Blocks(16, 16, 4)]
    else:
        shapes = [Blocks(128, 64, 8, 2), Blocks(64, 64, 4, 2), Blocks(64, 32, 4, 2), Blocks(32, 32, 4, 2)]
        shapes = shapes[2 * (width > 128) :]
    most = max(16, power_of_two(queries))
    return _offer(matrices * queries * keys, (b._replace(rows=min(b.rows, most)) for b in shapes))


def most_grouped_queries(width: int, itemsize: int) -> int:
    """Of several heads, in one program. Their sums stay in registers."""
    return 16 if itemsize == 4 else min(64, 2**12 // width)


def splits_of_loops(rows: int, length: int, passes: int, is_column_major: bool) -> int:
    """Among how many programs to share the loops of a row. Each pass then costs a launch."""
    together = min(rows, _COLUMN_RUN) if is_column_major else 1
    programs, work = _ceiling(rows, together), together * length
    if programs >= _PROCESSORS or work < 2**15 * passes:
        return 1
    return min(power_of_two(_ceiling(4 * _PROCESSORS, programs)), power_of_two(work // 2**13), 256)


def splits_of_keys(matrices: int, keys: int) -> int:
    """Among how many programs to share the keys of a few queries."""
    return min(power_of_two(_ceiling(2 * _PROCESSORS, max(matrices, 1))), power_of_two(keys // 256), 64)


def splits_of_product(rows: int, length: int) -> int:
    return min(power_of_two(_ceiling(_PROCESSORS, _ceiling(rows, 32))), power_of_two(length // 512), 8)


def parts_of_column_sums(rows: int, length: int, width: int) -> int:
    """Among how many programs to share the rows, for each `width` columns. Each writes a row of sums."""
    wanted = _ceiling(_PROCESSORS * max(2, min(8, 2**13 // width)), _ceiling(length, width))
    return min(power_of_two(wanted), power_of_two(rows // 32), 512)


def for_interpreter(on_gpu: Blocks, lengths: Mapping[str, int]) -> Blocks:
    """The interpreter's time goes by the number of steps, so its blocks are as large as is comfortable.

    `lengths` has the longest length that is counted in blocks of each width.
    """
    columns = max(on_gpu.columns, min(power_of_two(lengths.get("RBLOCK", 1)), 2**12))
    widest = max([columns, *(int(width) for width in lengths if width.isdigit())])
    return Blocks(
        max(on_gpu.rows, min(2**18 // widest, power_of_two(lengths.get("XBLOCK", 1)))), columns, warps=1
    )
