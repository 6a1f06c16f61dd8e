"""The functions and conversions of executors/c/prelude.h, against torch."""

import ctypes
import math

import numpy as np
import pytest
import torch

from sferic.executors.c.compiler import find_compiler

# The most error of each function, in units of the last place of the exact result.
ULPS = {
    **{"exp": 1.5, "exp2": 1.5, "expm1": 2.5, "log": 1.5, "log2": 2, "log10": 2, "log1p": 2},
    **{"sin": 2.5, "cos": 2.5, "tanh": 3, "erf": 3},
}
DOUBLE_ULPS = {"exp": 1.5, "exp2": 1.5, "expm1": 2.5, "log": 2, "log2": 2.5, "log1p": 2.5, "tanh": 3.5}
BINARY_ULPS = {"pow": 0.51, "atan2": 0.52, "fmod": 0}
NARROW = {
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "f8_e5m2": torch.float8_e5m2,
    "f8_e4m3fn": torch.float8_e4m3fn,
}
SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 1.0, -1.0, 1e-45, -1e-45, 3.4028234e38, -3.4028234e38]


def loop(name, source, target, expression):
    return (
        f"void {name}(const {source} *restrict x, {target} *restrict y, i64 n)"
        f"{{ for (i64 i = 0; i < n; i++) y[i] = {expression}; }}"
    )


@pytest.fixture(scope="module")
def apply(tmp_path_factory):
    loops = [loop(f"map_{name}", "float", "float", f"{name}_f32(x[i])") for name in ULPS]
    loops += [loop(f"map_{name}64", "double", "double", f"{name}_f64(x[i])") for name in DOUBLE_ULPS]
    loops += [loop(f"map_{name}", "float", "float", f"{name}_f32(x[i], x[i ^ 1])") for name in BINARY_ULPS]
    for name, source, target in ("widen", "u16", "float"), ("narrow", "float", "u16"):
        run = f"{name}_f16_run(y, x, n);"
        loops.append(f"void map_{name}(const {source} *x, {target} *y, i64 n) {{ {run} }}")
    saturates = torch.tensor(math.inf).to(torch.float8_e4m3fn).item() == 448
    for name, dtype in NARROW.items():
        overflow = "" if name != "f8_e4m3fn" else ", 448.0f" if saturates else ", NAN"
        code = f"u{8 * dtype.itemsize}"
        loops.append(loop(f"map_from_{name}", code, "float", f"from_{name}(x[i])"))
        loops.append(loop(f"map_to_{name}", "float", code, f"to_{name}(round_{name}(x[i]{overflow}))"))
    library = find_compiler().load("\n".join(loops), tmp_path_factory.mktemp("math"))

    def apply(name, x, dtype=torch.float32):
        y = torch.empty(x.shape, dtype=dtype)
        getattr(library, f"map_{name}")(*map(ctypes.c_void_p, (x.data_ptr(), y.data_ptr(), x.numel())))
        return y

    return apply


def assert_identical(got, expected):
    got, expected = got.float(), expected.float()
    assert torch.equal(got.isnan(), expected.isnan())
    assert torch.equal(got[~got.isnan()].view(torch.int32), expected[~got.isnan()].view(torch.int32))


def worst_error(got, exact):
    finite = exact.float().isfinite()
    assert_identical(got[~finite], exact[~finite])
    got, exact = got[finite], exact[finite]
    ulp = (exact.abs().log2().floor().clamp(min=-126) - 23).exp2()
    return ((got - exact).abs() / ulp).max().item()


@pytest.mark.parametrize("name", ULPS)
def test_error_against_float64(apply, name):
    every_magnitude = torch.arange(-(2**31), 2**31, 4099).to(torch.int32).view(torch.float32)
    near_zeros_of_sine = (torch.arange(1, 50_000, dtype=torch.float64) * (math.pi / 2)).float()
    ranges = [torch.linspace(*ends, 200_000) for ends in ((-110, 130), (-5, 5), (0.9, 1.1))]
    x = torch.cat([every_magnitude, near_zeros_of_sine, *ranges])
    assert worst_error(apply(name, x), getattr(torch, name)(x.double())) <= ULPS[name]


@pytest.mark.parametrize("name", BINARY_ULPS)
def test_functions_of_two_floats(apply, name):
    torch.manual_seed(0)
    every_magnitude = torch.randint(-(2**31), 2**31, (400_000,)).to(torch.int32).view(torch.float32)
    special = torch.tensor([*SPECIAL, 0.5, -0.5, 2.0, -2.0, 3.0, -3.0, 2.0**24 - 1, 1 - 2.0**24])
    pairs = torch.cartesian_prod(special, special).flatten()
    x = torch.cat([pairs, every_magnitude, torch.randn(100_000) * 9, (torch.randn(9000) * 5).round()])
    others = x.view(-1, 2).flip(1).flatten()
    with np.errstate(all="ignore"):
        reference = {"pow": np.power, "atan2": np.arctan2, "fmod": np.fmod}[name]
        exact = torch.from_numpy(reference(x.double().numpy(), others.double().numpy()))
    got = apply(name, x)
    assert worst_error(got, exact) <= BINARY_ULPS[name]
    assert_identical(got[exact == 0], exact[exact == 0])


@pytest.mark.skipif(np.finfo(np.longdouble).nmant <= 52, reason="needs a float wider than a double")
@pytest.mark.parametrize("name", DOUBLE_ULPS)
def test_functions_of_doubles(apply, name):
    every_magnitude = (torch.arange(-(2**17), 2**17) * (2**46 - 12345)).view(torch.float64)
    ranges = [np.linspace(*ends, 50_001) for ends in ((-1100, 1100), (-5, 5), (0.9, 1.1), (709, 710))]
    x = np.concatenate([every_magnitude, SPECIAL, [5e-324, -5e-324], *ranges])
    got = apply(f"{name}64", torch.from_numpy(x), torch.float64).numpy()
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(x.astype(np.longdouble))
        rounded = exact.astype(np.float64)
    is_measured = np.isfinite(rounded) & (exact != 0)
    assert_identical(torch.from_numpy(got[~is_measured]), torch.from_numpy(rounded[~is_measured]))
    errors = abs(got[is_measured] - exact[is_measured]) / np.spacing(abs(rounded[is_measured]))
    assert errors.max() <= DOUBLE_ULPS[name]


@pytest.mark.parametrize("name", ULPS)
def test_special_values(apply, name):
    x = torch.tensor(SPECIAL)
    got, exact = apply(name, x), getattr(torch, name)(x.double()).float()
    is_whole = (exact == exact.round()) & (exact.abs() <= 1) | ~exact.isfinite()
    assert is_whole.sum() >= 5
    assert_identical(got[is_whole], exact[is_whole])


def every_value(dtype):
    return (
        torch.arange(256**dtype.itemsize).to(torch.int16 if dtype.itemsize == 2 else torch.int8).view(dtype)
    )


@pytest.mark.parametrize("name", NARROW)
def test_every_narrow_float_widens(apply, name):
    values = every_value(NARROW[name])
    assert_identical(apply(f"from_{name}", values), values)
    if name == "f16":
        assert_identical(apply("widen", values), values)


@pytest.mark.parametrize("name", NARROW)
def test_rounding_at_every_value_and_either_side_of_every_tie(apply, name):
    """A tie has at most 12 significant bits, so these are all the floats at which the result can change."""
    leading = torch.arange(-(2**31), 2**31, 2**11)
    x = torch.cat([leading + 1, leading, leading - 1]).to(torch.int32).view(torch.float32)
    assert_identical(apply(f"to_{name}", x, NARROW[name]), x.to(NARROW[name]))
    if name == "f16":
        assert_identical(apply("narrow", x, torch.float16), x.half())


def test_every_nan_stays_one_when_it_is_rounded_to_bfloat16(c):
    def fn(x, wide):
        rounded = [x * x - x, x.exp(), x.tanh(), x.erf(), x.sqrt(), x.log(), x.sum(-1), x.amax(-1)]
        return [y.isnan() for y in (*rounded, (x + wide).bfloat16(), wide.bfloat16())]

    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).view(-1, 2)
    long_nans = torch.tensor([-1, 0x7F800001], dtype=torch.int32).view(torch.float32)
    launchers = c.check(fn, lambda: (every.clone(), long_nans.clone()))
    assert any("round_bf16_quickly(" in launcher.source for launcher in launchers)
