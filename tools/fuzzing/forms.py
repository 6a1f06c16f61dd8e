"""The expressions that random programs are made of."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Form:
    """An expression in the tensors {a}, {b} and {c}, with the other fields of `Builder.fields`.

    `gain` is the most by which it multiplies an operand's error; with None, it takes exact operands only.
    """

    text: str
    gain: float | None
    is_exact: bool
    reduces: bool = False

    @property
    def has_kink(self):
        """Whether the least error in an operand can change the gradient altogether."""
        return any(name in self.text for name in ("abs", "relu", "max", "min", "clamp", "softplus"))


def forms(text, gain=None, is_exact=True, reduces=False):
    return [Form(part.strip(), gain, is_exact, reduces) for part in text.split(";")]


# Which zero the maximum of 0.0 and -0.0 gives is unspecified, and adding 0 makes them one.
POINTWISE = [
    *forms("{a} + {b}; {a} - {b}; -{a}; {a}.abs(); {a} + {n}; {n} - {a}; {a}.relu() + 0", 1) * 2,
    *forms("torch.maximum({a}, {b}) + 0; torch.minimum({a}, {b}) + 0; {a}.clamp(0, 2) + 0; {a} * {n}", 3),
    *forms("{a} * {b}; {a} * {b}; {a} / {b}; {a} * {a}; {a}.sign(); {a}.floor(); {a}.round(); {a}.ceil()"),
    *forms("{a} < {b}; {a} == {b}; {a} >= {n}; {a} != {n}; {a}.isnan(); {a}.isinf(); {a}.logical_not()"),
    *forms("{a} & {b}; {a} | {b}; {a} ^ {b}; ~{a}; {a} << 2; {a} >> 1; {a}.logical_or({b})"),
    *forms("{a}.int() // 3 if not {a}.is_floating_point() else {a}.trunc(); {a} % {n} + 0; {a}.fmod({n})"),
    *forms("torch.where({a} > 0, {b}, {c}); {a}.masked_fill({b} < 0, {n}); {a}.nan_to_num(1.0, 2.0, -3.0)"),
    *forms("{a}.to({float}); {a}.to({float}); {a}.clone(); {a}.tril({k}); {a}.triu({k})", 1),
    *forms(
        "{a}.bool(); {a}.nan_to_num().clamp(0, 100).to({dtype}); {a}.long().to({dtype}) if {is_int} else 0"
    ),
    *forms(
        "torch.mul({n}, {a}); {a} / {n}; {a}.square(); F.threshold({a}, {n}, 1); torch.fmax({a}, {b}) + 0"
    ),
    *forms("torch.zeros_like({a}); torch.full_like({a}, 3)", 1),
    *forms("{a} + torch.arange({a}.shape[-1], device={a}.device)", 1),
]
INEXACT = [
    *forms(
        "{a}.tanh(); {a}.sigmoid(); {a}.sin(); {a}.cos(); {a}.erf(); F.softplus({a}); F.elu({a})", 2, False
    ),
    *forms("F.silu({a}); F.gelu({a}.nan_to_num(0, 9, -9), approximate='tanh'); F.leaky_relu({a})", 2, False),
    *forms(
        "{a}.clamp(max=4).exp(); {a}.log(); {a}.sqrt(); {a}.rsqrt(); {a}.log1p(); {a}.log2()", None, False
    ),
]
VIEWS = forms(
    "{a}.transpose({d}, {e}); {a}.permute({order}); {a}.unsqueeze({d}); {a}.squeeze(); {a}.flatten();"
    "{a}.reshape({reshaped}); {a}.reshape({reshaped}); {a}.view({reshaped}); {a}.contiguous();"
    "{a}[{slices}]; {a}[{slices}]; {a}.select({d}, -1); {a}.chunk(2, {d})[-1]; {a}.diagonal(0, {d}, {e});"
    "{a}.unsqueeze({d}).expand({expanded}); {a}.unfold({d}, 2, {step}); {a}.expand_as({b}); {a}.detach()",
    1,
)
MOVES = [
    *forms("torch.cat([{a}, {b}], {d}); torch.cat([{a}, -{a}, {b}], {d}); torch.stack([{a}, {b}], {d})", 1),
    *forms("F.pad({a}, {widths}, value=1); {a}.flip({dims}); torch.cat({a}.chunk(2, {d})[::-1], {d})", 1),
    *forms("{a}.roll({k}, {d}); {a}.repeat({repeats}); {a}.repeat_interleave(2, {d})", 1),
    *forms("{a}.gather({d}, {b}.nan_to_num().clamp(0, 99).long() % {a}.shape[{d}])"),
    *forms("{a}[{b}.nan_to_num().clamp(0, 99).long() % len({a}) - 1]"),
    *forms("F.embedding({b}.nan_to_num().clamp(0, 99).long() % len({a}), {a})"),
    *forms("{a}.index_select({d}, {b}.flatten()[:7].nan_to_num().clamp(0, 99).long() % {a}.shape[{d}])"),
]
REDUCTIONS = [
    *forms("{a}.sum({dims}, {keep}); {a}.sum({d}, True); {a}.sum()", 1, False, reduces=True),
    *forms("{a}.mean({dims}, {keep}); {a} - {a}.mean({d}, True); {a}.logsumexp({dims}, {keep})", 2, False),
    *forms("{a}.amax({dims}, {keep}) + 0; {a}.amin({dims}, {keep}) + 0; {a}.max() + 0", 1),
    *forms("{a}.any({d}, {keep}); {a}.all({dims}, {keep}); {a}.any(); ({a} > 0).sum({dims}, {keep})"),
    *forms("{a}.softmax({d}); {a}.softmax(-1); {a}.log_softmax({d})", 2, False),
    *forms("F.layer_norm({a}, {a}.shape[-1:], eps=0.5); F.rms_norm({a}, {a}.shape[-2:], eps=0.5)", 8, False),
    *forms("F.group_norm({a}, 2, eps=0.5); {a}.std({dims}, keepdim={keep})", None, False),
]
_PLACES = "{b}.nan_to_num().clamp(0, 99).long() % {a}.shape[{d}]"
_FEW_PLACES = f"({_PLACES}).flatten()[: {{a}}.shape[{{d}}]]"
REDUCTIONS += [
    *forms("{a}.argmax({d}, {keep}); {a}.argmin(); {a}.max({d}, {keep}).indices; {a}.min({d}).values + 0"),
    *forms("({a} > 0).cumsum({d}); ({a} > 0).flip({d}).cumsum({d}).flip({d}); {a}.sign().cumprod({d})"),
]
MOVES += forms(
    f"{{a}}.scatter({{d}}, {_PLACES}, 2); {{a}}.index_copy({{d}}, {_FEW_PLACES}, -{{a}});"
    f"{{a}}.sign().index_add({{d}}, {_FEW_PLACES}, {{a}}.sign(), alpha=2);"
    f"{{a}}.scatter_reduce({{d}}, {_PLACES}, {{c}}.to({{a}}.dtype), 'amax', include_self=False) + 0"
)
WRITES = [
    *forms("{a}.add_({b}); {a}.sub_({n}); {a}.copy_({b}.to({a}.dtype) if {is_int} else {a} + {b})", 1),
    *forms(
        "{a}.neg_(); {a}.zero_(); {a}.fill_(2); {a}[{slices}].add_(1); {a}.__setitem__(({slices}), 3) or {a}",
        1,
    ),
    *forms("{a}.mul_({b}); {a}.masked_fill_({b} > 0, 1); torch.add({b}, {c}, out={a}); {a}.abs_()"),
    *forms("torch.mul({b}, {c}, out=torch.empty(0, dtype=torch.result_type({b}, {c}), device={b}.device))"),
]
# These reach torch's own kernels, or write through an index.
LIBRARY = forms(
    "{a}.sort(stable=True, dim={d}).values;"
    "{a}.index_fill({d}, torch.tensor([0], device={a}.device), 2);"
    "{a}.select_scatter({b}.flatten()[0].expand_as({a}[0]), 0, 0)"
)
WRITES += forms(
    "{a}.__setitem__({b} > 0, 2) or {a}; {a}.index_fill_({d}, torch.tensor([0], device={a}.device), 1);"
    f"{{a}}.relu_().add_(0); {{a}}.scatter_({{d}}, {_PLACES}, 1); {{a}}.copy_({{a}}.flip({{d}}))"
)
# Each condition is about as likely to hold as not, so that calls take different paths.
_CONDITIONS = ("({b} > 0).sum() % 2", "{b}.flatten()[0] > 0", "({b} > 0).sum().item() % 2 == 0")
BRANCHES = [
    *(Form(f"{{a}} + 1 if {condition} else {{a}} * 2", None, True) for condition in _CONDITIONS),
    *(Form(f"{{a}}.clone() if {condition} else {{a}}.flip({{d}})", None, True) for condition in _CONDITIONS),
    *forms("{a} * (({b} > 0).sum().item() % 3); {a} + len({b}[{b} > 0]) % 2"),
]
BRANCHING_WRITES = [Form(f"{{a}}.add_(1) if {condition} else {{a}}", None, True) for condition in _CONDITIONS]
WRITES += BRANCHING_WRITES
BRANCHES += BRANCHING_WRITES
OF_SIZES = [
    *forms("{a}.reshape(-1, {a}.shape[-1]); {a}[: len({a}) // 2]; {a}[len({a}) - 1]; {a}.flatten({d})", 1),
    *forms("{a} * {a}.shape[{d}]; {a} / ({a}.numel() + 1); {a} + 1 if {a}.shape[{d}] > 4 else {a} - 1"),
    *forms("{a}.new_ones({a}.shape[{d}] + 1); {a}.narrow({d}, 1, {a}.shape[{d}] - 1)", 1),
]
OF_DATA = forms(
    "{a}[{a} > 0]; {a}[{b} > 0]; {a}[{a}.flatten(1)[:, 0] > 0]; ({a} > 0).nonzero();"
    "{a}.masked_select({b} < 1); {a}[: ({b} > 0).sum().item() % 4]; {a} * {b}.flatten()[0].item();"
    "{a}.new_ones(({b} > 0).sum().item() % 9)"
)
GROUPS = [POINTWISE] * 10 + [VIEWS] * 8 + [MOVES, REDUCTIONS, WRITES] * 4 + [INEXACT] * 3
GROUPS += [LIBRARY, BRANCHES, OF_SIZES]
