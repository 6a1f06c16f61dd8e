"""The generated C under gcc and clang, and on Arm."""

import os
import platform
import re
import subprocess
import threading

import int8_weight
import pytest
import torch
import torch.nn.functional as F
import workloads
from helpers import C_COMPILERS, assert_same, check, need, ran_by

import sferic
from sferic.executors.c import CExecutor, streaming
from sferic.executors.c.compiler import Compiler, describe_compiler, header


def functions(x):
    return (
        x.sin() + x.cos().erf() + x.abs().log1p().tanh() + x.expm1().clamp(0.5, 2).log10() + x.exp2().log2()
    )


def narrow_floats(x):
    eights = x.to(torch.float8_e4m3fn), x.to(torch.float8_e5m2)
    return x.half() * 3, x.bfloat16() + 1, *eights, eights[0].float() + eights[1].float()


def integers(x):
    n = (x * 20).to(torch.int8)
    return n // 3, n % -5, (n * n).to(torch.uint8) >> 1, (n > 0).sum(0), n.long().amax(1)


def columns(x):
    return F.layer_norm(x.t(), [64]).amax(1)


CASES = workloads.kernel_arguments("cpu", torch.float32, scale=0.01)
CASES |= {fn: lambda: (torch.randn(64, 96),) for fn in (functions, narrow_floats, integers, columns)}


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("fn", CASES)
def test_each_compiler_gives_eagers_results(monkeypatch, compiler, fn):
    need(compiler)
    monkeypatch.setenv("CC", compiler)
    jitted = check(fn, CASES[fn], [CExecutor()], calls=2)
    assert ran_by(jitted, "c") and not ran_by(jitted, "torch")


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_results_written_past_the_cache_are_whole_at_any_alignment(monkeypatch, compiler, dtype):
    def fn(x, y):
        return x * y, (x + y).softmax(-1), torch.cat([x - 1, y + 1], 1)

    need(compiler)
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(streaming, "_SHARE_OF_CACHE", 0)
    jitted = sferic.jit(fn, executors=[CExecutor()], strict=True, dynamic=True)
    for shape in (37, 128), (50, 300), (3, 65), (41, 7):
        x, y = torch.randn(2, *shape, dtype=dtype).unbind()
        assert_same(jitted(x.clone(), y.clone()), fn(x, y))
    sources = [getattr(bound.sym.fn, "source", "") for bound in sferic.last_traces(jitted)[-1].bound_symbols]
    assert sferic.stats(jitted).compiles == 1 and all("stream(" in source for source in sources if source)
    assert ran_by(jitted, "c")


@pytest.mark.parametrize("compiler", C_COMPILERS)
def test_quantized_products_with_any_number_of_rows_in_vectors_of_either_width(monkeypatch, compiler):
    def fn(xs, weights):
        return [F.linear(x, weight) for x, weight in zip(xs, weights)]

    need(compiler.split()[0])
    monkeypatch.setenv("CC", compiler)
    sizes = [(1, 96), (3, 72), (7, 64), (8, 128), (13, 48)]
    weights = [int8_weight.quantize(torch.randn(53, length) / 8) for _, length in sizes]
    jitted = sferic.jit(fn, executors=[CExecutor()], strict=True)
    for _ in range(2):
        xs = list(map(torch.randn, sizes))
        assert_same(jitted(xs, weights), fn(xs, weights))
    assert ran_by(jitted, "c") and not ran_by(jitted, "torch")


@pytest.mark.parametrize("fn", [fn for fn in CASES if fn is not integers])
def test_gcc_vectorizes_every_long_innermost_loop(c, fn, tmp_path):
    need("gcc")
    is_arm = platform.machine() in ("aarch64", "arm64")
    compiler = describe_compiler(["gcc"], "-march=armv8-a" if is_arm else "-march=haswell")
    if "__clang__" in compiler.identity:
        pytest.skip("this gcc is clang")
    source = c.check(fn, CASES[fn])[0].source
    command = [*compiler.command, "-fopt-info-vec-optimized", "-x", "c", "-", "-o", str(tmp_path / "k.so")]
    report = subprocess.run(
        command, input=f"{header('prelude.h')}\n#line 1\n{source}", capture_output=True, text=True
    )
    vectorized = {int(n) for n in re.findall(r":(\d+):\d+: optimized: loop vectorized", report.stderr)}
    # An innermost loop is one whose body, with at least a load, opens no further block.
    loops = list(re.finditer(r"for \(i64 (?:lane|r\d).*\{\n[^{}]*\bin\d+\[[^{}]*\}", source))
    assert loops
    for loop in loops:
        first = source.count("\n", 0, loop.start()) + 1
        assert vectorized & set(range(first, first + loop[0].count("\n"))), loop[0]


ARM_MAIN = """
#include <stdio.h>
#include <stdlib.h>
int main(void) {{
    long sizes[] = {{{sizes}}};
    void *t[{count}];
    for (int i = 0; i < {count}; i++) t[i] = malloc(sizes[i]);
    for (int i = 0; i < {inputs}; i++) fread(t[i], 1, sizes[i], stdin);
    int error = kernel({arguments}, 1);
    for (int i = {inputs}; i < {count}; i++) fwrite(t[i], 1, sizes[i], stdout);
    return error;
}}
"""


def on_arm(launcher, folder):
    """A function like the launcher, which runs its kernel as an emulated aarch64 program."""
    kernel, program = launcher.kernel, folder / f"kernel{id(launcher)}"
    sizes = [tensor.layout.span * tensor.dtype.itemsize for tensor in kernel.names]
    main = ARM_MAIN.format(
        sizes=", ".join(map(str, sizes)),
        count=len(sizes),
        inputs=len(kernel.inputs),
        arguments=", ".join(f"t[{i}]" for i in range(len(sizes))),
    )
    command = [
        a for a in describe_compiler(["aarch64-linux-gnu-gcc"], "-march=armv8-a").command if a != "-shared"
    ]
    source = f"{header('prelude.h')}\n{launcher.source}\n{main}"
    subprocess.run(
        [*command, "-static", "-x", "c", "-", "-o", program, "-lm"], input=source.encode(), check=True
    )

    def launch(*inputs):
        flat = [x.as_strided([p.layout.span], [1]).view(torch.uint8) for x, p in zip(inputs, kernel.inputs)]
        given = torch.cat(flat).numpy().tobytes()
        done = subprocess.run(["qemu-aarch64", program], input=given, capture_output=True, check=True)
        parts = torch.frombuffer(bytearray(done.stdout), dtype=torch.uint8).split(sizes[len(inputs) :])
        outputs = [p.layout.over(part.clone().view(p.dtype)) for part, p in zip(parts, kernel.outputs)]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return launch


@pytest.mark.parametrize("fn", CASES)
def test_the_same_source_is_right_on_aarch64(fn, tmp_path):
    need("aarch64-linux-gnu-gcc", "qemu-aarch64")

    class Emulated(CExecutor):
        def build(self, kernel):
            launcher = super().build(kernel)
            launcher.function = on_arm(launcher, tmp_path)
            return launcher

        def finish(self, claimed):
            pass

    jitted = check(fn, CASES[fn], [Emulated()], calls=1)
    assert ran_by(jitted, "c") and not ran_by(jitted, "torch")


def test_a_template_is_built_once_and_begun_while_tracing(tmp_path, monkeypatch):
    builders, build = [], Compiler._build

    def noting_build(self, text, path):
        builders.extend([threading.current_thread()] * ("#define MANY_ROWS" in text))
        build(self, text, path)

    monkeypatch.setenv("SFERIC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Compiler, "_build", noting_build)
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    x, weight = torch.randn(128, 256), torch.randn(256, 256)

    def untraceable(x):  # so that no trace is ever claimed
        return (x @ weight).data_ptr()

    with pytest.raises(sferic.UnsupportedError):
        sferic.jit(untraceable, strict=True)(x)
    for thread in (thread for thread in threading.enumerate() if thread.name == "sferic-build"):
        thread.join()
    assert len(builders) == 1
    check(lambda x: (x @ weight).relu(), lambda: [x], ["c"], atol=1e-3, rtol=1e-4)
    assert len(builders) == 1
