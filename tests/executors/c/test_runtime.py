"""Threads, the disk cache, and machines without a working compiler."""

import ctypes
import os
import shutil
import subprocess
import sys
import warnings

import pytest
import torch
from helpers import check, ran_by

from sferic.executors.c import CExecutor
from sferic.executors.c.compiler import find_compiler


def run(fn=lambda x: (x * 3).softmax(-1)):
    """With a new executor, which remembers no kernel. Returns who ran it, and the warnings."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        jitted = check(fn, lambda: (torch.randn(4, 8),), [CExecutor()])
    return "c" if ran_by(jitted, "c") else "torch", [str(warning.message) for warning in caught]


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SFERIC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "c"


@pytest.fixture
def restored_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_a_kernel_runs_on_as_many_threads_as_torch_would(c, restored_threads, tmp_path, threads):
    (launcher,) = c.check(lambda x: x.softmax(-1), lambda: [torch.randn(301, 1000)])
    counting = "int calls;\n" + launcher.source.replace(
        "int error = 0;", "int error = 0; __atomic_fetch_add(&calls, 1, __ATOMIC_RELAXED);"
    )
    library = find_compiler().load(counting, tmp_path)
    library.kernel.argtypes = launcher.namespace["native"].argtypes
    x = torch.randn(301, 1000)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(launcher.namespace, "native", library.kernel)
        torch.set_num_threads(threads)
        torch.testing.assert_close(launcher(x), x.softmax(-1))
    assert ctypes.c_int.in_dll(library, "calls").value == threads


@pytest.mark.parametrize("fault", ["CC", "PATH", "always fails", "fails to build", "builds rubbish"])
def test_without_a_working_compiler_torch_runs_the_trace_after_one_warning(
    monkeypatch, tmp_path, cache, fault
):
    real, fake = shutil.which("cc"), tmp_path / "fake-cc"
    describes = f'case "$*" in *-dM*) exec {real} "$@";; esac'
    monkeypatch.delenv("CC", raising=False)
    variable, value, cause = {
        "CC": lambda: ("CC", str(fake), f"no C compiler was found (tried {fake})"),
        "PATH": lambda: ("PATH", str(tmp_path), "install gcc or clang, or set CC"),
        "always fails": lambda: ("CC", script(fake, "echo no licence >&2; exit 1"), "failed: no licence"),
        "fails to build": lambda: (
            "CC",
            script(fake, f"{describes}\necho full $$ >&2; exit 1"),
            "failed: full",
        ),
        "builds rubbish": lambda: (
            "CC",
            script(fake, f'{describes}\nwhile [ "$1" != -o ]; do shift; done; echo rubbish > "$2"'),
            "could not be built and loaded",
        ),
    }[fault]()
    monkeypatch.setenv(variable, value)
    executor, (message,) = run()
    assert executor == "torch" and cause in message
    assert run(lambda x: x.exp() + 1) == ("torch", [])


def test_a_second_process_builds_nothing(monkeypatch, tmp_path, cache):
    log = tmp_path / "log"
    monkeypatch.setenv("CC", script(tmp_path / "logging-cc", f'echo "$*" >> {log}; exec cc "$@"'))
    assert run() == ("c", [])
    program = (
        "import torch, sferic; f = sferic.jit(lambda x: (x * 3).softmax(-1)); x = torch.randn(4, 8);"
        "torch.testing.assert_close(f(x), (x * 3).softmax(-1)); print(sferic.explain(f))"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert "The c executor ran" in done.stdout, done.stderr
    assert log.read_text().count("-shared") == 1


@pytest.mark.parametrize("kept", [0, 5000])
def test_a_truncated_kernel_is_built_again(monkeypatch, tmp_path, cache, kept):
    run()
    (built,) = cache.iterdir()
    # In another folder, since this process has the first file mapped.
    damaged = tmp_path / "damaged" / "c" / built.name
    damaged.parent.mkdir(parents=True, mode=0o700)
    damaged.write_bytes(built.read_bytes()[:kept])
    monkeypatch.setenv("SFERIC_CACHE_DIR", str(tmp_path / "damaged"))
    assert run() == ("c", [])
    assert damaged.stat().st_size == built.stat().st_size


@pytest.mark.parametrize("fault", ["is a file", "is read-only", "is open to others"])
def test_an_unusable_cache_folder_costs_one_warning(cache, fault):
    if fault == "is a file":
        cache.parent.write_text("")
    elif fault == "is read-only" and os.getuid() == 0:
        pytest.skip("root can write anywhere")
    else:
        cache.mkdir(parents=True)
        cache.chmod(0o500 if fault == "is read-only" else 0o777)
    executor, (message,) = run()
    assert executor == "c" and str(cache) in message and "SFERIC_CACHE_DIR" in message
    assert run(lambda x: x.exp() + 1) == ("c", [])
    assert not cache.is_dir() or not list(cache.iterdir())
