"""Stores to tensors that exist already: where they go, and what may be loaded beside them."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from sferic.executors.kernels.elements import Cut, Dataflow, Elements, Index, address, variables_of
from sferic.executors.kernels.form import Expr, Loop, Nest, Store, reachable
from sferic.executors.kernels.index import Affine, Var, iterations
from sferic.executors.kernels.loops import Piece
from sferic.ir import prims
from sferic.ir.proxies import Storage, TensorProxy
from sferic.ir.sizes import are_same, hint, is_zero

_LONG_ROW = _MANY_ROWS = 16


def stored_value(dataflow: Dataflow, write: TensorProxy) -> TensorProxy:
    part = dataflow.writes[write]
    return part.args[1 if part.sym.fn is prims.write else 3]


def in_planning_order(dataflow: Dataflow, writes: Collection[TensorProxy]) -> list[TensorProxy]:
    """The last is planned first, and runs last. So a step count is written after the kernels that read it."""

    def reads_of(write: TensorProxy) -> int:
        return len(_storages_behind(dataflow, write) & {other.storage for other in writes})

    return sorted(writes, key=lambda w: (hint(stored_value(dataflow, w).numel()), reads_of(w)), reverse=True)


def together(dataflow: Dataflow, needed: list[TensorProxy]) -> list[TensorProxy]:
    """The writes for the next kernel. Those of one shape may each read what the others overwrite."""
    writes = [tensor for tensor in reversed(needed) if tensor in dataflow.writes]
    plain = [tensor for tensor in writes if dataflow.writes[tensor].sym.fn is prims.write]
    return [t for t in plain if are_same(t.shape, plain[0].shape)] if plain[:1] == writes[:1] else writes[:1]


def _storages_behind(dataflow: Dataflow, tensor: TensorProxy) -> set[Storage]:
    parts = map(dataflow.producer.__getitem__, {tensor, *dataflow.ancestors[tensor]})
    return {operand.storage for part in parts for operand in part.operands}  # type: ignore[attr-defined]


def store_for(elements: Elements, write: TensorProxy, index: Index) -> Store:
    dataflow = elements.dataflow
    part, value = dataflow.writes[write], elements.at(stored_value(dataflow, write), index)
    target = part.args[0]
    base = dataflow.base(target)
    offset = target.layout.offset - base.layout.offset
    if part.sym.fn is prims.write:
        return Store(base, address(target, index, offset), value)
    _, dim, picks, _, combine, error = part.args
    pick = elements.at(picks, index)
    checked = elements.exprs.make("checked", pick.dtype, pick, detail=error, extent=target.shape[dim])
    position = address(target, (*index[:dim], Affine.of(checked), *index[dim + 1 :]), offset)
    value = elements.exprs.make("after", value.dtype, value, checked)
    return Store(base, position, value, combine=combine)


def scatter_piece(write: TensorProxy, index: Index, store: Store) -> Piece:
    """Variables that only the looked-up position depends on may meet in one element, so they keep order."""
    exprs = reachable([store.value])
    if carried := [expr.origin for expr in exprs if expr.op in ("reduce", "scan") and expr.origin]:
        raise Cut(*carried)
    if not store.index.free.issuperset(variables_of(index)):
        raise Cut(write)  # the positions are constant along a loop, until they come from memory

    def stride(var: Var) -> int:
        return abs(hint(store.index.stride(var)))

    in_order = [atom for part in index for atom, _ in sorted(part.terms, key=lambda term: -hint(term[1]))]
    serial = [var for var in in_order if isinstance(var, Var) and is_zero(store.index.stride(var))]
    if not serial:
        return Piece(variables_of(index), None, [store])
    plain = sorted((var for var in variables_of(index) if var not in serial), key=stride, reverse=True)
    inner: list[Var] = []
    while (
        plain and plain[-1] not in store.value.args[1].free and stride(plain[-1]) == hint(iterations(inner))
    ):
        inner.insert(0, plain.pop())
    variables = (*plain, *serial, *inner)
    if hint(iterations(inner)) >= _LONG_ROW:
        outer = plain if hint(iterations(plain)) >= _MANY_ROWS else [*plain, *serial]
        return Piece(variables, tuple(outer), [store], keeps_order=True)
    return Piece(variables, (*plain, *inner), [store], keeps_order=True)


def check_loads(
    elements: Elements, nests: list[Nest], own: list[TensorProxy], pending: Collection[TensorProxy]
) -> None:
    """Every load must see memory as it was before the region. Kernels for `pending` writes run earlier."""
    written = {write.storage for write in pending}
    stale = {load.detail.storage for nest in nests for load in _stale_loads(nest, written)}
    if not stale:
        return
    dataflow = elements.dataflow
    size = hint(stored_value(dataflow, own[0]).numel())
    small = [
        tensor
        for tensor in dataflow.producer
        if elements.visits[tensor]
        and hint(tensor.numel()) < size
        and stale & _storages_behind(dataflow, tensor)
    ]
    raise Cut(*(small[-1:] or own))


def _stale_loads(nest: Nest, written: set[Storage]) -> Iterator[Expr]:
    """A kernel may load an element that it overwrites, if it does so first, and in the same iteration."""
    is_tiled = any(not loop.reductions for loop in nest.loops)  # then several programs load what a row shares
    ahead: set[tuple[TensorProxy, Affine]] = set()  # the stores that come later
    for statement in reversed(nest.body):
        is_loop = isinstance(statement, Loop)
        # A schedule may compute again what the loop reuses.
        body = [*reachable(statement.reuses), *statement.body] if isinstance(statement, Loop) else [statement]
        for each in reversed(body):
            if isinstance(each, Store):
                if each.index.is_plain and (is_loop or not is_tiled):
                    ahead.add((each.tensor, each.index))
            elif (
                each.op == "load"
                and each.detail.storage in written
                and (each.detail, each.index) not in ahead
            ):
                yield each
