"""The built-in executors use nothing that a third party cannot."""

import ast
import importlib
import pathlib
import re
import shutil
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, ran_by

import sferic

ROOT = pathlib.Path(__file__).parents[2]
PUBLIC_MODULES = ("sferic.ir", "sferic.ir.sizes", "sferic.executors", "sferic.executors.toolkit")
FOLDERS = sorted(path.parent for path in (ROOT / "executors").glob("*/__init__.py"))
BACK_END = re.compile(rf"sferic\.executors\.({'|'.join(folder.name for folder in FOLDERS)})\b")


def imports(paths):
    """Each module of Sferic's that the files import, with a name that they take from it."""
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert not node.level
                yield from (
                    (path, node.module, a.name) for a in node.names if node.module.startswith("sferic")
                )
            elif isinstance(node, ast.Import):
                assert not any(alias.name.startswith("sferic") for alias in node.names)


def test_they_import_only_public_names():
    modules = map(importlib.import_module, PUBLIC_MODULES)
    public = {(name, id(getattr(module, name))) for module in modules for name in module.__all__}
    files = [ROOT / "executors/torch_executor.py", *(path for f in FOLDERS for path in f.glob("*.py"))]
    private = [
        f"{path.relative_to(ROOT)}: {module}.{name}"
        for path, module, name in imports(files)
        if not BACK_END.match(module) and (name, id(getattr(sys.modules[module], name))) not in public
    ]
    assert not private, "do without these, or export them from sferic.executors.toolkit"


def test_only_the_registry_knows_them():
    """Export, which stores their kernels, does too. Guards use C, and stored traces the kernels' folder."""
    files = [*(ROOT / "jit").rglob("*.py"), *(ROOT / "ir").rglob("*.py"), *(ROOT / "executors").glob("*.py")]
    others = [path for path in files if path.name != "registry.py" and "exporting" not in path.parts]
    known = {name for _, module, name in imports(others) if BACK_END.match(module)}
    assert known <= {
        "cache_folder",
        "mark_as_used",
        "write_whole",
        "find_compiler",
        "CompilerError",
        "tensor_memory",
    }


@pytest.fixture
def theirs(tmp_path, monkeypatch):
    """A copy of the back ends as a package of its own, which shares no class with them."""
    for folder in FOLDERS:
        copy = shutil.copytree(folder, tmp_path / "theirs" / folder.name)
        for path in copy.glob("*.py"):
            path.write_text(BACK_END.sub(r"theirs.\1", path.read_text()))
    monkeypatch.syspath_prepend(tmp_path)
    executor = importlib.import_module("theirs.c").CExecutor()
    executor.name = "theirs"
    yield executor
    for name in [name for name in sys.modules if name.partition(".")[0] == "theirs"]:
        del sys.modules[name]


def embed(table, picks):
    try:
        return F.layer_norm(F.embedding(picks, table), (8,)).tanh().sum(0)
    except IndexError:
        return table.sum(0)


@pytest.mark.filterwarnings("ignore:Sferic runs embed eagerly")
def test_copy_in_another_package_does_all_that_the_original_does(theirs):
    copy, original = (sferic.jit(embed, executors=[e], strict=True, dynamic=True) for e in (theirs, "c"))
    table = torch.randn(5, 8, requires_grad=True)
    for picks in (torch.tensor([1, 4, 2]), torch.tensor([0, 0, 3, 1]), torch.tensor([1, 9, 2])):
        results = [fn(table, picks) for fn in (copy, original, embed)]
        gradients = [torch.autograd.grad(result[0], table) for result in results]
        assert_same((results[0], gradients[0]), (results[2], gradients[2]))
    for traces in (sferic.last_traces, sferic.last_backward_traces):
        kernels = ran_by(copy, "theirs", traces(copy)[-1])
        assert kernels and [k.replace("theirs", "c") for k in kernels] == ran_by(
            original, "c", traces(original)[-1]
        )
    counts = [(s.compiles, s.hits, len(s.fallbacks)) for s in map(sferic.stats, (copy, original))]
    assert counts[0] == counts[1]
