"""Write a script that runs one region again, by an executor and by torch, on the inputs that it had."""

from __future__ import annotations

import contextlib
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from sferic.executors.api import Executor, Region
from sferic.executors.kernels.cache import cache_folder
from sferic.executors.registry import is_installed
from sferic.ir.names import MODULE_NAMES
from sferic.ir.printer import Printer

_SCRIPT = """\
{comment}

import pathlib
import pickle
import sys

import torch
import torch.nn.functional as F

import sferic
from sferic.ir import prims
from sferic.diagnostics.verification.comparison import first_difference

aten = torch.ops.aten
saved = torch.load(pathlib.Path(__file__).with_name("values.pt"), weights_only=False)
sys.path += saved["path"]


{region}


inputs = saved["inputs"]
try:
    executor, constants = pickle.loads(saved["executor and constants"])
    globals().update(constants)
    jitted = sferic.jit(region, executors=[executor], strict=True)
    got = jitted(*inputs)
    trace = sferic.last_traces(jitted)[-1]
    print(trace)
    assert {name!r} in [bound.sym.executor.name for bound in trace.bound_symbols if bound.sym.executor]
except Exception as error:
    print(f"The executor could not run here ({{error!r}}), so this compares the results that it gave before.")
    globals().update(pickle.loads(saved["constants"]))
    got = saved["outputs"]
if difference := first_difference(got, lambda: region(*inputs)):
    raise AssertionError(f"In result {{difference.position}}, {{difference.description}}")
print("The executor agrees with torch.")
"""


def write_script(region: Region, executor: Executor, inputs: Any, outputs: Any, message: str) -> Path:
    import cloudpickle  # unlike pickle, it takes lambdas, and classes that a script defines

    trace = region.as_trace()
    printer = Printer(trace.names)
    source = "\n".join(line for line, _ in printer.function(trace))
    constants = {name: value for name, value in printer.namespace.items() if name not in MODULE_NAMES}
    saved = {
        "inputs": inputs,
        "outputs": outputs,
        "path": sys.path,
        "constants": cloudpickle.dumps(constants),
    }
    with contextlib.suppress(Exception):  # the script says so, and does without
        # In one pickle, a function that the region calls is still the one that the executor replaces.
        both = executor.name if is_installed(executor) else executor, constants
        saved["executor and constants"] = cloudpickle.dumps(both)
    folder = Path(tempfile.mkdtemp(dir=cache_folder("verify")))
    torch.save(saved, folder / "values.pt")
    script = _SCRIPT.format(
        comment="\n".join(
            f"# {line if line.isprintable() else ascii(line)}" for line in message.splitlines()
        ),
        region=source,
        name=executor.name,
    )
    (folder / "reproduce.py").write_text(script, encoding="utf-8")
    return folder / "reproduce.py"
