"""A wheel holds every source file, and works away from the checkout."""

import os
import pathlib
import shutil
import subprocess
import sys
import zipfile

ROOT = pathlib.Path(__file__).parent.parent
PACKAGES = {"jit": "sferic", "ir": "sferic/ir", "executors": "sferic/executors"}
PROGRAM = """
import importlib.metadata, sferic, torch
assert callable(importlib.metadata.entry_points(group="torch_dynamo_backends")["sferic"].load())
f = sferic.jit(lambda x: x.sin() + 1, strict=True)
torch.testing.assert_close(f(torch.zeros(3)), torch.ones(3))
print(sferic.__file__, sferic.explain(f))
"""


def test_wheel(tmp_path):
    source, installed, expected = tmp_path / "source", tmp_path / "installed", set()
    for folder, package in PACKAGES.items():
        copy = shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
        expected |= {f"{package}/{path.relative_to(copy)}" for path in copy.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True)

    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        wheel.extractall(installed)
    environment = {**os.environ, "PYTHONPATH": str(installed)}
    output = subprocess.check_output(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment, text=True
    )
    assert output.startswith(str(installed)) and "The c executor ran" in output
