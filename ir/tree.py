"""Walk the tuples, lists, dicts and slices that an operator takes or returns.

Unlike pytree this sees into slices, ignores users' registrations, and is quick enough to run on
every operator of every pass.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import torch

from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import SymbolicShape

_BRANCHES = (tuple, list, dict, slice)
# To find that something is no branch, `isinstance` has to try each class twice.
_USUAL_LEAVES = frozenset({int, float, bool, str, type(None), torch.dtype, torch.device, TensorProxy})


def leaves(tree: object, kind: type | tuple[type, ...] = object) -> list[Any]:
    """The leaves that are instances of `kind`, from left to right."""
    found: list[Any] = []
    _collect(tree, kind, found)
    return found


def _collect(tree: Any, kind: Any, found: list[Any]) -> None:
    if isinstance(tree, (tuple, list)):
        for item in tree:
            # Most are leaves, for which a call would be the main cost.
            if type(item) not in _USUAL_LEAVES and isinstance(item, _BRANCHES):
                _collect(item, kind, found)
            elif isinstance(item, kind):
                found.append(item)
    elif isinstance(tree, dict):
        for item in tree.values():
            _collect(item, kind, found)
    elif type(tree) is slice:
        _collect((tree.start, tree.stop, tree.step), kind, found)
    elif isinstance(tree, kind):
        found.append(tree)


def map_leaves(fn: Callable[[Any], Any], tree: Any, kind: Any = object) -> Any:
    """A copy of the tree, with `fn` applied to the leaves that are instances of `kind`."""
    if isinstance(tree, tuple):
        if type(tree) in (torch.Size, SymbolicShape):
            is_static = all(type(size) is int for size in tree)
            return tree if is_static else _shape([map_leaves(fn, size, kind) for size in tree])
        items = _map_items(fn, tree, kind)
        return tuple(items) if type(tree) is tuple else rebuild_tuple(type(tree), items)
    if isinstance(tree, list):
        return _map_items(fn, tree, kind)
    if isinstance(tree, dict):
        return {key: map_leaves(fn, item, kind) for key, item in tree.items()}
    if type(tree) is slice:
        return slice(*map_leaves(fn, (tree.start, tree.stop, tree.step), kind))
    return fn(tree) if isinstance(tree, kind) else tree


def _map_items(fn: Callable[[Any], Any], items: Any, kind: Any) -> list[Any]:
    return [
        map_leaves(fn, item, kind)
        if type(item) not in _USUAL_LEAVES and isinstance(item, _BRANCHES)
        else fn(item)
        if isinstance(item, kind)
        else item
        for item in items
    ]


def _shape(sizes: list[Any]) -> Any:
    is_torchs = all(isinstance(size, (int, torch.SymInt)) for size in sizes)
    return torch.Size(sizes) if is_torchs else SymbolicShape(sizes)


def rebuild_tuple(cls: type, items: Any) -> Any:
    """An instance of any tuple class, without running a `__new__` written in Python."""
    if cls is torch.Size or hasattr(cls, "n_sequence_fields"):
        return cls(items)
    return tuple.__new__(cls, items)


def signature(tree: Any, describe: Callable[[Any], Any]) -> Any:
    """A hashable key for the tree, in which 1, 1.0 and True differ, as do 0.0 and -0.0.

    `describe` gives the key of each leaf that is not a number.
    """
    if type(tree) is TensorProxy:
        return describe(tree)
    if isinstance(tree, (tuple, list)):
        return (type(tree), *[item if type(item) is int else signature(item, describe) for item in tree])
    if isinstance(tree, dict):
        return (dict, *[(key, signature(item, describe)) for key, item in tree.items()])
    if type(tree) is slice:
        return (slice, signature((tree.start, tree.stop, tree.step), describe))
    if isinstance(tree, (int, float, complex)):
        return repr(tree)
    return describe(tree)


# Read past a metaclass, whose hooks are the user's code.
mro = type.__dict__["__mro__"].__get__
class_dict = type.__dict__["__dict__"].__get__


def slots(cls: type) -> dict[str, Any]:
    """The descriptors of the `__slots__` of a class and its bases, by name."""
    tables = (table for table in map(class_dict, reversed(mro(cls))) if "__slots__" in table)
    entries = (item for table in tables for item in table.items())
    return {name: entry for name, entry in entries if type(entry) is types.MemberDescriptorType}
