"""Find the user's line and module among the interpreter's frames."""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
import types
from collections.abc import Iterator

import torch

from sferic.interpreter.frame import Frame
from sferic.ir.location import Location
from sferic.tracing.provenance import Provenance
from sferic.tracing.sources import Source

_LIBRARY_FOLDERS = tuple(
    folder + os.sep for name in ("torch", "sferic") for folder in sys.modules[name].__path__
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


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


def _module_path(innermost: Frame, provenance: Provenance) -> str | None:
    """A module is named by the way to it from the jitted one. That one has no path, and goes by its class."""
    for frame in frames_from(innermost):
        if frame.code.co_name == "forward" and frame.code.co_argcount and frame.variables:
            first = frame.variables[0]
            module = first.cell_contents if type(first) is types.CellType else first
            if issubclass(type(module), torch.nn.Module):
                source = getattr(provenance.find(module), "source", None)
                return ".".join(source.path if type(source) is Source else ()) or type(module).__name__
    return None
