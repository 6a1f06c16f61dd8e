"""What a call in its steady state asks of the GPU, with torch's real graphs and Triton's real launcher."""

import null_gpu
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torchvision.models import resnet

import sferic
from sferic.executors.kernels.cache import cache_folder

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def randn(*shape, **options):
    return torch.randn(shape, device="cuda", **options)


def steady(fn, call, compiles=1, executors=("torch",), cuda_graphs=True):
    """The launches outside graphs, the replays and the waits of one call, after some that warm up."""
    jitted = sferic.jit(fn, executors and list(executors), strict=True, cuda_graphs=cuda_graphs)
    for _ in range(8):
        call(jitted)
    with null_gpu.counting() as counts:
        call(jitted)
    assert (sferic.stats(jitted).compiles, sferic.stats(jitted).fallbacks, counts.captures) == (
        compiles,
        [],
        0,
    )
    return counts.launches, counts.replays, counts.waits


def test_a_fused_kernel_is_one_launch():
    x = randn(64, 128)
    assert steady(lambda x: F.silu(x).softmax(1), lambda fn: fn(x), executors=None, cuda_graphs=False) == (
        1,
        0,
        0,
    )


def test_writes_of_constants_are_captured():
    def fn(x, mask):
        y = x * 2
        y[:, 0] = 1.0
        y[mask] = 0
        return y

    x = randn(4, 4)
    mask = x > 0
    assert steady(fn, lambda fn: fn(x, mask)) == (1, 1, 0)  # the launch copies the result out


@pytest.mark.parametrize(
    ("kernel", "dropout", "replays"),
    [("FLASH", 0.1, 2), ("CUDNN", 0.0, 2), ("EFFICIENT", 0.0, 2), ("EFFICIENT", 0.1, 4)],
)
def test_attention_is_captured_unless_it_reads_a_seed_on_the_cpu(kernel, dropout, replays):
    def fn(x):
        x = x.sin().cos().exp()
        return F.scaled_dot_product_attention(x, x, x, dropout_p=dropout).sin().cos().exp()

    x = randn(2, 4, 64, 64, dtype=torch.bfloat16, requires_grad=True)
    with sdpa_kernel(getattr(SDPBackend, f"{kernel}_ATTENTION")):
        assert steady(fn, lambda fn: torch.autograd.grad(fn(x).sum(), x))[1:] == (replays, 0)


def test_dropout_in_a_checkpoint_runs_between_graphs():
    def fn(x):
        def inner(t):
            return F.dropout(t.sin().cos().exp()).sin().cos().exp()

        return torch.utils.checkpoint.checkpoint(inner, x, use_reentrant=False)

    x = randn(8, 8, requires_grad=True)
    assert steady(fn, lambda fn: torch.autograd.grad(fn(x).sum(), x))[1:] == (4, 0)


def test_cudnns_layers_replay_both_passes():
    def fn(x):
        return recurrent(convolving(x).flatten(2))[0]

    convolving = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)).cuda()
    recurrent, x = nn.LSTM(9, 8).cuda(), randn(2, 3, 8, 8)
    assert steady(fn, lambda fn: fn(x).sum().backward())[1:] == (2, 0)


def test_a_resnet_replays_both_passes():
    model, x = resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1]).cuda(), randn(2, 3, 32, 32)
    assert steady(model, lambda fn: fn(x).sum().backward())[1:] == (2, 0)


def training_step(model, optimizer, x):
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(x).float().square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


@pytest.mark.parametrize(
    ("kind", "options", "rate", "launches"),
    [
        ("AdamW", {"fused": True}, 1.0, 1),
        ("AdamW", {"fused": True}, 0.9, 2),
        ("AdamW", {"capturable": True}, 1.0, 1),
        ("AdamW", {}, 0.9, 2),
        ("RMSprop", {}, 1.0, 1),
    ],
)
def test_a_training_step_with_its_optimizer_is_one_replay(kind, options, rate, launches):
    """The first step makes the optimizer's state. One launch copies results, and one stores new numbers."""

    def call(fn):
        fn(model, optimizer, x)
        schedule.step()

    model, x = nn.Sequential(nn.Linear(16, 16), nn.GELU()).cuda(), randn(8, 16)
    optimizer = getattr(torch.optim, kind)([{"params": [p]} for p in model.parameters()], **options)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, rate)
    assert steady(training_step, call, compiles=2, executors=None) == (launches, 1, 0)
    assert options or [state["step"].item() for state in optimizer.state.values()] == [9, 9]


def language_model(name):
    cls = getattr(transformers, name)
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 256}
    tokens = {"vocab_size": 100, "bos_token_id": 0, "eos_token_id": 0}
    return cls(cls.config_class(**tokens, **sizes)).to("cuda", torch.bfloat16)


@pytest.mark.parametrize(
    ("name", "graphs"), [("LlamaForCausalLM", 3), ("GPT2LMHeadModel", 7), ("BertForMaskedLM", 3)]
)
def test_a_transformers_model_trains_in_graphs_and_never_waits(name, graphs):
    """Backward has two traces. GPT-2 has a seed on the CPU."""

    def call(fn):
        model.zero_grad()
        fn(ids, labels=ids, use_cache=False).loss.backward()

    model, ids = language_model(name).train(), torch.zeros(2, 16, dtype=torch.long, device="cuda")
    call(model)
    with null_gpu.counting() as eager:
        call(model)
    launches, replays, waits = steady(model, call)
    assert replays == graphs and waits == 0 and launches < eager.launches / 4


@pytest.mark.parametrize("has_mask", [False, True])
def test_a_transformers_models_whole_step_is_one_replay(has_mask):
    """It tests the mask, or else its own positions. A mask's first test fails here, and a second follows."""

    def step(ids, mask):
        model(ids, mask, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    model, ids = (
        language_model("LlamaForCausalLM").train(),
        torch.zeros(2, 16, dtype=torch.long, device="cuda"),
    )
    optimizer, mask = torch.optim.AdamW(model.parameters()), torch.ones_like(ids) if has_mask else None
    step(ids, mask)
    assert steady(step, lambda fn: fn(ids, mask), executors=None)[1:] == (1, 2 * has_mask)


def test_a_contest_runs_both_sides_and_a_tie_keeps_the_kernel():
    def fn(q, cache, mask):
        return F.scaled_dot_product_attention(q, cache, cache, mask)

    q, cache = (randn(1, 8, length, 64, dtype=torch.bfloat16) for length in (1, 1024))
    mask = randn(1, 1, 1, 1024) > 0
    assert steady(fn, lambda fn: fn(q, cache, mask), executors=None, cuda_graphs=False) == (2, 0, 0)
    assert b"kernel" in [path.read_bytes() for path in cache_folder("triton").glob("*.choice")]


def test_a_tie_leaves_a_product_with_an_epilogue_to_torch():
    x, weight = (randn(rows, 1024, dtype=torch.bfloat16) for rows in (32, 512))
    counts = steady(lambda x: F.linear(x, weight).relu(), lambda fn: fn(x), executors=None, cuda_graphs=False)
    assert counts == (2, 0, 0)
    assert b"torch" in [path.read_bytes() for path in cache_folder("triton").glob("*.choice")]


@torch.no_grad()
def test_decoding_with_a_static_cache_is_one_replay_for_each_token():
    model = language_model("LlamaForCausalLM").eval()
    cache, ids = (
        transformers.StaticCache(model.config, 32),
        torch.zeros(1, 8, dtype=torch.long, device="cuda"),
    )
    model(ids, past_key_values=cache)
    token = ids[:, :1].clone()
    assert steady(model, lambda fn: fn(token, past_key_values=cache), executors=None) == (1, 1, 0)
