"""What crossed programs are made of. Each row names the feature that it counts for.

Every tensor of a program is [batch, length, width]. In a row's text, {a} and {b} are earlier tensors and {v}
is the new one. {of_a} is any expression of {a}, and {of_t} one of `t`, which is how rows nest. The other
fields are in WEIGHTS, and the bare names are in vocabulary.py. A row that eager refuses is drawn again.
"""

import random
from typing import NamedTuple

import torch


class Row(NamedTuple):
    feature: str
    text: str


def rows(feature, *texts):
    return [Row(feature, text) for text in texts]


# Each gives the arguments of `weight`, from the operand's width and another. Sizes come from small sets, so
# that programs share kernels.
WEIGHTS = {
    "dense": lambda width, other: ("plain", other, width),
    "square": lambda width, other: ("plain", width, width),
    "bias": lambda width, other: ("plain", width),
    "filter": lambda width, other: ("plain", width, width // 8, 3),
    "full_filter": lambda width, other: ("plain", width, width, 3),
    "taps": lambda width, other: ("plain", width, 1, 3),
    "table": lambda width, other: ("plain", 16, width),
    "large": lambda width, other: ("plain", 512, 1024),
    "few": lambda width, other: ("plain", 6, width, width),
    "many": lambda width, other: ("plain", 8, width, width),
    "int8": lambda width, other: ("int8", other, width),
    "int4": lambda width, other: ("int4", other, width),
    "float8": lambda width, other: ("float8", other, width),
    "dynamic_int8": lambda width, other: ("dynamic int8", other, width),
    "dynamic_int4": lambda width, other: ("dynamic int4", other, width),
    "packed": lambda width, other: ("packed int4", other, width),
    "scaled": lambda width, other: ("scaled", other, width),
}

POINTWISE = rows(
    "pointwise operators",
    "{a} * 2",
    "{a}.tanh()",
    "F.gelu({a})",
    "{a}.relu()",
    "{a} * {bias}",
    "{a} + {b}",
    "F.silu({a}) * {b}",
    "torch.sgn({a}) * {a}.abs().log1p()",
    "{a} / {a}.shape[1]",
    "torch.where({b} > 0, {a}, 0.5)",
)
REDUCTIONS = rows(
    "reductions",
    "{a}.softmax(-1)",
    "{a}.softmax(1)",
    "F.layer_norm({a}, {a}.shape[-1:], {bias})",
    "F.rms_norm({a}, {a}.shape[-1:])",
    "{a} - {a}.mean(1, True)",
    "{a}.sum(1, True)",
    "{a}.amax(1, True)",
    "{a} - {a}.amax(-1, True)",
    "{a} * (({a}.detach() * 1e-24).std(-1, keepdim=True) * 1e24)",  # whose squares underflow
)
REDUCTIONS += rows(
    "scans and extremes",
    "{a}.cumsum(1) / {a}.shape[1]",
    "({a} * {b}.sigmoid()).flip(-1).cumsum(-1).flip(-1) / 8",
    "{a}.logcumsumexp(1)",
    "{a} - {a}.max(-1, True).values",
    "{a}.gather(1, ids[..., None].argmin(1, True).expand(-1, 1, {a}.shape[-1]) % {a}.shape[1])",
) + rows(
    "scatters",
    "{a}.index_add(1, rows_of({a}, ids), {a}.tanh() / {a}.shape[1])",
    "{a}.new_zeros({a}.shape).index_reduce_(1, rows_of({a}, ids), {a} * 2, 'mean')",
    "{a}.scatter_add(2, ids[:, :1, None].expand(-1, {a}.shape[1], 3), {a}[..., :3].sin())",
    "{a}.index_put((torch.arange(len({a}))[:, None], ids[:, :2] % 1), {a}[:, :1] / 2, accumulate=True)",
)
SLICES = rows(
    "slices",
    "{a}[:, -1:]",
    "({a} * 2)[:, -1:]",
    "({a} + 1)[:, -2:]",
    "{a}[-1:]",
    "{a}[:, 1:]",
    "{a}[:, ::2]",
    "{a}[:, {a}.shape[1] // 2 :]",
    "{a}[..., -32:]",
    "{a}.mT.contiguous().mT",
    "torch.cat([{a}, {b}], 1)",
    "torch.cat([-{a}[..., 16:], {a}[..., :16]], -1)",
    "{a}.flip(1)",
    "F.pad({a}, (0, 0, 2, 0))",
) + rows("offsets", "{a}[:, n:]", "{a}[:, :n]", "({a} * 2)[:, n : n + 1]", "{a}.roll(n, 1)")
SLICES += rows(
    "formulas of sizes",
    "{a}[:, : min({a}.shape[1], 6)]",
    "F.pad({a}, (0, 0, 0, math.ceil({a}.shape[1] / 4.0) * 4 - {a}.shape[1]))",
    "{a}[:, : int({a}.shape[1] * min(0.9, 20 / max({a}.shape[:2]))) + 1]",
)
SLICES += rows("integers past 64 bits", "{a} * (n + 2**63 - 3) / 2.0**63")
PRODUCTS = [
    *rows("products", "F.linear({a}, {dense})", "F.linear({a}, {square}, {bias})", "{a} @ {square}") * 2,
    *rows(
        "products",
        "{a}[:, -3:] @ {b}.mT @ {b} / 32",
        "F.silu(F.linear({a}, {square})) * F.linear({a}, {square}.flip(0), {bias}) + {a}",
        "({a} @ {square}).mT.contiguous().mT",
        "F.linear({a}[:, -2:].repeat(1, 1, 1024 // {a}.shape[-1]), {large})[..., -32:]",
    ),
]
_LOGITS, _LABELS = "F.linear({a}, {table})", "ids[:, :1].expand({a}.shape[:2])"
PRODUCTS += rows(
    "losses over logits",
    f"{{a}} + F.cross_entropy({_LOGITS}.flatten(0, 1), labels[:, -1:].expand({{a}}.shape[:2]).flatten())",
    f"{{a}} * F.cross_entropy(({_LOGITS} / 2).tanh().mT, {_LABELS}, label_smoothing=0.1)",
    f"{{a}} + F.cross_entropy({_LOGITS}.mT, {_LABELS}, reduction='none')[..., None]",
    "{a} + F.cross_entropy(F.linear(y, {square}, {bias})[:, :-1].mT, ids[:, 1:], ignore_index=3)",
    "{a} + F.linear(x, {dense}).float().log_softmax(-1).gather(2, ids[..., None]).mean().to({a}.dtype)",
)
SUBCLASSES = [
    *rows("int8 weights", "F.linear({a}, {int8})", "F.linear({a}[:, -1:], {int8})") * 2,
    *rows("int4 weights", "F.linear({a}, {int4})", "F.linear({a}[:, -2:], {int4})") * 2,
    *rows("other subclasses", "F.linear({a}, {float8})", "F.linear({a}, {dynamic_int8})"),
    *rows("int4 weights", "F.linear({a}, {dynamic_int4})", "F.linear({a}[:, -1:], {dynamic_int4}).relu()"),
    *rows("other subclasses", "F.linear({a}, {packed})", "F.linear({a}, {scaled})"),
]
_LONG = "{a}.repeat(1, 3, 1)"  # several blocks of queries or keys, at most lengths
LONG_ATTENTION = rows(
    "long attention",
    f"attend({_LONG}, {{b}})[:, -{{a}}.shape[1] :]",
    f"attend({{a}}, {_LONG}, is_causal=True)",
    "attend({a}, {b}, attn_mask=band({a}.shape[1], {b}.shape[1], 20))",
) + rows(
    "attention by hand",
    f"attend_by_hand({_LONG}, {{b}})[:, -{{a}}.shape[1] :]",
    "attend_by_hand({a}, {b}, lambda s: s.tanh().masked_fill(~band(*s.shape[2:], 20), -torch.inf))",
    "attend_by_hand({a}, {b}, lambda s: s + {a}[:, None, :, :1] * {b}[:, None, None, :, 0])",
)
LAYERS = [
    *LONG_ATTENTION,
    *rows("attention", "attend({a}, {a}, is_causal=True)", "attend({a}[:, -1:], {b})"),
    *rows("attention", "attend({a}[:, -2:], {b}, attn_mask={b}[:, None, None, :, 0])"),
    *rows("convolutions", "F.conv1d({a}.mT, {filter}, {bias}, padding=1, groups=8).mT"),
    *rows(
        "convolutions", "F.conv2d({a}.mT[..., None], {filter}[..., None], None, 2, (2, 0), 1, 8)[..., 0].mT"
    ),
    *rows(
        "convolutions",
        "F.conv1d({a}.mT, {full_filter}, {bias}, padding=1).mT",
        "F.conv1d(F.pad({a}.mT, (2, 0)), {full_filter}, None, 2).relu().mT",
        "F.conv1d({a}.mT, {taps}, {bias}, padding=2, dilation=2, groups={a}.shape[-1]).mT",
        "F.conv_transpose1d({a}.mT, {full_filter}, {bias}, 2, 1).mT",
        "F.conv2d({a}[:, None], {taps}[:15].view(5, 1, 3, 3), padding=1).sum(1)",
    ),
    *rows(
        "chains of convolutions",
        "convolved(lambda t: {of_t}, {a}, {filter})",
        "convolved(lambda t: {of_t}, {a}, {filter}) + convolved(torch.relu_, {b}, {filter})",
        "as_image(lambda t: normalized(t).relu() + t, {a}, {filter})",
        "as_image(lambda t: F.group_norm(F.max_pool2d(t, 3, (1, 2), 1), 2), {a}, {filter})",
        "as_image(lambda t: F.interpolate(F.avg_pool2d(t, (1, 2)), scale_factor=(1, 2)), {a}, {filter})",
    ),
    *rows("pooling", "F.max_pool2d({a}, 3, (2, 1), 1)", "F.avg_pool1d({a}.mT, 3, 2, 1, True, False).mT"),
    *rows("pooling", "F.avg_pool2d({a}, (2, 1), ceil_mode=True)", "F.adaptive_max_pool2d({a}, (1, 32))"),
    *rows(
        "resizing", "F.interpolate({a}.mT, scale_factor=2).mT", "F.interpolate({a}.mT, 5, mode='linear').mT"
    ),
    *rows("LSTMs", "remembering({a}[:, :6], {square}, {bias})"),
    *rows("resizing", "F.interpolate({a}[:, None], (3, 32), mode='bilinear', antialias=True)[:, 0]"),
    *rows("lookups", "{a} + F.embedding_bag(ids, {table})[:, None]"),
    *rows(
        "whole calls",
        "gated({a}[:, :: max(1, {a}.shape[1] // 3)], {square}, {bias})",
        "({a}.tanh() / {a}.shape[1] + 1).cumprod(1)",
        "{a} * torch.linspace(0, 1, {a}.shape[1], dtype={a}.dtype)[:, None]",
        "torch.kron({a}.contiguous(), {bias}[None, :2, None])",
    ),
    *rows("lookups", "{a} + F.embedding(ids, {table})", "{a}[:, ids[0] % {a}.shape[1]]"),
]
# A trace gets the C templates for small products once it has sixteen. {few} reaches that in backward alone.
TOWERS = rows(
    "towers of products",
    "tower({a}, {few})",
    "decode({a}[:, -1:], {b}, {many})",
    "checkpoint(tower, {a}, {few}, use_reentrant=False).amax(1, True)",
    "checkpoint(tower, {a}[:, -2:], {few}, use_reentrant=False).amax(1, True)",
)
EXPRESSIONS = [POINTWISE] * 4 + [SLICES] * 4 + [REDUCTIONS, PRODUCTS, SUBCLASSES, LAYERS] * 2

OWN_GRADIENTS = [
    *rows("custom functions", "Steeper.apply({of_a})", "Steeper.apply({a}) * 2"),
    *rows(
        "inner backward passes", "slope(lambda t: {of_t}, {a})", "slope(lambda t: Steeper.apply({of_t}), {a})"
    ),
]
CHECKPOINTS = rows(
    "checkpoints",
    "checkpoint(lambda t: {of_t}, {a}, use_reentrant=False)",
    "checkpoint(lambda t: {of_t}, {a}, use_reentrant=False).amax(1, True)",
    "checkpoint(lambda t: {of_t}, {a}, use_reentrant=True)",
)
CHECKPOINTS += rows(
    "selective checkpoints",
    "checkpoint(lambda t: {of_t}, {a}, use_reentrant=False, context_fn=saving_products)",
) + rows(
    "writes in a checkpoint",
    "checkpoint(lambda t: (count.add_(1), t.sin() @ {square}.to(t.dtype))[1], {a} * 1, use_reentrant=False)",
)
OWN_GRADIENTS += rows("saved tensor hooks", "copying_saved(lambda t: {of_t}, {a})")
# What ordinary programs do besides calling operators.
EVERYDAY = [
    *rows(
        "new data",
        "{v} = {a} * 2\n{v}.data = {v}.data.tanh()\n{v} = {v} + {a}",
        "state.data = state.data * 0.5 + {a}.detach().mean((1, 2), True)\n{v} = {a} + state[:, :1]",
    ),
    *rows("cut histories", "{v} = ({of_a}).clone()\n{v}.detach_()\n{v} = {v} * {bias}.mean()"),
    *rows("seeds", "{a} + seeded(n, {a}.shape[-1])", "{a} * own_noise(n, {a}.shape[-1])"),
    *rows("NumPy's draws", "{a}.masked_fill(torch.from_numpy(spans(n, {a}.shape[:2]))[..., None], 0.5)"),
    *rows("cached functions", "{v} = {of_a} * 1\n{v} = running_mean({v}) * running_mean({v}).sigmoid()"),
    *rows("classes without dispatch", "tagged(lambda t: {of_t}, {a})"),
    *rows("sparse products", "neighbours({a}, ids)"),
    *rows("packed sequences", "repacked({a}, ids)"),
]
SCOPES = [
    *rows("equal layers", "stacked(lambda t: {of_t}, {a})") * 2,
    *rows("autocast", "with torch.autocast('cpu', torch.bfloat16):\n    {v} = ({of_a}).to({a}.dtype)") * 2,
    *rows("no_grad", "with torch.no_grad():\n    {v} = ({of_a}).clone()"),
]
WRITES = rows(
    "writes",
    "{a}.mul_(0.5)",
    "{a}.relu_()",
    "{v} = {a} * 2\n{a}.sub_({a}.mean(-1, True)).lerp_({v}, 0.25)",
    "{v} = {a}.flip(1)\n{a}.add_({v})\n{v} = {v} * {a}",
    "cache.mul_(0.5).add_({a}.detach().mean((1, 2), True))\n{v} = {a} + cache[:, 1:2]",
    "cache[torch.arange(len(cache)), ids[:, 0] % 2] = {a}[:, 0].detach()\n{v} = {a} + cache[:, :1]",
    "{v} = {a}.clone()\n{v}[:, -1:] += {b}[:, :1]",
    "{v} = {a} + 1\n{v}[:, n:] = 0",
    "cache[:, n : n + 1] = {a}[:, -1:].detach()\n{v} = cache[:, : n + 1]",
    "cache[:, -{a}.shape[1] :] += {a}.detach()\n{v} = {a} + cache[:, :1]",
    "cache.index_copy_(1, ids[0, :1] % 2, {a}[:, :1].detach())\n{v} = {a} * cache[:, 1:2]",
    "cache.index_add_(1, ids[0, -2:] % 3, cache[:, :1] + ids[:, -2:, None])\n{v} = {a} + cache[:, 2:3]",
    "cache.scatter_add_(2, ids[:, -1:, None], {a}[:, :1].detach().to(cache.dtype))\n{v} = {a} - cache[:, :1]",
    "cache[:, torch.arange(cache.shape[1]) == ids[0, -1]] = 1\n{v} = {a} * cache[:, :9].mean(1, True)",
)
WRITES += rows(
    "writes that give an input a history",
    "cache[:, n : n + 1] = {a}[:, -1:]\n{v} = cache[:, : n + 1].sin()",
    "cache[:, -{a}.shape[1] :] += {a}\n{v} = {a} + cache[:, -1:]",
    "cache.mul_({bias})\n{v} = {a} * 2",
) + rows(
    "writes under a mask",
    "{v} = {a} * 2\n{v}[ids % 2 == 0] = {bias}",
    "{v} = {a} + 1\n{v}[ids > 7] = {b}[ids > 7].tanh()",
    "{v} = {a}.masked_scatter((ids > 7)[..., None], {b}.masked_select((ids > 7)[..., None]).sin())",
)
WRITES += rows(
    "counters",
    "count.add_(1)\n{v} = {a} / (1 - 0.5 ** count.item())",
    "cache.mul_(0.5)\n{v} = {a} * 2 if count.add_(2) > 2 else {a} * max(0.5, 1 / count.item())",
) + rows(
    "updates",
    "torch._foreach_lerp_([state, cache], [{a}.detach()[:, :1], {b}.detach()[:, :1]], 1 / (n + 2))\n"
    "{v} = {a} + state[:, :1]",
    "torch._foreach_mul_(list(cache[:, :4].unbind(1)), [0.5, 2, n / 512, 0.5])\n{v} = {a} * cache[:, 2:3]",
    "{v} = torch._foreach_maximum(torch._foreach_addcmul([{a}, {b}], [{a}, {b}], [{b}, {a}], 0.5), 0.1)[1]",
    "descend(state, {a}.detach()[:, :1], count, 1 / (n + 2))\n{v} = {a} - state[:, -1:]",
)
BRANCHES = rows(
    "branches",
    "{of_a} if {b}[0, -1, 0] > 0 else {a} * 0.5",
    "{of_a} if (labels < 16).all() else -{a}",
    "{a}[:, : ids[0, 0].item() + 1]",
    "{a}[:, {b}[0, :, 0] >= {b}[0, 0, 0]]",
    "{a}[:, positions_of({b}[0, :, 0] >= {b}[0, 0, 0])[:3]]",
    "{a} * ids[0, -1].item()",
    "{v} = {a}\nfor i in range(4):\n    {v} = {v}.sin() if ids[0, -1] >> i & 1 else {v} * {bias}.sigmoid()",
    "{a}[:, : sum((ids[0, -1] + i).item() % 2 for i in range(12))]",
)
# `ids` decide how often each goes round. The bodies keep the shape, and bring any error back towards zero.
_MIXED = "{v} = ({v} + {b}.mean(1, True)).tanh() * {bias}.sigmoid()"
LOOPS = rows(
    "loops",
    f"{{v}}, left = {{a}}, ids[0, -1] % 4\nwhile left > 0:\n    {_MIXED}\n    left = left - 1",
    f"{{v}} = {{a}}\nfor i in range(9):\n    {_MIXED}\n    if (ids[0, -1] + i) % 5 == 0:\n        break",
    f"{{v}} = {{a}}\nfor i in range(ids[0, 0].item() % 4):\n    {_MIXED}",
    "{v} = {a}[:, :1]\nwhile ({v}.shape[1] + ids[0, 0]) % 4:\n"
    "    {v} = torch.cat([{v}, {v}[:, -1:].sin()], 1)",
    "{v}, seen, left = {a}[:, :1], {b}.repeat(1, 1, 4), ids[0, -1] % 4 + 4\nwhile left > 0:\n"
    "    seen = torch.cat([seen, wide := {v}.repeat(1, 1, 4)], 1)\n"
    "    {v}, left = ((wide @ seen.mT / 128).softmax(-1) @ seen)[..., : {a}.shape[-1]], left - 1\n"
    "{v} = seen[..., : {a}.shape[-1]]",
    "{v} = {a} * 1\nfor i in range({a}.shape[1] % 5):\n    {v}[:, i].mul_(0.5).add_({b}[:, -1])",
    "for i in range(ids[0, -1].item() % 3):\n    cache[:, i] += {a}[:, 0].detach()\n{v} = {a} + cache[:, :1]",
    "{v} = again(lambda t: {of_t}, {a}, ids[0, -1] % 3)",
) + rows(
    "loops over rows",
    "h, out = {b}[:, 0], []\nfor i in range({a}.shape[1]):\n"
    "    h = (h * {bias}.sigmoid() + {a}[:, i]).tanh()\n    out.append(h)\n{v} = torch.stack(out, 1)",
    "h, {v} = {b}[:, 0], torch.zeros_like({a})\nfor i, row in enumerate({a}.unbind(1)):\n"
    "    h = (F.linear(h, {square}) / 4 + row).tanh()\n    {v}[:, i] = h",
    "{v} = torch.cat([(lambda t: {of_t})({a}[:, i : i + 1]) for i in range({a}.shape[1])], 1)",
    "{v} = {a}\nfor i in range(40):\n"
    "    {v} = F.layer_norm({v} / 8, {a}.shape[-1:], eps=1).tanh() / (i + 2) + {a}",
)
# `notes` are read after the call, and compared like results of the dtype that each names.
HOST_WORK = rows(
    "host work",
    "{v} = {of_a}\nnotes.append(({v}.dtype, {v}.detach().numpy()))",
    "{v} = {a} * 2\nnotes.append(({v}.dtype, {v}.detach().mT.numpy()))\n{v}.mul_(0.5)",
    "{v} = {a} + 1\nnotes.append(({v}.dtype, {v}[:, :, 0].tolist()))\n{v}.mul_(0.5)",
    "notes.append(({a}.dtype, f'[{{{a}[0, -1, 0]:.9e}}, {{{a}[0, 0, 1].item()!r}}]'))\n{v} = {a} * 2",
    "notes.append(({a}.dtype, '[%.9e, %s]' % ({a}[0, -1, 0], request)))\n{v} = {a} * 2",
    "notes.append(({a}.dtype, json.dumps([{a}[0].tolist()])))\n{v} = {a}.sin()",
    "notes.append(({a}.dtype, {{request: {a}[0, :, 0].tolist()}}))\n{v} = {a}.sin()",
) + rows(
    "changing lists and doubles",
    "{a} * torch.tensor(numbers, dtype={a}.dtype)[:, None]",
    "{a} + {a}.new_tensor([numbers]).mean()",
    "F.layer_norm({a}, {a}.shape[-1:], eps=1 / (n + 2))",
    "F.huber_loss({a}, {b}, reduction='none', delta=1 / (n + 2))",
)
TORCH_FUNC = rows(
    "torch.func",
    "torch.vmap(lambda t: {of_t})(torch.stack([{a}, {a}.sin()])).mean(0)",
    "torch.vmap(lambda t: (t @ {square}).softmax(-1) * {bias}, 1, 1)({a})",
    "torch.func.grad(lambda t: ({of_t}).sin().mean(-1).sum())({a})",
    "torch.vmap(torch.func.grad(lambda t: (t @ {square}).tanh().mean(-1).sum()))({a})",
    "torch.func.jvp(lambda t: {of_t}, ({a}.clone(),), ({a}.cos(),))[1]",
)
# Both branches, and at least one step, use each weight. Torch gives an unused one zeros, and Python none.
HIGHER_ORDER = rows(
    "higher-order operators",
    "f = lambda t: {of_t}\n{v} = cond(ids[0, -1] > 7, lambda t: f(t) * 2, lambda t: f(t).sin(), ({a},))",
    "while_loop(lambda i, t: i >= 0, lambda i, t: (i - 1, (t + ({of_t}).mean((1, 2), True)).tanh()), "
    "(ids[0, -1] % 3, {a}))[1]",
    # Each row uses the weight: torch's scan gives an unused one zeros, and the reference gives it none.
    "scan(lambda h, row: ((h / 2 + row).tanh(), h * {bias}.sigmoid() + row), {b}[:, 0], "
    "{a}.transpose(0, 1))[1].transpose(0, 1)",
)
# A program with one of these is not compiled under `strict`.
UNTRACED = rows(
    "untraced lines",
    "{v} = {of_a} * untraced({b})",
    "{v} = (lambda t: {of_t})({a} + untraced({a}))",
    "{v} = {a} * 2\nfor i in range(2):\n    {v} = ({v} * untraced({v}) + {b}.mean(1, True)).tanh()",
    "cache[:, 0] += 1\n{v} = {a} + untraced(cache, lambda t: t[:, 0].mul_(0.5)) * cache[:, :1]",
    "with torch.no_grad():\n    scale = {b}.mean(1, True).tanh() * untraced({b})\n{v} = {a} * scale",
)
# These raise on the calls that have a label of 16 or more.
RAISING = [
    "F.embedding(labels, {table})[:, :1]",
    "F.one_hot(labels, 16)[:, :1, :1]",
    "{a}.gather(2, labels[:, -1:, None] * 8 // 4 + 32 * (labels[:, -1:, None] // 16))[:, :1]",
    "F.cross_entropy({table}[:1, :16].expand(len(labels), 16), labels[:, -1])",
    "torch.linalg.cholesky(torch.eye(2) * (16 - labels.max())).sum()",
    "F.binary_cross_entropy(labels / 16, torch.ones(labels.shape) / 2).clamp(max=2)",
    "16 // (labels.max() // 16 - 1)",
]
_HANDLER = "except (RuntimeError, IndexError):\n    {v} = {of_a}"
ERRORS = [
    *rows("try", *(f"try:\n    {{v}} = {{a}} + ({risk}).to({{a}}.dtype)\n{_HANDLER}" for risk in RAISING)),
    *rows("try", *(f"try:\n    {risk}\n    {{v}} = {{a}} + 1\n{_HANDLER}" for risk in RAISING)),
    *rows("unused results", *(f"{risk}\n{{v}} = {{a}} - 1" for risk in RAISING)),
]
STEPS = EXPRESSIONS * 2 + [WRITES] * 3 + [BRANCHES, LOOPS, ERRORS, SCOPES] * 2 + [UNTRACED]
STEPS += [HOST_WORK, EVERYDAY, TORCH_FUNC, HIGHER_ORDER]
TRAINING_STEPS = [*STEPS, *[CHECKPOINTS] * 5, *[OWN_GRADIENTS] * 4]
SHARE_OF_TOWERS = 0.02  # of steps; each costs as much as a whole program without one
# Steps with work on weights alone, one of which ends each frozen program and each export.
ON_WEIGHTS = rows(
    "work on weights",
    "F.linear({a}, {square} * {bias}.exp())",
    "F.linear({a}, torch.cat([{square}, {square}.T]))[..., ::2]",
    "{a} + F.embedding(torch.arange(2), {table}).sum(0)",
    "F.batch_norm({a}.mT, {bias}, {bias}.exp(), {bias}).mT",
    "F.batch_norm(F.conv1d({a}.mT, {filter}, padding=1, groups=8), {bias}, {bias}.exp(), None, {bias}).mT",
    "F.batch_norm(F.linear({a}.flatten(0, 1), {square}, {bias}), {bias}, {bias}.exp()).view({a}.shape)",
    "{v} = {bias} * 2\n{v}[:1] += {a}[0, 0, :1]\n{v} = {a} * {v}",
    "({bias} * 2).expand_as({a})",
)
# An export covers a few paths, and one value of `n`.
NOT_EXPORTED = {
    "loops",
    "loops over rows",
    "untraced lines",
    "higher-order operators",
    "try",
    "offsets",
    "integers past 64 bits",
    "whole calls",
    *(row.feature for row in WRITES + HOST_WORK + EVERYDAY),
}
CHANGING_STATE = {"new data", "cut histories"}  # traced neither under a transform nor for a subclass


def draw_row(rng: random.Random, mode):
    groups = TRAINING_STEPS if mode == "gradients" else STEPS
    return rng.choice(TOWERS if rng.random() < SHARE_OF_TOWERS else rng.choice(groups))


def draw_settings(rng: random.Random):
    """The keywords for `check`, where settings.py says what each means."""

    def pick(*weighted):
        return rng.choices(weighted[::2], weighted[1::2])[0]

    mode = pick("no_grad", 40, "inference_mode", 8, "export", 6, "gradients", 36)
    sizes = pick("marked", 50, "all", 12, "as they change", 15, "fixed", 23)
    sizes = "marked" if mode == "export" and sizes != "fixed" else sizes
    lengths = pick((4, 5, 400), 5, (3, 40, 7, 300), 2, (6, 2, 1), 1, (200, 2, 33), 1)
    batch = pick(1, 1, 2, 1)
    if sizes == "fixed":
        lengths = [pick(4, 3, 1, 1, 400, 1)] * 3
    spoiled = rng.randrange(len(lengths))
    settings = {
        "mode": mode,
        "sizes": sizes,
        "calls": [
            (batch + (sizes == "all" and i == 1), length, *["bad labels"] * (i == spoiled))
            for i, length in enumerate(lengths)
        ],
        "width": pick(32, 3, 64, 1),
        "dtype": pick(torch.float32, 9, torch.bfloat16, 1),
        "layout": pick("plain", 8, "sliced", 1, "transposed", 1, "pair", 0.7 * (mode != "export")),
        "threads": pick(1, 1, 2, 1, 7, 1),
        "autocast": pick(False, 14, True, 1),
    }
    if mode == "gradients":
        settings["budget"] = pick(1, 6, 0.5, 2, 0, 2)
        settings["loss"] = pick("all results", 6, "the last result", 2, "through sgn", 2)
        settings["saved"] = pick("as they are", 7, "transposed", 1, "in float64", 1, "emptied", 0.5)
    return settings


_TEMPLATES = ["where they gain", "everywhere", "everywhere"]


def can_run_again(settings, used):
    """Whether the call can have a second run. The manual lists those that cannot."""
    hiding = {"custom functions", "checkpoints", *(row.feature for row in SUBCLASSES)}
    is_hiding = settings.layout == "pair" or not used.isdisjoint(hiding)
    is_transformed = settings.transform != "none"
    writes_again = "writes in a checkpoint" in used and "untraced lines" not in used  # only under `strict`
    is_barred = writes_again or ("inner backward passes" in used and is_transformed)
    return not is_barred and not (is_hiding and settings.transform in ("copied", "patterns"))


def draw_extras(rng: random.Random, settings):
    """More keywords for `check`. They are drawn last, so a new one leaves each seed its steps."""
    if settings.mode == "export":
        transform = rng.choice(["none", "patterns"])  # an export cannot hold nested traces
        return {"transform": transform, "templates": rng.choice(_TEMPLATES)}
    return {
        "transform": rng.choice(["none"] * 7 + ["outlined", "copied", "patterns"]),
        "hooks": settings.mode == "gradients" and rng.random() < 0.3,
        "frozen": settings.mode != "gradients" and rng.random() < 0.5,
        "templates": rng.choice(_TEMPLATES),
        "stages": settings.mode == "gradients" and rng.random() < 0.4,
        "order": 2
        if settings.mode == "gradients" and settings.saved == "as they are" and rng.random() < 0.25
        else 1,
        "stored": rng.random() < 0.15,
    }
