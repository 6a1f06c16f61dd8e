"""The folder of an export: its manifest, the digests that show damage, and writing it in one step."""

from __future__ import annotations

import ctypes
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

FORMAT, VERSION = "sferic-export", 2
MANIFEST, WEIGHTS = "manifest.json", "weights.safetensors"
TORCH_PROGRAM, FUSED_PROGRAM, KERNELS = "program.py", "fused_program.py", "kernels"

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class ExportError(RuntimeError):
    """A call cannot be exported, or a folder cannot be loaded."""


def _digest_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest_of_manifest(manifest: dict[str, Any]) -> str:
    rest = {key: value for key, value in manifest.items() if key != "digest"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


def _files_in(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _read_manifest(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).is_file():
        raise ExportError(f"{folder} is not an export, or is damaged: it has no {MANIFEST}")
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except ValueError as error:
        raise ExportError(f"the export {folder} is damaged: {MANIFEST} is not JSON ({error})") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ExportError(f"{folder} is not an export, or is damaged: its {MANIFEST} is not Sferic's")
    return manifest


def read_verified(folder: Path) -> dict[str, Any]:
    """The manifest of a folder that is whole."""
    if not folder.exists():
        raise FileNotFoundError(f"there is no export at {folder}")
    manifest = _read_manifest(folder)
    check_version(folder, manifest)
    if manifest.get("digest") != _digest_of_manifest(manifest):
        raise ExportError(f"the export {folder} is damaged: {MANIFEST} has changed since it was written")
    for name, digest in manifest["files"].items():
        if not (folder / name).is_file():
            raise ExportError(f"the export {folder} is damaged: {name} is missing")
        if _digest_of_file(folder / name) != digest:
            raise ExportError(f"the export {folder} is damaged: {name} has changed since it was written")
    return manifest


def check_version(folder: Path, manifest: dict[str, Any]) -> None:
    version = manifest.get("format_version")
    if type(version) is int and version > VERSION:
        raise ExportError(
            f"the export {folder} has format version {version}, which is newer than this Sferic: "
            f"it reads up to version {VERSION}. Upgrade Sferic, or export again."
        )


def files_to_replace(folder: Path) -> set[str]:
    """Those of an earlier export in the folder. Raises if the place holds something else."""
    if not folder.exists():
        return set()
    if not folder.is_dir():
        raise FileExistsError(f"{folder} is a file, and an export is a folder")
    if Path.cwd().is_relative_to(folder):
        raise FileExistsError(
            f"{folder} holds the working directory, so it cannot be replaced: choose another"
        )
    if not any(folder.iterdir()):
        return set()
    try:
        return {MANIFEST, *_read_manifest(folder)["files"]}
    except (ExportError, KeyError, TypeError):
        raise FileExistsError(
            f"{folder} holds files and no export that Sferic can read, so it was left as it is: "
            "choose a new or an empty folder"
        ) from None


@contextmanager
def writing(folder: Path, manifest: dict[str, Any]) -> Iterator[Path]:
    """A folder to fill, which then takes the place of `folder` with a manifest of what is in it."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = folder.with_name(f".{folder.name[:100]}.{secrets.token_hex(4)}.partial")
    draft.mkdir()
    try:
        yield draft
        files = {name: _digest_of_file(draft / name) for name in _files_in(draft)}
        manifest = {"format": FORMAT, "format_version": VERSION, **manifest, "files": files}
        manifest["digest"] = _digest_of_manifest(manifest)
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
        for name in (*files, MANIFEST):
            (draft / name).chmod(draft.stat().st_mode & 0o666)  # safetensors ignores the umask
            with (draft / name).open("rb+") as file:
                os.fsync(file.fileno())
        if folder.exists():
            _carry_over(folder, draft)
            _exchange(draft, folder)
        else:
            draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _carry_over(folder: Path, draft: Path) -> None:
    """What the user keeps beside an earlier export, such as a tokenizer, goes into the new one."""
    replaced = files_to_replace(folder)

    def left_behind(directory: str, names: list[str]) -> list[str]:
        place = Path(directory).relative_to(folder)
        old = [name for name in names if (place / name).as_posix() in replaced]
        for name in set(names).difference(old):
            if (draft / place / name).is_file():
                raise FileExistsError(
                    f"{folder / place / name} is no part of the earlier export: move it away"
                )
        return old

    shutil.copytree(folder, draft, symlinks=True, ignore=left_behind, copy_function=_link, dirs_exist_ok=True)


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _exchange(draft: Path, folder: Path) -> None:
    """In one step where the system can. Elsewhere the folder is absent for a moment."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    if swap and swap(_AT_FDCWD, os.fsencode(draft), _AT_FDCWD, os.fsencode(folder), _RENAME_EXCHANGE) == 0:
        return
    earlier = draft.with_suffix(".earlier")
    folder.rename(earlier)
    try:
        draft.rename(folder)
    except BaseException:
        earlier.rename(folder)
        raise
    earlier.rename(draft)
