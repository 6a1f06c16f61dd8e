"""The files of a Triton kernel in an export."""

from __future__ import annotations

from pathlib import Path

from sferic.executors.triton.compiling import OPTIONS
from sferic.executors.triton.function import Function
from sferic.executors.triton.launcher import TritonLauncher

_SHARED = {f"triton_{name}": name for name in ("library.py", "standalone.py")}


def export(launcher: TritonLauncher, name: str, gpu: int | None) -> dict[str, str]:
    if gpu is None:
        opening = (
            'raise RuntimeError("they are Triton kernels for CPU tensors, which need its interpreter")\n'
        )
    else:
        opening = (
            'standalone = load_python("triton_standalone.py")\n'
            f'with standalone["on"]({gpu}) as driver:\n'
            "    target = driver.get_current_target()\n"
            'globals().update(load_python("triton_library.py")["for_target"](target))\n'
        )
    functions = (_function(function, variable, gpu) for function, variable in launcher.variables.items())
    files = {exported: Path(__file__).with_name(own).read_text() for exported, own in _SHARED.items()}
    return files | {
        f"{name}.py": launcher.exported_file("import triton\n", "\n\n".join([opening, *functions]))
    }


def _function(function: Function, variable: str, gpu: int | None) -> str:
    arguments = (
        function.schedule,
        f"lambda {', '.join(function.signature(False))}, XBLOCK, RBLOCK: {function.programs}",
        f"signatures={(function.signature(False), function.signature(True))}",
        f"candidates={list(map(tuple, function.blocks_to_try))}",
        f"likely={tuple(function.likely_variant)}",
        f"options={OPTIONS}",
        f"device={gpu}",
    )
    listed = "".join(f"    {argument},\n" for argument in arguments)
    return f'@triton.jit\n{function.source.rstrip()}\n\n\n{variable} = standalone["Launch"](\n{listed})\n'
