"""A tensor that a loop lengthens with `torch.cat` is not copied each time, and nobody can tell."""

import io
import pickle
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, ran_by, verify_traces

import sferic
from sferic.ir.runtime import spare_room


@pytest.fixture
def buffers(monkeypatch):
    """Has an item for each time that a tensor was copied to a buffer with spare room."""
    made, real = [], spare_room.empty_on_cpu
    monkeypatch.setattr(spare_room, "empty_on_cpu", lambda *args: made.append(args) or real(*args))
    return made


def attend(x, keys):
    return F.scaled_dot_product_attention(x, keys, keys)


def decoder(read=attend, after=lambda state, left: None):
    def decode(state, x, left):
        while left.max() > 0:
            state.keys = torch.cat([state.keys, x.sin()], -2)
            x = read(x, state.keys).tanh() + x / 2
            after(state, left)
            left = left - 1
        return x

    return decode


def new_state(length=3, batch=2):
    generator = torch.Generator().manual_seed(length)
    keys, x = (torch.randn(batch, 3, n, 16, generator=generator) for n in (length, 1))
    return types.SimpleNamespace(keys=keys, seen=[]), x


def traits(tensor):
    return tensor.stride(), tensor.storage_offset(), tensor.untyped_storage().nbytes(), tensor._base is None


def compare(fn, counts=(6, 40), error=None, **options):
    jitted = sferic.jit(fn, **{"strict": True, "executors": ["torch"]} | options)
    for length, count in enumerate(counts, 3):
        outcomes = []
        for each in (jitted, fn):
            state, x = new_state(length)
            with pytest.raises(error) if error else torch.no_grad():
                state.result = each(state, x, torch.full((2,), count))
            outcomes.append(vars(state))
        assert_same(*outcomes)
        ours, theirs = ([t for t in (o["keys"], *o["seen"]) if torch.is_tensor(t)] for o in outcomes)
        assert [*map(traits, ours)] == [*map(traits, theirs)]
        assert len({t.untyped_storage().data_ptr() for t in ours}) == len(
            {t.untyped_storage().data_ptr() for t in theirs}
        )
    return jitted


@pytest.mark.parametrize("executors", [["torch"], ["c"]], ids=str)
def test_copies_are_few_at_any_length(executors, buffers):
    jitted = compare(decoder(), counts=(6, 6, 500), executors=executors)
    assert 1 <= len(buffers) <= 10
    (entry,) = [entry for entry in jitted._entries if entry.lookalikes is not None]
    assert ("c_attention" in ran_by(jitted, "c", entry.unit.traces[-1])) == (executors == ["c"])
    verify_traces(jitted)


@pytest.mark.parametrize(
    ("read", "grows"),
    [
        (lambda x, keys: (x @ keys.mT).softmax(-1) @ keys, True),
        (
            lambda x, keys: attend(
                x.repeat(1, 2, 1, 1), keys[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)
            )[:, :3],
            True,
        ),
        (lambda x, keys: attend(x, keys) * keys.stride(1) / keys.numel() + keys.is_contiguous(), True),
        (lambda x, keys: x + keys.view(2, -1).mean(), False),
        (lambda x, keys: x + keys[:, :, -2:].mean(2, True), False),
        (lambda x, keys: attend(x, keys.mul_(0.9)), False),
        (lambda x, keys: attend(keys, keys).mean(2, True), False),
    ],
)
def test_what_reads_the_tensor(read, grows, buffers):
    compare(decoder(read))
    assert bool(buffers) == grows and len(buffers) < 5


def continue_twice(state, left):
    state.seen[:] = [torch.cat([state.keys, state.keys[:, :, :1] * 0], -2)]


def start_again(state, left):
    state.seen.append(state.keys)
    if left.max() % 8 == 0:
        state.keys = state.seen[-3] if len(state.seen) > 2 else state.keys


@pytest.mark.parametrize(
    ("after", "grows"),
    [
        (lambda state, left: state.seen.append(state.keys), True),
        (lambda state, left: state.seen.append(state.keys.mT), False),
        (lambda state, left: state.keys[:, :, 0].zero_() if left.max() % 8 == 0 else None, True),
        (continue_twice, False),
        (start_again, True),
    ],
)
def test_what_else_the_loop_does(after, grows, buffers):
    compare(decoder(after=after), counts=(6, 20))
    assert bool(buffers) == grows


def test_an_earlier_tensor_that_is_read_and_written(buffers):
    def decode(state, x, left):
        earlier = state.keys * 1
        while left.max() > 0:
            if left.max() % 4 == 0:
                earlier.add_(1)
            earlier, state.keys = state.keys, torch.cat([state.keys, x.sin()], -2)
            x, left = attend(x, state.keys), left - 1
        state.seen.append(earlier)
        return x

    compare(decode, counts=(7, 23))
    assert buffers


def test_an_untraced_line_sees_eagers_tensor(buffers):
    def save(state, left):
        if left.max() % 8 == 0:
            torch.save(state.keys, file := io.BytesIO())
            state.seen.append((len(file.getvalue()), state.keys.stride()))

    with warnings.catch_warnings(action="ignore"):
        compare(decoder(after=save), counts=(20, 30), strict=False)
    assert buffers


def test_a_handler_and_the_caller_see_eagers_tensor_after_an_error(buffers):
    table = torch.randn(9, 16)

    def decode(state, x, count):
        step = count * 0
        try:
            while (step < count).all():
                state.keys = torch.cat([state.keys, x + F.embedding(step[0], table)], -2)
                x, step = attend(x, state.keys), step + 1
        finally:
            state.seen.append(len(pickle.dumps(state.keys)) > 0 and state.keys.stride())

    with warnings.catch_warnings(action="ignore"):
        compare(decode, counts=(20, 20), error=IndexError, strict=False)
    assert buffers


def test_inference_mode_inside_the_call(buffers):
    compare(torch.inference_mode()(decoder()))
    assert buffers


def test_gradients_flow_through_ordinary_copies(buffers):
    fn = decoder()
    found = []
    for each in (sferic.jit(fn, strict=True, executors=["torch"]), fn):
        state, x = new_state()
        found.append(torch.autograd.grad(each(state, x.requires_grad_(), torch.full((2,), 6)).sum(), x))
    assert_same(*found)
    assert not buffers


def test_the_dynamic_cache_of_transformers(buffers):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, eos_token_id=None, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    options = {"max_new_tokens": 16, "do_sample": False, "return_dict_in_generate": True}
    ours, theirs = (
        generate(torch.tensor([[5, 6, 7]]), **options)
        for generate in (sferic.jit(model.generate, strict=True, executors=["torch"]), model.generate)
    )
    assert_same(ours.sequences, theirs.sequences)
    layers = [next(v for v in each.values() if hasattr(v, "layers")).layers[0] for each in (ours, theirs)]
    assert_same(*((layer.keys, layer.values) for layer in layers))
    assert traits(layers[0].keys) == traits(layers[1].keys)
    assert 2 <= len(buffers) <= 4
