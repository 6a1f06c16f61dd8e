"""The product of a row shares its launch with its neighbours, and so a decoder's layer takes five."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import assert_same, check, ran_by
from int8_weight import quantize

import sferic

pytest.importorskip("triton")
import gpu_report

from sferic.executors.triton import blocks, tuning

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLOAT = {"rtol": 1e-4, "atol": 1e-4}


def arguments(device=DEVICE):
    floats = (torch.randn(shape, device=device) / 4 for shape in [(1, 72), (96, 72), (24, 72)])
    return [*floats, torch.randint(9, (1,), device=device)]


def counted(x, long, short, count):
    place = count * 2
    count.add_(1)
    return F.linear(x, long), F.linear(x, short), place


def test_products_of_any_lengths_and_a_counter_share_a_launch():
    jitted = check(counted, arguments, ["triton"], calls=2, **FLOAT)
    assert len(ran_by(jitted, "triton")) == 1 and not ran_by(jitted, "torch")
    jitted(*(args := arguments()))
    assert args[3]._version == 1


def test_a_shared_launch_takes_symbolic_numbers_and_has_gradients():
    def fn(x, long, short, count, step):
        count.add_(step)
        return torch.cat((F.linear(x, long), F.linear(x, short) * step), 1)

    jitted = sferic.jit(fn, ["triton"], strict=True)
    for step in 2, 3, 2**40:
        x, long, short, count = arguments()
        results = [
            (y := each(x.requires_grad_(), long, short, own, step), own, torch.autograd.grad(y.sum(), x))
            for each, own in ((jitted, count.clone()), (fn, count))
        ]
        assert_same(*results, **FLOAT)
    assert sferic.stats(jitted).compiles == 2 and ran_by(jitted, "triton")[0].endswith("_shared")


def overwrites_the_row(x, long, short, count):
    first = F.linear(x, long)
    x.mul_(2)
    return first, F.linear(x, short)


def reads_a_result(x, long, short, count):
    first = F.linear(x, long)
    return first, first.flip(1), F.linear(x, short)


def with_torch_in_between(x, long, short, count):
    first, seen = F.linear(x, long), count.median()
    count.add_(seen)
    return first, count.median()


@pytest.mark.parametrize("fn", [overwrites_the_row, reads_a_result, with_torch_in_between])
def test_kernels_that_depend_on_each_other_keep_their_order(fn):
    assert len(ran_by(check(fn, arguments, ["triton"], calls=2, **FLOAT), "triton")) > 1


def test_tuning_and_an_export_count_once(driver, tmp_path, monkeypatch):
    from fake_driver import OnFakeGpu, load_on_fake_gpu

    def run_all(launches, device):
        tried.extend(launch() for launch in launches)
        return 0

    monkeypatch.setenv("SFERIC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(
        blocks, "for_held_rows", lambda *sizes: tuple(blocks.Blocks(n, 1, 4) for n in (16, 32))
    )
    monkeypatch.setattr(tuning, "fastest", run_all)
    jitted, tried = sferic.jit(counted, [OnFakeGpu()], strict=True), []

    def compare(fn):
        args = arguments("cpu")
        copies = [x.clone() for x in args]
        driver.launches.clear()
        assert_same((fn(*args), args), (counted(*copies), copies), **FLOAT)
        return len(driver.launches)

    assert compare(jitted) == 3 and len(tried) == 2
    sferic.export(jitted, arguments("cpu"), tmp_path / "export")
    assert compare(load_on_fake_gpu(tmp_path / "export", driver, monkeypatch)) == 1


def decoder(name, attention, device, dtype, layers, **options):
    """With a static cache that holds a prompt, and the next token."""
    cls = getattr(transformers, f"{name}ForCausalLM")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = cls.config_class(
        vocab_size=64, num_hidden_layers=layers, attn_implementation=attention, **sizes | options
    )
    with torch.device(device):
        model, cache = (
            cls(config).to(dtype).eval().requires_grad_(False),
            transformers.StaticCache(config, 512),
        )
        if device == "meta":
            cache.early_initialization(1, 2, config.hidden_size // 4, dtype, torch.device(device))
        else:
            model(torch.randint(64, (1, 5)), past_key_values=cache)
        return model, cache, torch.randint(64, (1, 1))


@pytest.mark.parametrize(
    ("name", "attention", "convert"),
    [("Llama", "sdpa", None), ("Qwen2", "eager", quantize), ("Mistral", "sdpa", None)],
)
@torch.no_grad()
def test_a_layer_of_transformers_takes_five_launches(name, attention, convert):
    model, cache, token = decoder(name, attention, "meta", torch.bfloat16, 3, hidden_size=512)
    for linear in (module for module in model.modules() if convert and isinstance(module, torch.nn.Linear)):
        linear.weight = torch.nn.Parameter(convert(linear.weight), requires_grad=False)
    (trace,) = gpu_report.planned(lambda token: model(token, past_key_values=cache).logits, [token])
    assert gpu_report.library_calls([trace]) == 0
    places = [i for i, f in enumerate(gpu_report.functions_of([trace])) if "ticket" in f.source]
    assert [later - earlier for earlier, later in itertools.pairwise(places)] == [5, 5]


@torch.no_grad()
def test_llama_decodes_as_in_eager(monkeypatch):
    """Its cache is written inside a `try`, for which only the CPU would have to keep old rows."""
    monkeypatch.setattr("sferic.ir.passes.old_values._only_asserts", lambda bound: True)
    model, cache, token = decoder("Llama", "sdpa", DEVICE, torch.float32, 2)
    jitted, caches = sferic.jit(model, ["triton"], strict=True), (cache, copy.deepcopy(cache))
    for _ in range(2):
        results = [
            (
                fn(token, past_key_values=own).logits,
                [(x.keys, x.values, x.cumulative_length) for x in own.layers],
            )
            for fn, own in zip((jitted, model), caches)
        ]
        assert_same(*results, **FLOAT)
    lines = sferic.last_traces(jitted)[-1].bound_symbols
    assert [len(line.writes) for line in lines if line.sym.name == "triton_attention"] == [2, 2]
