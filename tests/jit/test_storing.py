"""Traces last on disk. A second jitted function stands for a new process, and one test starts real ones."""

import copy
import dataclasses
import importlib.util
import os
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, ran_by, verify_traces
from subclass_zoo import PackedInt4
from torch import nn

import sferic
from sferic.executors import OperatorExecutor
from sferic.executors.kernels import cache
from sferic.storing import background, files, keys


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    """The kernels stay where the other tests have them."""
    monkeypatch.setenv("SFERIC_STORE_TRACES", "1")
    monkeypatch.setattr(files, "cache_folder", lambda kind: tmp_path)
    yield tmp_path
    background.finish()


def restarted(fn, **options):
    background.finish()
    return sferic.jit(fn, **{"strict": True} | options)


def is_from_disk(jitted):
    return sferic.stats(jitted).loads == sferic.stats(jitted).compiles > 0


def small(x):
    return (x * 2).tanh().sum(-1)


def stored_small():
    restarted(small)(x := torch.randn(3, 4))
    background.finish()
    return x


def network():
    return nn.Sequential(nn.Linear(32, 48), nn.LayerNorm(48), nn.GELU(), nn.Linear(48, 8))


# ----- What is stored


@pytest.mark.parametrize("frozen", [False, True])
def test_a_trace_serves_other_weights_and_sizes(frozen):
    with torch.no_grad():
        first = restarted(network(), frozen=frozen)
        for rows in (3, 5):
            first(torch.randn(rows, 32))
        second = restarted(model := network(), frozen=frozen)
        for rows in (7, 3000, 2, 9):
            assert_same(second(x := torch.randn(rows, 32)), model(x))
            model[0].weight.mul_(0.5)
    assert is_from_disk(second) and ran_by(second, "c") and "loaded from disk" in sferic.explain(second)
    assert str(sferic.last_traces(second)[-1]) == str(sferic.last_traces(first)[-1])
    verify_traces(second)


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_training_trace(create_graph):
    for model in (network(), network()):
        jitted = restarted(model, dynamic=True)
        for rows in (3, 500):
            x, gradients = torch.randn(rows, 32), []
            for run in (jitted, model):
                loss = run(x).square().mean()
                gradients.append(torch.autograd.grad(loss, [*model.parameters()], create_graph=create_graph))
            assert_same(*gradients)
    assert is_from_disk(jitted) and ran_by(jitted, "c", sferic.last_backward_traces(jitted)[-1])


def test_a_subclass_with_writes_effects_and_branches():
    def step(x, weight, cache, log):
        cache[len(log)] = y = F.linear(x, weight)
        log.append("step")
        return y + 1 if y.sum() > 0 else y - 1

    for _ in range(2):
        jitted, weight = restarted(step), PackedInt4.quantize(torch.rand(16, 64), interleaved=True)
        for sign in (1, -1, -1, 1):
            x, states = sign * torch.rand(1, 64), [(torch.zeros(2, 1, 16), ["start"]) for _ in range(2)]
            assert_same(jitted(x, weight, *states[0]), step(x, weight, *states[1]))
            assert_same(*states)
    assert is_from_disk(jitted) and sferic.stats(jitted).loads == 2, sferic.explain(jitted)


def test_the_pieces_of_a_loop():
    @torch.no_grad()
    def halve(x):
        def inner(x):
            while x.max() > 1:
                x = x * 0.5
            return x

        return inner(x + 1) - 1

    for powers in ((3, 6), (40, 2)):
        jitted = restarted(halve)
        for power in powers:
            assert_same(jitted(x := torch.rand(4) + 2.0**power), halve(x))
    assert is_from_disk(jitted) and "which goes on at" in sferic.explain(jitted)


def test_an_error_in_a_loaded_trace_is_eagers():
    def look_up(table, index):
        return table[index] * 2

    for _ in range(2):
        (jitted := restarted(look_up))(torch.ones(4), torch.tensor([1]))
    with pytest.raises(IndexError):
        jitted(torch.ones(4), torch.tensor([4]))
    assert is_from_disk(jitted)


# ----- What makes a miss

PROGRAM = """
import torch

SCALE = 2

def helper(x, shift=1):
    return x.sin() + shift

class Model(torch.nn.Module):
    power = 2

    def forward(self, x):
        return helper(x) ** self.power * SCALE
"""


def imported(path, source, monkeypatch):
    if not path.exists() or path.read_text() != source:
        path.write_text(source)
        os.utime(path, ns=(0, 0))  # so that the code itself has to tell
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(path.stem, path))
    monkeypatch.setitem(sys.modules, path.stem, module)
    exec(compile(source, path, "exec"), vars(module))
    return module


@pytest.mark.parametrize(
    "edit",
    [None, ("sin", "cos"), ("SCALE = 2", "SCALE = 3"), ("power = 2", "power = 3"), ("=1", "=5")],
    ids=str,
)
def test_a_change_to_the_code_is_a_miss(edit, folder, monkeypatch):
    x = torch.randn(4)
    for source in (PROGRAM, PROGRAM.replace(*edit) if edit else PROGRAM):
        jitted = restarted(model := imported(folder / "program.py", source, monkeypatch).Model())
        assert_same(jitted(x), model(x))
        background.finish()
    assert is_from_disk(jitted) == (edit is None)
    assert ("The closest trace on disk needs" in sferic.explain(jitted)) == (edit is not None)


def test_a_library_that_was_installed_again_is_a_miss(folder, monkeypatch):
    library = imported(path := folder / "library.py", PROGRAM, monkeypatch)
    restarted(library.helper)(x := torch.randn(4))
    jitted = restarted(library.helper)
    os.utime(path)
    jitted(x)
    assert not is_from_disk(jitted) and "the module library is unchanged" in sferic.explain(jitted)


CHANGES = {
    "nothing": lambda patch: None,
    "torch": lambda patch: patch.setattr(torch, "__version__", "9.0"),
    "torch's files": lambda patch: patch.setattr(keys, "_TORCH", []),
    "Sferic": lambda patch: patch.setattr(keys, "_SFERIC", "another"),
    "the processor": lambda patch: patch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "other"),
    "the compiler": lambda patch: patch.setenv("CC", "cc -O1"),
    "oneDNN": lambda patch: patch.setattr(type(torch.backends.mkldnn), "enabled", False),
    "the switch": lambda patch: patch.setenv("SFERIC_STORE_TRACES", "0"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_surroundings_is_a_miss(change, monkeypatch):
    x = stored_small()
    monkeypatch.setattr(keys, "_software", keys._software.__wrapped__)
    CHANGES[change](monkeypatch)
    assert_same((jitted := restarted(small))(x), small(x))
    assert is_from_disk(jitted) == (change == "nothing")


@pytest.mark.parametrize("options", [{"executors": []}, {"dynamic": True}, {"functionalize": False}], ids=str)
def test_other_options_are_a_miss(options):
    x = stored_small()
    assert_same((jitted := restarted(small, **options))(x), small(x))
    assert not is_from_disk(jitted)


class Holder:
    pass


def by_address(x, a, b):
    table = {}
    table[id(a)] = 2
    return x * (table.get(id(b)) or 3)


def test_an_address_that_is_only_a_key_is_replaced():
    x, (a, b, c, d) = torch.ones(2), [Holder() for _ in range(4)]
    restarted(by_address)(x, a, b)
    assert_same((jitted := restarted(by_address))(x, c, d), x * 3)
    assert_same(jitted(x, c, d), x * 3)
    assert is_from_disk(jitted), sferic.explain(jitted)
    assert_same(restarted(by_address)(x, c, c), x * 2)


def leaving_address(a):
    table = {}
    table[id(a)] = 1
    return table


@pytest.mark.parametrize("fn", [leaving_address, lambda a: id(a) % 1024, lambda a: f"{id(a)}", hash])
def test_any_other_address_is_a_miss(fn):
    for holder in [Holder(), Holder()]:
        assert restarted(fn)(holder) == fn(holder)


@torch.library.custom_op("sferic_storing::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("fn", "options", "reason"),
    [
        (small, {"transforms": [lambda trace: trace]}, "it went through a transform"),
        (small, {"executors": [OperatorExecutor("mine")]}, "it was offered to the executor mine"),
        (lambda x: twice(x), {}, "it calls sferic_storing.twice"),
    ],
)
def test_explain_says_why_a_trace_is_not_stored(fn, options, reason, folder):
    (jitted := restarted(fn, **options))(torch.ones(3))
    assert f"Not stored on disk: {reason}" in sferic.explain(jitted) and not [*folder.iterdir()]


# ----- The files


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [lambda c: b"", lambda c: c[: len(c) // 2], lambda c: flipped(c, 200), lambda c: flipped(c, len(c) // 2)],
)
def test_a_damaged_entry_is_traced_again_and_replaced(damage, folder):
    x = stored_small()
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    for is_loaded in (False, True):
        assert_same((jitted := restarted(small))(x), small(x))
        assert is_from_disk(jitted) == is_loaded


def test_an_entry_whose_kernel_is_gone_is_traced_again(monkeypatch, folder):
    x = stored_small()
    monkeypatch.setenv("SFERIC_CACHE_DIR", str(folder / "empty"))
    assert_same((jitted := restarted(small))(x), small(x))
    assert not is_from_disk(jitted) and ran_by(jitted, "c")


def test_a_full_disk_costs_only_the_entry(monkeypatch):
    def refuse(path, content):
        raise OSError("No space left on device")

    monkeypatch.setattr(files, "write_whole", refuse)
    assert_same((jitted := restarted(small))(x := torch.ones(3)), small(x))
    assert "Not stored on disk: OSError: No space left" in sferic.explain(jitted)


def test_the_store_is_private_and_bounded(monkeypatch, folder):
    monkeypatch.setattr(files, "cache_folder", cache.cache_folder)
    monkeypatch.setenv("SFERIC_CACHE_DIR", str(folder))
    restarted(small, executors=[])(torch.ones(3))
    background.finish()
    (path,) = (folder / "traces").iterdir()
    assert not (path.stat().st_mode | path.parent.stat().st_mode) & 0o077
    for old in (path, folder / ".trimmed"):
        os.utime(old, (0, 0))
    monkeypatch.setenv("SFERIC_CACHE_MB", "0")
    cache.cache_folder("traces")
    assert not path.exists()


SCRIPT = """
import torch, sferic

model = torch.nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True)
jitted, hashing = sferic.jit(model, strict=True, dynamic=True), sferic.jit(lambda: hash("text"), strict=True)
for length in (5, 300):
    x = torch.randn(2, length, 32)
    losses = [run(x).sin().mean() for run in (jitted, model)]
    torch.testing.assert_close(*(torch.autograd.grad(loss, [*model.parameters()]) for loss in losses))
assert hashing() == hash("text")
print(sferic.stats(jitted).compiles - sferic.stats(jitted).loads)
"""


def test_processes_that_start_together_leave_traces_for_the_next(folder):
    (script := folder / "train.py").write_text(SCRIPT)

    def start(seed):
        environment = os.environ | {"PYTHONHASHSEED": str(seed), "OMP_NUM_THREADS": "1"}
        return subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, env=environment)

    def traced_by(process):
        printed = process.communicate()[0]
        assert process.returncode == 0
        return int(printed)

    assert sum(map(traced_by, [start(1), start(2)])) > 0
    assert traced_by(start(3)) == 0


def test_a_trace_that_ends_at_a_break_is_not_stored(folder):
    def fn(x):
        (y := x * 2).data_ptr()
        return y

    with warnings.catch_warnings(action="ignore"):
        (jitted := restarted(fn, strict=False))(torch.ones(3))
        assert "Not stored on disk: it ends before a line" in sferic.explain(jitted)
        files_written = len([*folder.rglob("*.*")])
        (again := restarted(fn, strict=False))(torch.ones(3))
    assert sferic.stats(again).loads == files_written == 1


@dataclasses.dataclass
class Settings:
    stamp: int
    scale: float = 2.0


def test_a_hash_that_is_only_copied_may_differ():
    def copies(x, settings):
        return x * settings.scale, copy.deepcopy(settings).stamp

    def uses(x, settings):
        return x * (settings.stamp % 7)

    for fn, loads in ((copies, 1), (uses, 0)):
        for stamp in (8217748340152171265, -3170219046823745127):
            arguments = torch.ones(3), Settings(stamp)
            assert_same((jitted := restarted(fn))(*arguments), fn(*arguments))
        assert sferic.stats(jitted).loads == loads
