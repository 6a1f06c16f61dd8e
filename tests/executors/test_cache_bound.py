"""The kernel cache stays within SFERIC_CACHE_MB, and loses what was used least recently."""

import os
import time

import pytest

from sferic.executors.c.compiler import find_compiler
from sferic.executors.kernels.cache import cache_folder

HOUR, MEGABYTE = 3600, 2**20


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("SFERIC_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("SFERIC_CACHE_MB", "2")
    for backend in ("c", "triton", "verify"):
        cache_folder(backend)
    return tmp_path


def aged(path, hours):
    os.utime(path, (time.time() - hours * HOUR,) * 2)
    return path


def written(path, hours, size=MEGABYTE):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(bytes(size))
    return aged(path, hours)


def kernel(root, hours):
    return written(root / "c" / f"{hours:032x}.so", hours)


def trim(root):
    aged(root / ".trimmed", 1)
    cache_folder("c")


def test_the_oldest_go_first_whichever_back_end_wrote_them(root):
    report = aged(written(root / "verify" / "tmpabcd_123" / "values.pt", 5).parent, 5)
    choice = written(root / "triton" / f"{0:032x}.choice", 4)
    paths = [report, choice, kernel(root, 3), kernel(root, 2), kernel(root, 1)]
    trim(root)
    assert [path.exists() for path in paths] == [False, False, False, True, True]


def test_loading_a_kernel_counts_as_a_use(root):
    def load(source):
        before = set((root / "c").iterdir())
        find_compiler().load(source, root / "c")
        return set((root / "c").iterdir()) - before

    (used,), (unused,) = load("int a;"), load("int b;")
    aged(used, 9), aged(unused, 8)
    others = [kernel(root, 2), kernel(root, 1)]
    assert not load("int a;")
    trim(root)
    assert [path.exists() for path in (used, unused, *others)] == [True, False, False, True]


def test_what_another_process_is_about_to_load_stays(root, monkeypatch):
    monkeypatch.setenv("SFERIC_CACHE_MB", "0")
    old, fresh = kernel(root, 1), kernel(root, 0)
    trim(root)
    assert fresh.exists() and not old.exists()


def test_the_users_own_files_stay(root, monkeypatch):
    monkeypatch.setenv("SFERIC_CACHE_MB", "0")
    theirs = [written(root / name, 9) for name in ("notes.txt", "c/libmine.so", "verify/a.py", "triton/b")]
    ours = kernel(root, 1)
    trim(root)
    assert all(path.exists() for path in theirs) and not ours.exists()


def test_the_folder_is_looked_through_once_a_minute(root):
    paths = [kernel(root, hours) for hours in (1, 2, 3)]
    cache_folder("c")
    assert all(path.exists() for path in paths)


@pytest.mark.parametrize("text", ["2G", "-1", "0.5"])
def test_a_bad_size_is_named_and_removes_nothing(root, monkeypatch, text):
    monkeypatch.setenv("SFERIC_CACHE_MB", text)
    paths = [kernel(root, hours) for hours in (1, 2, 3)]
    with pytest.warns(UserWarning, match=f"SFERIC_CACHE_MB must be a whole number, got '{text}'"):
        trim(root)
    assert all(path.exists() for path in paths)
