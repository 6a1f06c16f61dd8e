"""Find the user's line and module among the interpreter's frames."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import sysconfig
import types
from collections.abc import Iterator, Sequence

import torch

from sferic.interpreter.frame import Frame
from sferic.ir.errors import Abort
from sferic.ir.location import Location
from sferic.ir.private.torch_private import PUBLIC_NAMES
from sferic.ir.reasons import Reason
from sferic.tracing.provenance import Provenance
from sferic.tracing.sources import Source

_LIBRARY_FOLDERS = tuple(
    folder + os.sep for name in ("torch", "sferic") for folder in sys.modules[name].__path__
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep

_NAME_A_C_FUNCTION = (Reason.C_FUNCTION, Reason.C_METHOD, Reason.C_CHANGES_OBJECT, Reason.QUERY_OF_NEW_OBJECT)
_PLUMBING = ("contextlib", "functools", "torch.nn.modules.module", "torch.nn.modules.container")
_FRONT_DOORS = ("torch", "torch.func", "torch.nn")  # where functions of private modules are published


@functools.lru_cache(maxsize=4096)
def is_users(filename: str) -> bool:
    is_standard = filename.startswith((_STANDARD_LIBRARY, "<frozen")) and "-packages" not in filename
    return not is_standard and not filename.startswith(_LIBRARY_FOLDERS)


def frames_from(frame: Frame | None) -> Iterator[Frame]:
    while frame is not None:
        yield frame
        frame = frame.caller


def locate(innermost: Frame | None, provenance: Provenance) -> Location | None:
    """The innermost line of the user's, or else of a library."""
    if innermost is None:
        return None
    frame = next((f for f in frames_from(innermost) if is_users(f.code.co_filename)), innermost)
    inside = None if frame is innermost else Location(innermost.code.co_filename, innermost.instruction.line)
    return Location(
        frame.code.co_filename, frame.instruction.line, _module_path(innermost, provenance), inside
    )


def _module_path(innermost: Frame | None, provenance: Provenance) -> str | None:
    while innermost is not None:
        if innermost.code.co_name == "forward" and (module := module_of(innermost)) is not None:
            return module_name(module, provenance)
        innermost = innermost.caller
    return None


def module_of(frame: Frame) -> torch.nn.Module | None:
    """The one whose method the frame runs."""
    if not frame.code.co_argcount or not frame.variables:
        return None
    first = list.__getitem__(frame.variables, 0)  # which a resumed frame would take for a read
    module = first.cell_contents if type(first) is types.CellType else first
    return module if issubclass(type(module), torch.nn.Module) else None


def module_name(module: torch.nn.Module, provenance: Provenance) -> str:
    """The way to it from the jitted module. That one has no path, and goes by its class."""
    source = getattr(provenance.find(module), "source", None)
    return ".".join(source.path if type(source) is Source else ()) or type(module).__name__


def in_users_terms(abort: Abort, frames: Sequence[Frame]) -> Abort:
    """If a library's own use of C has stopped tracing, name the library's function that the user called."""
    beneath = list(itertools.takewhile(lambda frame: not is_users(frame.code.co_filename), frames))
    name = next(filter(None, map(_public_name, reversed(beneath))), None)
    is_renamed = name and abort.reason in _NAME_A_C_FUNCTION and not abort.is_expected
    return Abort(Reason.LIBRARY_FUNCTION, name) if is_renamed else abort


def _public_name(frame: Frame) -> str | None:
    """A method or an inner function goes by what it is defined in, as `vmap` makes the function that runs."""
    module, name = str(frame.globals.get("__name__")), frame.code.co_qualname.partition(".")[0]
    if module not in _PLUMBING and not name.startswith("_") and name in frame.globals:
        for home in (*_FRONT_DOORS, module):
            is_public = not any(part.startswith("_") for part in home.split("."))
            published = getattr(sys.modules.get(home), "__dict__", {}).get(name)
            if is_public and frame.globals[name] in (published, getattr(published, "__wrapped__", None)):
                return f"{home}.{name}"
    return next((name for start, name in PUBLIC_NAMES.items() if module.startswith(start)), None)
