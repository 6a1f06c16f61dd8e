"""A quick part of tools/fuzz.py and tools/opinfo.py."""

import fuzz
import pytest
import torch


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_random_programs(target, first):
    if target.device == "cuda":
        pytest.skip("the fuzzer demands the CPU's rounding")
    launchers = []
    for seed in range(first, first + 10):
        program = fuzz.Program.random(seed)
        print(program)
        launchers += target.launchers(program.check(target.executor))
    assert len(launchers) >= 10
    target.compile_for_gpu(launchers)


def test_the_fuzzer_notices_a_wrong_kernel(monkeypatch):
    from sferic.executors.c import CExecutor, expressions

    monkeypatch.setitem(expressions._FLOAT, "add", "{0} - {1}")
    inputs = [fuzz.Input((5,), torch.float32, "plain", False)]
    program = fuzz.Program(inputs, [fuzz.Step("v0", "x0 + x0", ("x0",), fuzz.POINTWISE[0])], ["v0"])
    assert "v0: Tensor-likes are not equal" in program.failure(CExecutor())


@pytest.mark.parametrize(
    ("dtype", "names"),
    [
        ("float32", "add div.trunc_rounding logsumexp var_mean cat index_select nn.functional.group_norm"),
        ("float32", "nn.functional.cosine_similarity nn.functional.nll_loss nn.functional.glu roll cosh"),
        ("bfloat16", "mul softmax nn.functional.layer_norm nn.functional.gelu where"),
        ("int64", "sum amax bitwise_xor clamp tril any gather"),
    ],
)
def test_samples_of_pytorchs_operator_database(target, dtype, names):
    if target.device == "cuda":
        pytest.skip("the sweep draws its samples on the CPU")
    pytest.importorskip("expecttest")
    import opinfo

    verdicts = {n: opinfo.check_operator(n, getattr(torch, dtype), target.executor, 3) for n in names.split()}
    assert {
        name: verdict for name, verdict in verdicts.items() if verdict[0] not in ("claimed", "passed")
    } == {}
    assert sum(verdict == "claimed" for verdict, _ in verdicts.values()) >= len(verdicts) - 1
