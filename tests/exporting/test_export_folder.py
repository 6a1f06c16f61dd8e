"""The folder: damage, versions, overwriting, and machines that lack something."""

import json
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from helpers import assert_same
from torch import nn, randn

import sferic

VERSION_1, VERSION_2 = (Path(__file__).with_name(f"version_{number}") for number in (1, 2))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def model(folder):
    model = nn.Sequential(nn.Linear(4, 4), nn.GELU()).requires_grad_(False)
    sferic.export(model, (randn(2, 4),), folder)
    return model


def test_any_damage_is_found(model, folder):
    files = contents(folder)
    assert {path.suffix for path in files} == {".json", ".py", ".safetensors", ".c", ".h"}
    for name, data in files.items():
        middle = len(data) // 2
        for damaged in (data[:middle], data[:-3] + bytes([data[-3] ^ 1]) + data[-2:], None):
            (folder / name).unlink() if damaged is None else (folder / name).write_bytes(damaged)
            with pytest.raises(sferic.ExportError, match=f"damaged: .*{name}"):
                sferic.load(folder)
        (folder / name).write_bytes(data)
    manifest = json.loads(files[Path("manifest.json")])
    manifest["weights"]["0.weight"]["strides"].reverse()
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(sferic.ExportError, match=r"damaged: manifest\.json has changed"):
        sferic.load(folder)


def test_a_newer_format(model, folder):
    (folder / "manifest.json").write_text(json.dumps({"format": "sferic-export", "format_version": 99}))
    with pytest.raises(sferic.ExportError, match=r"format version 99, which is newer .* Upgrade Sferic"):
        sferic.load(folder)


def test_places_that_hold_no_export(tmp_path):
    with pytest.raises(FileNotFoundError, match="no export at"):
        sferic.load(tmp_path / "absent")
    with pytest.raises(sferic.ExportError, match="is not an export"):
        sferic.load(tmp_path)
    (tmp_path / "manifest.json").write_text("{}")
    before = contents(tmp_path)
    for place in (tmp_path, tmp_path / "manifest.json"):
        with pytest.raises(FileExistsError):
            sferic.export(torch.sin, (randn(2),), place)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("can_exchange", [True, False])
def test_overwriting_keeps_the_users_files(can_exchange, model, folder, monkeypatch):
    if not can_exchange:
        monkeypatch.setattr("sferic.exporting.folder._RENAME_EXCHANGE", -1)
    earlier, x = sferic.load(folder), randn(2, 4)
    (folder / "kernels" / "notes.txt").write_text("mine")
    (folder / "data").mkdir()
    (folder / "link").symlink_to("data")
    (folder.parent / "latest").symlink_to(folder)
    sferic.export(lambda x: x @ x.t(), (x,), folder.parent / "latest")
    assert_same(sferic.load(folder)(x), x @ x.t())
    assert_same(earlier(x), model(x))
    assert [path.read_text() for path in (folder / "kernels").iterdir()] == ["mine"]
    assert (folder / "link").is_symlink() and (folder / "data").is_dir()
    assert sorted(path.name for path in folder.parent.iterdir()) == ["export", "latest"]


def test_a_file_of_the_users_is_never_replaced(folder):
    sferic.export(lambda x: x @ x, (randn(2, 2),), folder)
    (folder / "fused_program.py").write_text("mine")
    before = contents(folder)
    with pytest.raises(FileExistsError, match=r"fused_program\.py is no part of the earlier export"):
        sferic.export(lambda x: x.exp() + 1, (randn(2),), folder)
    assert contents(folder) == before


@pytest.mark.parametrize("failure", [OSError("No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_earlier_export(failure, model, folder, monkeypatch):
    def fail(descriptor):
        raise failure

    before = contents(folder)
    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(type(failure)):
        sferic.export(torch.sin, (randn(2),), folder)
    assert contents(folder) == before and list(folder.parent.iterdir()) == [folder]


def test_without_a_compiler_torch_runs_it(model, folder, monkeypatch):
    moved, x = shutil.move(folder, folder.with_name("moved é")), randn(2, 4)
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.warns(UserWarning, match="no C compiler was found.*Torch runs the export"):
        loaded = sferic.load(moved)
    assert not loaded.uses_kernels
    assert_same(loaded(x), model(x))


def test_a_missing_custom_operator_is_named(folder):
    @torch.library.custom_op("export_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    sferic.export(lambda x: twice(x) + 1, (randn(2),), folder)
    assert_same(sferic.load(folder)(torch.ones(2)), torch.full((2,), 3.0))
    program = "import sferic, sys; sferic.load(sys.argv[1])"
    errors = subprocess.run([sys.executable, "-c", program, folder], capture_output=True, text=True).stderr
    assert "needs the operator export_test.twice.default: import the library" in errors


def test_the_folder_imports_nothing_of_sferics(model, folder):
    lines = [line for path in folder.rglob("*.py") for line in path.read_text().splitlines()]
    modules = {line.split()[1].partition(".")[0] for line in lines if line.startswith(("import ", "from "))}
    assert modules == {"ctypes", "math", "torch"}


class Frozen(nn.Module):
    """What version_1 was exported from. It uses each part of the format, and neither may ever change."""

    def __init__(self):
        super().__init__()
        self.table = torch.arange(24.0).sin().view(6, 4)
        self.head = self.table.t()
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        self.hidden = torch.zeros(4)

    def forward(self, tokens, options):
        self.calls += 1
        x = (self.table[tokens] * options["scale"] + self.hidden).softmax(-1)
        options["log"][0].add_(torch.rand(2))
        x = x * torch.tensor([1.0, 2, 3, 4]) if tokens.any() else -x
        self.hidden = x.mean(0)
        return types.SimpleNamespace(scores=x @ self.head, best=x.max(-1), calls=self.calls * len(tokens))


@pytest.mark.parametrize("kernels", [True, False])
def test_an_export_of_version_1_still_loads(kernels):
    before = contents(VERSION_1)
    model, loaded = Frozen(), sferic.load(VERSION_1, kernels=kernels)
    assert loaded.uses_kernels == kernels
    for tokens in ([1, 2, 3], [0, 0], [5], [4, 0, 1, 2, 2, 5, 3]):
        results = []
        for fn in (loaded, model):
            torch.manual_seed(len(tokens))
            log = torch.zeros(2)
            result = fn(torch.tensor(tokens), {"scale": 0.5, "log": [log]})
            results.append([result.scores, result.best.values, result.best.indices, result.calls, log])
        assert_same(*results)
    assert contents(VERSION_1) == before


def new_state():
    return types.SimpleNamespace(rows=torch.zeros(2, 4), total=torch.zeros(4), steps=0)


class Stateful(nn.Module):
    """What version_2 was exported from. It uses what that format adds, and neither may ever change."""

    def __init__(self):
        super().__init__()
        self.factors = nn.ParameterList(torch.arange(4.0).add(i).cos() for i in range(8))

    def forward(self, x, state):
        for factor in self.factors:
            x = (x * factor).softmax(-1)
        state.rows, state.steps = torch.cat([state.rows, x]), state.steps + 1
        state.total.add_(state.rows.sum(0))
        return state.total / state.steps


@pytest.mark.parametrize("kernels", [True, False])
def test_an_export_of_version_2_still_loads(kernels):
    before, states = contents(VERSION_2), (new_state(), new_state())
    model, loaded = Stateful().requires_grad_(False), sferic.load(VERSION_2, kernels=kernels)
    assert loaded.uses_kernels == kernels
    for _ in range(6):
        assert_same(loaded(x := randn(3, 4), states[0]), model(x, states[1]))
        assert_same(*map(vars, states))
    assert contents(VERSION_2) == before
